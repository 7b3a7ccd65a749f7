"""FlexFlow's V1 format: plain and parallel computation graphs, with or without an SP tree."""

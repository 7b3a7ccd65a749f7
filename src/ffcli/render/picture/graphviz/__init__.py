"""A view as DOT text, and running Graphviz on that."""

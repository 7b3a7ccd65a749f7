"""Making graphs. Shapes and parallel shapes are inferred as each node is added."""

"""The in-memory graph: immutable values that know nothing of any file format."""

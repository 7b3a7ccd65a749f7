"""What can be learnt from a graph without changing it."""

"""From a graph's nodes to the leaves of its picture."""

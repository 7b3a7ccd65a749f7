"""Running graphs on numbers: whole, piece by piece, and against one another."""

"""The page for exploring a model: `page.py` writes its data, and the scripts beside it draw that."""

"""Nesting leaves in boxes, with each repeat drawn once. `nesting.py` states the problem."""

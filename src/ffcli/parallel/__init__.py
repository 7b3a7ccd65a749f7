"""Parallel shapes and mappings, derived for every operator from its factors."""

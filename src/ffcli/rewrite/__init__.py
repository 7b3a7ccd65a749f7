"""Rewrites: one engine, and the rules that simplify, decompose and substitute."""

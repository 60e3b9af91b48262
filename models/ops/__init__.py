"""Sparse, graph and top-k routines."""

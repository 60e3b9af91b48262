"""Algorithms on integer indices. No module here reads a file, a database or a setting."""

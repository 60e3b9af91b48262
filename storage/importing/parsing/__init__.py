"""Conversion of columns and cells to typed values."""

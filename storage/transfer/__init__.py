"""Bulk load, undo, export and restore."""

"""The in-memory catalogue."""

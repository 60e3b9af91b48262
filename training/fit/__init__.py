"""The code that all fitters share."""

"""Signals, which compute the ranker's features for a history and its candidates."""

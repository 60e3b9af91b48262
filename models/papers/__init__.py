"""The five papers' models."""

"""Bulk output of lists and embeddings."""

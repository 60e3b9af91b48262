"""Filters, boosts and other business rules."""

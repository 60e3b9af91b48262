"""Removal of erased data from backups, models and unused pages, and the retention clock."""

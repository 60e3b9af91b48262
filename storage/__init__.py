"""Persistence: the SQL database, file import and export, the result cache and the model store."""

"""SQL queries, one module for each entity."""

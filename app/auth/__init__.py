"""Authentication: API keys, admin keys and the dashboard's signed tokens."""

"""Alembic migrations. They ship in the wheel, and opening a database applies them."""

"""Runs the migrations on the connection and in the transaction of `migrate_schema`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()

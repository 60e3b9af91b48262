"""The database clients. This package encapsulates the differences between the SQL dialects."""

from sqlalchemy import make_url

from storage.database.base import Database, run_transaction

__all__ = ["Database", "create_database_client", "open_database", "run_transaction"]


def create_database_client(url: str) -> Database:
    """Return a client for the `sqlite:///` or `postgresql://` `url`, without connecting."""
    if (parsed_url := make_url(url)).get_backend_name() == "sqlite":
        from storage.database.sqlite import SQLite

        return SQLite(parsed_url)
    from storage.database.postgresql import PostgreSQL  # its driver is slow to import

    return PostgreSQL(parsed_url)


def open_database(url: str) -> Database:
    """Return a client for `url`, after migrating its schema to the newest version."""
    database = create_database_client(url)
    database.require_session_affinity()
    database.migrate_schema()
    return database

"""The dashboard's user search."""

from typing import Any

from sqlalchemy import Row, func, select

from storage.database import Database
from storage.database.schema import events, users


def search_users(database: Database, text: str, limit: int) -> list[Row[*tuple[Any, ...]]]:
    """Return up to `limit` users: the one with the id `text`, then the newest that contain it."""
    event_count = select(func.count()).where(events.c.user_key == users.c.key).scalar_subquery()
    statement = select(users.c.user_id, users.c.attributes, event_count.label("events"))
    is_partial_match = users.c.user_id.icontains(text, autoescape=True) & (users.c.user_id != text)
    with database.open_connection() as connection:
        exact_matches = list(connection.execute(statement.where(users.c.user_id == text)))
        partial_matches = (
            statement.where(is_partial_match)
            .order_by(users.c.key.desc())
            .limit(limit - len(exact_matches))
        )
        return [*exact_matches, *connection.execute(partial_matches)]


def read_latest_events(database: Database, user_id: str, limit: int) -> list[Row[*tuple[Any, ...]]]:
    user_key = select(users.c.key).where(users.c.user_id == user_id).scalar_subquery()
    user_events = select(*events.c["item_id", "type", "timestamp"]).where(
        events.c.user_key == user_key
    )
    statement = user_events.order_by(
        events.c.timestamp.desc().nulls_last(), events.c.id.desc()
    ).limit(limit)
    with database.open_connection() as connection:
        return list(connection.execute(statement))

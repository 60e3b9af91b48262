"""Recent activity in the log: the newest actors' events, and daily counts by type."""

from collections import defaultdict

from sqlalchemy import BigInteger, Column, func, literal, or_, select

from domain.feedback import TIMESTAMP_INDEX, Feedback
from domain.timestamps import MICROSECONDS_PER_DAY
from storage.database import Database
from storage.database.schema import events
from storage.repositories.histories import FEEDBACK_COLUMNS, exclude_future_events

_WINDOW_EVENT_COUNT = 10_000
_MAX_ACTOR_EVENT_COUNT = 1000  # an actor with more is not counted towards the window
_MAX_QUERY_COUNT = 5

_Actor = tuple[int | None, str | None]  # a user's key, or else a session's id


def read_recent_histories(database: Database) -> list[list[Feedback]]:
    """Return the events that were stored last, oldest first, in one history for each actor."""
    return _read_newest_histories(database, events.c.id)


def read_newest_timestamps(database: Database) -> list[int]:
    """Return the newest timestamp of each of the actors that were active last."""
    histories = _read_newest_histories(database, events.c.timestamp)
    return [
        timestamp
        for history in histories
        if (timestamp := history[-1][TIMESTAMP_INDEX]) is not None
    ]


def _read_newest_histories(database: Database, sort_column: Column[int]) -> list[list[Feedback]]:
    """Return the newest events by `sort_column`, in one history for each actor.

    The window is read again without any actor who fills it, so that others are not displaced.
    """
    user_key = events.c.user_key
    session_id = events.c.session_id
    statement = select(user_key, session_id, *FEEDBACK_COLUMNS)
    statement = statement.where(exclude_future_events(), sort_column.is_not(None))
    statement = statement.order_by(sort_column.desc()).limit(_WINDOW_EVENT_COUNT)
    heavy_histories: dict[_Actor, list[Feedback]] = {}
    with database.open_connection() as connection:
        for _ in range(_MAX_QUERY_COUNT):
            histories: dict[_Actor, list[Feedback]] = defaultdict(list)
            rows = connection.execute(statement).all()
            for row in reversed(rows):
                histories[row[0], None if row[0] else row[1]].append(row[2:])
            heavy_actors = [
                actor
                for actor, history in histories.items()
                if len(history) > _MAX_ACTOR_EVENT_COUNT
            ]
            if len(rows) < _WINDOW_EVENT_COUNT or not heavy_actors:
                break
            for key, session in heavy_actors:
                heavy_histories[key, session] = histories.pop((key, session))
                statement = statement.where(
                    user_key.is_distinct_from(key)
                    if key
                    else or_(user_key.is_not(None), session_id != session)
                )
    return [*histories.values(), *heavy_histories.values()]


def read_newest_timestamp(database: Database, now: int) -> int | None:
    """Return the newest event timestamp up to `now`. Later ones are errors, and are ignored."""
    statement = select(func.max(events.c.timestamp)).where(events.c.timestamp <= now)
    with database.open_connection() as connection:
        timestamp: int | None = connection.scalar(statement)
    return timestamp


def count_daily_events(database: Database, end: int, day_count: int) -> dict[str, list[int]]:
    """Return each type's event counts for the `day_count` days up to `end`, the latest first."""
    days_ago = ((literal(end, BigInteger) - events.c.timestamp) // MICROSECONDS_PER_DAY).label(
        "days_ago"
    )
    is_recent = events.c.timestamp.between(end - day_count * MICROSECONDS_PER_DAY + 1, end)
    statement = select(events.c.type, days_ago, func.count()).where(is_recent)
    counts: dict[str, list[int]] = defaultdict(lambda: [0] * day_count)
    with database.open_connection() as connection:
        for type_, day, event_count in connection.execute(statement.group_by("type", "days_ago")):
            counts[type_][day] = event_count
    return dict(counts)

"""Deletes events from the log, by selection or by age."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select

from domain.events import normalise_type_name
from storage.database import Database
from storage.database.schema import events, generate_revision, state, users
from storage.identity import event_provenance

_DELETE_BATCH_SIZE = 20_000


@dataclass(frozen=True)
class EventSelection:
    """The events that meet every given condition. A sequence matches any of its values."""

    since: int | None = None
    until: int | None = None  # exclusive
    types: Sequence[str] = ()
    user_ids: Sequence[str] = ()
    session_ids: Sequence[str] = ()

    def build_conditions(self) -> list[ColumnElement[bool]]:
        user_keys = select(users.c.key).where(users.c.user_id.in_(self.user_ids))
        conditions = [
            None if self.since is None else events.c.timestamp >= self.since,
            None if self.until is None else events.c.timestamp < self.until,
            events.c.type.in_([*map(normalise_type_name, self.types)]) if self.types else None,
            events.c.user_key.in_(user_keys) if self.user_ids else None,
            events.c.session_id.in_(self.session_ids) if self.session_ids else None,
        ]
        return [condition for condition in conditions if condition is not None]


def count_events(database: Database, selection: EventSelection) -> int:
    statement = select(func.count()).select_from(events).where(*selection.build_conditions())
    with database.open_connection() as connection:
        return connection.execute(statement).scalar_one()


def delete_events(database: Database, selection: EventSelection) -> int:
    """Delete the events of `selection` in one transaction, and invalidate all cached lists."""
    return _delete_matching_events(database, *selection.build_conditions())


def delete_old_events(database: Database, before: int) -> int:
    """Delete the events older than `before`, in batches between which live writes can run."""
    is_old = events.c.timestamp < before
    old_ids = select(events.c.id).where(is_old).order_by(events.c.id).limit(_DELETE_BATCH_SIZE)
    deleted_count = 0
    last_id = 0
    while True:
        with database.open_connection() as connection:
            ids = connection.scalars(old_ids.where(events.c.id > last_id)).all()
        if not ids:
            return deleted_count
        last_id = ids[-1]
        is_in_batch = events.c.id.between(ids[0], last_id)
        deleted_count += _delete_matching_events(database, is_in_batch, is_old)


def _delete_matching_events(database: Database, *conditions: ColumnElement[bool]) -> int:
    with database.begin_write() as connection:
        if deleted_count := event_provenance.delete_events(connection, *conditions):
            connection.execute(state.update().values(revision=generate_revision()))
        return deleted_count

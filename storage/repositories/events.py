"""Appends live events to the log, and replaces their owners' revisions in the same transaction."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from time import time_ns
from typing import Any

from sqlalchemy import Column, Connection, Select, func, select

from domain.events import Event, EventRow, compute_v1_identity, infer_event_type
from storage.database import Database
from storage.database.schema import events, generate_revision, sessions, users
from storage.identity.deduplication import find_live_duplicates
from storage.identity.erasures import find_erased_events
from storage.identity.event_provenance import add_live_variants
from storage.identity.rules import REDELIVERY_FIELDS, Candidate, lock_identities

_get_redelivery_key = attrgetter(*REDELIVERY_FIELDS)


class _ErasedEventsError(Exception):
    """Rolls back the users and sessions that a batch with erased events has created."""

    def __init__(self, keys: set[int]) -> None:
        self.keys = keys


def append_events(database: Database, batch: Sequence[Event]) -> int:
    """Store the events of `batch` in one transaction. Return how many were new."""
    while batch:
        try:
            with database.begin_write() as connection:
                return _store_batch(database, connection, batch)
        except _ErasedEventsError as error:
            batch = [event for index, event in enumerate(batch) if index not in error.keys]
    return 0


def _store_batch(database: Database, connection: Connection, batch: Sequence[Event]) -> int:
    now = time_ns() // 1000
    incoming = [_create_candidate(index, event, now) for index, event in enumerate(batch)]
    rows = [candidate.row for candidate in incoming]
    lock_identities(connection, rows)
    user_keys = update_revisions(
        database, connection, users.c.user_id, {row.user_id for row in rows}
    )
    update_revisions(database, connection, sessions.c.session_id, {row.session_id for row in rows})
    # Only with these locks held has every concurrent erasure of these events committed.
    if erased_keys := find_erased_events(database, connection, incoming):
        raise _ErasedEventsError(erased_keys)
    incoming = _add_account_keys(database, connection, _drop_redeliveries(incoming))
    pairs = list(find_live_duplicates(database, connection, incoming))
    add_live_variants(database, connection, pairs)
    duplicate_keys = {new.key for new, _ in pairs}
    records = [
        dict(zip(EventRow._fields[1:], row[1:], strict=True))
        | {
            "user_key": user_keys.get(row.user_id),
            "is_live": True,
            "received_at": now if (row.timestamp or now) > now else None,
        }
        for key, row, *_ in incoming
        if key not in duplicate_keys
    ]
    if records:  # RETURNING makes SQLAlchemy send many rows in one statement
        connection.execute(events.insert().returning(events.c.id), records).all()
    return len(records)


def _create_candidate(index: int, event: Event, now: int) -> Candidate:
    row = EventRow(**dict(event))._replace(
        type=infer_event_type(event.type, event.order_id, event.rating, event.quantity),
        timestamp=now if event.timestamp is None else event.timestamp,
    )
    return Candidate(
        index,
        row,
        is_live=True,
        v1_identity=compute_v1_identity(row) if row.event_id or row.order_id else None,
        has_server_timestamp=event.timestamp is None,
    )


def _drop_redeliveries(incoming: Sequence[Candidate]) -> list[Candidate]:
    first_deliveries = dict[object, Candidate]()
    for candidate in incoming:
        first_deliveries.setdefault(
            _get_redelivery_key(candidate.row) if candidate.row.event_id else candidate.key,
            candidate,
        )
    return list(first_deliveries.values())


def _add_account_keys(
    database: Database, connection: Connection, incoming: list[Candidate]
) -> list[Candidate]:
    """Resolve merged ids, for the events that can have a duplicate."""
    user_ids = {row.user_id for _, row, *_ in incoming if row.event_id or row.order_id} - {None}
    if not user_ids:
        return incoming
    rows = connection.execute(_build_account_statement(database), {"ids": list(user_ids)})
    account_keys = dict(rows.all())
    return [
        candidate._replace(account_key=account_keys.get(candidate.row.user_id))
        for candidate in incoming
    ]


@cache
def _build_account_statement(database: Database) -> Select[Any, Any]:
    account_key = func.coalesce(users.c.merged_into, users.c.key)
    return select(users.c.user_id, account_key).where(database.match_ids(users.c.user_id))


def update_revisions(
    database: Database, connection: Connection, id_column: Column[str], ids: set[str | None]
) -> dict[str | None, Any]:
    """Upsert the users or sessions `ids` with a new revision. Return their primary keys, by id."""
    table = id_column.table
    revision = generate_revision()
    # Sorted, so that two batches lock their rows in the same order.
    rows = [{id_column.name: id_, "revision": revision} for id_ in sorted(filter(None, ids))]
    if not rows:
        return {}
    insert = database.build_insert(table)
    upsert = insert.on_conflict_do_update(index_elements=[id_column], set_={"revision": revision})
    result = connection.execute(upsert.returning(id_column, *table.primary_key), rows)
    return {row[0]: row[-1] for row in result}

"""Records erasures, under a keyed hash of each user id, and recognises the erased events."""

import hmac
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from domain.events import EventRow
from storage.database import Database
from storage.database.schema import erasures, event_variants, events, state, users
from storage.identity import tombstones
from storage.identity.event_provenance import delete_events
from storage.identity.rules import Candidate


def record_erasures(
    database: Database, connection: Connection, erasure_times: Mapping[str, int]
) -> None:
    """Store `erasure_times`, which are keyed by digest. A later stored time is kept."""
    if not erasure_times:
        return
    insert = database.build_insert(erasures)
    upsert = insert.on_conflict_do_update(
        index_elements=["digest"],
        set_={"erased_at": insert.excluded.erased_at},
        where=erasures.c.erased_at < insert.excluded.erased_at,
    )
    rows = [{"digest": digest, "erased_at": time} for digest, time in erasure_times.items()]
    connection.execute(upsert, rows)


def read_all_erasures(connection: Connection) -> dict[str, int]:
    """Return the time of each erasure, by digest."""
    return dict(connection.execute(select(erasures).order_by("digest")).all())


def select_newer_erasures(
    erasure_times: Mapping[str, int], known_times: Mapping[str, int]
) -> dict[str, int]:
    """Return the entries of `erasure_times` that `known_times` lacks or dates earlier."""
    return {
        digest: time for digest, time in erasure_times.items() if time > known_times.get(digest, 0)
    }


def erase_events(database: Database, connection: Connection, condition: ColumnElement[bool]) -> int:
    """Replace the events that meet `condition` by tombstones. Return their count.

    The caller holds `lock_identities`, and has not deleted the events' users yet.
    """
    parameters = {"ids": connection.scalars(select(events.c.id).where(condition)).all()}
    is_erased = database.match_ids(events.c.id)
    with_variants = events.join(event_variants, event_variants.c.event_key == events.c.id)
    new_tombstones = set[tombstones.Tombstone]()
    for table, source, is_live in (
        (events, events, events.c.is_live),
        (event_variants, with_variants, event_variants.c.import_id.is_(None)),
    ):
        columns: dict[str, Any] = {**events.c, **table.c}
        columns["timestamp"] = func.coalesce(table.c.timestamp, table.c.received_at)
        fields = [columns[name] for name in EventRow._fields[1:]]
        statement = (
            select(is_live, table.c.visitor_id, users.c.user_id, *fields)
            .select_from(source.outerjoin(users, table.c.user_key == users.c.key))
            .where(is_erased)
        )
        for was_live, visitor_id, user_id, *values in connection.execute(statement, parameters):
            for owner_id in {user_id, visitor_id or user_id}:
                row = EventRow(owner_id, *values)
                new_tombstones.update(tombstones.create_tombstones(row, was_live))
    tombstones.insert_tombstones(database, connection, new_tombstones)
    if event_count := delete_events(connection, is_erased, parameters=parameters):
        total_count = state.c.erased_event_count + event_count
        connection.execute(state.update().values(erased_event_count=total_count))
    return event_count


def find_erased_events(
    database: Database, connection: Connection, incoming: Sequence[Candidate]
) -> set[int]:
    """Return the keys of the `incoming` events that were erased or precede an erasure."""
    if not has_erasures(connection):
        return set()
    user_ids = filter(None, {candidate.row.user_id for candidate in incoming})
    erasure_times = read_erasure_times(database, connection, user_ids)
    keys = {
        key
        for key, row, *_, has_server_timestamp in incoming
        if row.user_id in erasure_times
        and not has_server_timestamp  # the current time is after any erasure
        and (row.timestamp is None or row.timestamp <= erasure_times[row.user_id])
    }
    keys |= tombstones.find_tombstoned_events(database, connection, incoming)
    return keys | tombstones.find_v1_tombstoned_events(connection, incoming, erasure_times)


def has_erasures(connection: Connection) -> bool:
    return bool(connection.scalar(select(select(erasures).exists())))


def read_erasure_times(
    database: Database, connection: Connection, user_ids: Iterable[str]
) -> dict[str, int]:
    """Return the time of the latest erasure of each of the `user_ids` that has one."""
    if not has_erasures(connection):
        return {}
    compute_digest = create_hasher(connection)
    ids_by_digest = {compute_digest(user_id): user_id for user_id in user_ids}
    statement = select(erasures).where(database.match_ids(erasures.c.digest))
    rows = connection.execute(statement, {"ids": list(ids_by_digest)})
    return {ids_by_digest[digest]: erased_at for digest, erased_at in rows}


def create_hasher(connection: Connection) -> Callable[[str], str]:
    """Return a function that hashes a user id with the store's secret."""
    secret = connection.execute(select(state.c.secret)).scalar_one().encode()
    return lambda user_id: hmac.digest(secret, user_id.encode(), "sha256").hex()

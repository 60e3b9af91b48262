"""Unkeyed hashes of erased events, by which they are recognised if they are resent."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import batched
from typing import Any

import orjson
from sqlalchemy import Connection, select

from domain.events import EventRow
from storage.database import Database
from storage.database.schema import erased_events, event_tombstones, state
from storage.identity.rules import MAX_TIME_DIFFERENCE, Basis, Candidate, is_same_event

ID_BASES: dict[str, Basis] = {
    "event_id": "event_id",
    "order_id": "order_id",
    "user_id": "content",
    "session_id": "content",
}
type Tombstone = tuple[int, int, int | None, int | None, int | None, bool]  # a row of the table

_BATCH_SIZE = 10_000
_EMPTY_ROW = EventRow._make([None] * len(EventRow._fields))


def create_tombstones(row: EventRow, is_live: bool) -> Iterator[Tombstone]:
    """Yield one tombstone for each id that the event `row` has."""
    for field, basis in ID_BASES.items():
        if (value := getattr(row, field)) is not None:
            digest = _hash_event(field, row)
            timestamp = None if basis == "content" else row.timestamp
            yield _hash_parts(field, value), digest, *_hash_owners(digest, row), timestamp, is_live


def insert_tombstones(
    database: Database, connection: Connection, tombstones: Iterable[Tombstone]
) -> None:
    cells = database.unnest_json_rows([column.type for column in event_tombstones.c])
    insert = event_tombstones.insert().from_select(list(event_tombstones.c), select(*cells))
    for batch in batched(tombstones, _BATCH_SIZE, strict=False):
        connection.execute(insert, {"rows": orjson.dumps(batch).decode()})


def find_tombstoned_ids(
    database: Database, connection: Connection, field: str, ids: Iterable[str]
) -> set[str]:
    """Return the `ids` that some erased event had as its `field`."""
    ids_by_digest = {_hash_parts(field, id_): id_ for id_ in ids}
    column = event_tombstones.c.id_digest
    statement = select(column).where(database.match_ids(column)).distinct()
    digests = connection.scalars(statement, {"ids": list(ids_by_digest)})
    return {ids_by_digest[digest] for digest in digests}


def find_tombstoned_events(
    database: Database, connection: Connection, incoming: Sequence[Candidate]
) -> set[int]:
    """Return the keys of the `incoming` events that duplicate an erased event."""
    probes = [
        (_hash_parts(field, value), field, candidate)
        for candidate in incoming
        for field, basis in ID_BASES.items()
        if (value := getattr(candidate.row, field)) is not None
        and not (basis == "content" and candidate.has_server_timestamp)
    ]
    if not probes:
        return set()
    statement = select(event_tombstones).where(database.match_ids(event_tombstones.c.id_digest))
    tombstones = defaultdict[int, defaultdict[int, list[Any]]](lambda: defaultdict(list))
    for stored_row in connection.execute(statement, {"ids": list({probe[0] for probe in probes})}):
        tombstones[stored_row.id_digest][stored_row.digest].append(stored_row)
    return {
        candidate.key
        for id_digest, field, candidate in probes
        if id_digest in tombstones
        for tombstone in tombstones[id_digest].get(_hash_event(field, candidate.row), ())
        if _matches_tombstone(ID_BASES[field], candidate, tombstone)
    }


def _matches_tombstone(basis: Basis, incoming: Candidate, tombstone: Any) -> bool:
    user_digest, session_digest = _hash_owners(tombstone.digest, incoming.row)
    if user_digest is not None and user_digest == tombstone.user_digest:
        return True
    new = _create_hashed_row(user_digest, session_digest, incoming.row.timestamp)
    old = _create_hashed_row(tombstone.user_digest, tombstone.session_digest, tombstone.timestamp)
    stored = Candidate(0, old, is_live=tombstone.is_live)
    return is_same_event(basis, incoming._replace(row=new), stored)


def _create_hashed_row(user_digest: Any, session_digest: Any, timestamp: int | None) -> EventRow:
    return _EMPTY_ROW._replace(user_id=user_digest, session_id=session_digest, timestamp=timestamp)


def find_v1_tombstoned_events(
    connection: Connection, incoming: Sequence[Candidate], erased_user_ids: Collection[str]
) -> set[int]:
    """Return the keys of the `incoming` events that were erased under schema version 1."""
    erased_identities = set[bytes]()
    identities = {candidate.v1_identity for candidate in incoming if candidate.v1_identity}
    for batch in batched(identities, _BATCH_SIZE, strict=False):
        statement = select(erased_events).where(erased_events.c.identity.in_(batch))
        erased_identities.update(connection.scalars(statement))
    if not erased_identities:
        return set()
    last_timestamp = (connection.scalar(select(state.c.v1_erased_at)) or 0) + MAX_TIME_DIFFERENCE

    def may_be_erased(candidate: Candidate) -> bool:
        # The hash of an id omits the user and the timestamp, so it also matches other customers.
        row = candidate.row
        if row.user_id in erased_user_ids or not (row.event_id or row.order_id):
            return True
        if candidate.is_live and row.user_id:
            return False
        return candidate.has_server_timestamp or (row.timestamp or 0) <= last_timestamp

    return {
        candidate.key
        for candidate in incoming
        if candidate.v1_identity in erased_identities and may_be_erased(candidate)
    }


def _hash_event(field: str, row: EventRow) -> int:
    timestamp = row.timestamp if ID_BASES[field] == "content" else None
    return _hash_parts(field, getattr(row, field), row.item_id, row.type, timestamp)


def _hash_owners(event_digest: int, row: EventRow) -> tuple[int | None, int | None]:
    """Salt the hashes with `event_digest`, so that they do not link one user's orders."""
    return (
        _hash_parts(event_digest, row.user_id) if row.user_id else None,
        _hash_parts(event_digest, row.session_id) if row.session_id else None,
    )


def _hash_parts(*parts: object) -> int:
    return int.from_bytes(blake2b(orjson.dumps(parts), digest_size=8).digest(), signed=True)

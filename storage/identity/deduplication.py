"""Duplicate detection for live events, and the query for the stored events that may match.

Imports use `storage.transfer.bulk_deduplication`. Both apply the rules in `rules`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Integer, Select, and_, func, select

from domain.events import V1_IDENTITY_SIZE, EventRow
from storage.database import Database
from storage.database.schema import erased_events, events, users
from storage.identity.rules import ID_LOOKUPS, Candidate, Lookup, pair_events

type Pair = tuple[Candidate, Candidate]  # an incoming event, and the stored one that it duplicates

STORED_CANDIDATES = select(
    events.c.id,
    func.coalesce(users.c.merged_into, users.c.key),
    events.c.is_live,
    events.c.file_digest,
    func.coalesce(events.c.visitor_id, users.c.user_id),
    *events.c[EventRow._fields[1:]],
).outerjoin_from(events, users, events.c.user_key == users.c.key)


def create_candidate(values: Sequence[Any], v1_identity: bytes | None = None) -> Candidate:
    """Convert the result row `values`, which begins with the columns of `STORED_CANDIDATES`."""
    key, account_key, is_live, file_digest = values[:4]
    row = EventRow._make(values[4 : 4 + len(EventRow._fields)])
    return Candidate(key, row, account_key, is_live, file_digest, v1_identity)


def read_candidates(
    database: Database,
    connection: Connection,
    lookup: Lookup,
    keys: Iterable[tuple[Any, ...]],
    *conditions: ColumnElement[bool],
) -> Mapping[int, list[Candidate]]:
    """Return the stored events that `lookup` finds, oldest first, by the index of their key."""
    statement = _build_lookup_statement(database, lookup, *conditions)
    parameters = {"rows": orjson.dumps([(*key, index) for index, key in enumerate(keys)]).decode()}
    rows = [tuple(row) for row in connection.execute(statement, parameters) if row[0] is not None]
    groups = defaultdict[int, list[Candidate]](list)
    for values in sorted(rows, key=itemgetter(0)):
        groups[values[-1]].append(create_candidate(values))
    return groups


@lru_cache(maxsize=32)  # it runs for every batch of live events that have ids
def _build_lookup_statement(
    database: Database, lookup: Lookup, *conditions: ColumnElement[bool]
) -> Select[*tuple[Any, ...]]:
    names = lookup.get_key_names()
    types = [events.c[lookup.get_stored_name(name)].type for name in names]
    cells = zip(database.unnest_json_rows([*types, Integer()]), (*names, "key_index"), strict=True)
    keys = select(*(cell.label(name) for cell, name in cells)).subquery()
    # The outer join fixes the join order. SQLite would scan the keys for each untimed event.
    joined = keys.outerjoin(events, and_(*lookup.build_conditions(keys.c), *conditions))
    return select(*STORED_CANDIDATES.selected_columns, keys.c.key_index).select_from(
        joined.outerjoin(users, events.c.user_key == users.c.key)
    )


def has_v1_identities(database: Database) -> bool:
    """Return whether some erased or untimed event is known only by `compute_v1_identity`."""
    is_v1 = events.c.timestamp.is_(None) & (func.length(events.c.file_digest) == V1_IDENTITY_SIZE)
    statement = select(select(erased_events).exists() | select(events.c.id).where(is_v1).exists())
    with database.open_connection() as connection:
        return bool(connection.scalar(statement))


def find_live_duplicates(
    database: Database,
    connection: Connection,
    incoming: Sequence[Candidate],
    *conditions: ColumnElement[bool],
) -> Iterator[Pair]:
    """Pair the `incoming` live events, by id, with the stored events that meet `conditions`."""
    paired_incoming_keys = set[int]()
    paired_stored_keys = set[int]()
    for lookup in ID_LOOKUPS:
        get_key = attrgetter(*lookup.get_key_names())
        groups = defaultdict[tuple[Any, ...], list[Candidate]](list)
        for candidate in incoming:
            if candidate.key not in paired_incoming_keys and None not in (
                key := get_key(candidate.row)
            ):
                groups[key].append(candidate)
        if not groups:
            continue
        stored = read_candidates(database, connection, lookup, groups, *conditions)
        for index, group in enumerate(groups.values()):
            unpaired = [
                candidate
                for candidate in stored.get(index, ())
                if candidate.key not in paired_stored_keys
            ]
            for new, old in pair_events(lookup, group, unpaired):
                paired_incoming_keys.add(new.key)
                paired_stored_keys.add(old.key)
                yield new, old

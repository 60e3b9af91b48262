"""The rules that decide whether two events are duplicates. docs/data.md states them.

A `Lookup` finds the stored events that share an id, or a user and a timestamp, with some incoming
ones. `pair_events` then matches the two groups one to one, so that equal rows keep their count.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, Literal, NamedTuple
from zlib import crc32

from sqlalchemy import ColumnElement, Connection, select

from domain.events import EventRow
from domain.timestamps import MICROSECONDS_PER_DAY
from storage.database.schema import events, identity_locks

# Covers a date with no time of day, in any time zone.
MAX_TIME_DIFFERENCE = 2 * MICROSECONDS_PER_DAY
# Rows of one batch or file that have an event_id and agree on these are a redelivery.
REDELIVERY_FIELDS = tuple(
    name for name in EventRow._fields if name not in ("timestamp", "request_id")
)

_LOCK_BUCKET_COUNT = 256  # the rows of `identity_locks`
_MAX_COMPARISONS = 32  # for each row of a group, which keeps pairing linear
_AMOUNT_FIELDS = ("rating", "quantity", "price", "value")
_DETAIL_FIELDS = (*_AMOUNT_FIELDS, "session_id", "request_id", "position")

type Basis = Literal["event_id", "order_id", "content"]


class Candidate(NamedTuple):
    """An incoming or a stored event."""

    key: int  # its number among the incoming events, or events.id
    row: EventRow
    account_key: int | None = None  # of its user, or of the account that the user is merged into
    is_live: bool = False
    file_digest: bytes | None = None
    v1_identity: bytes | None = None
    has_server_timestamp: bool = False  # a retry then has another timestamp


class Lookup(NamedTuple):
    """An indexed search for the stored events that an incoming event may duplicate."""

    basis: Basis
    column: str  # of the incoming event
    stored_column: str  # which must equal it, as must the item and the type
    null_columns: tuple[str, ...] = ()  # of the stored event
    incoming_null_columns: tuple[str, ...] = ()

    def get_key_names(self) -> tuple[str, ...]:
        is_timed = self.basis == "content" and "timestamp" not in self.null_columns
        return (self.column, "item_id", "type", *(["timestamp"] if is_timed else []))

    def get_stored_name(self, name: str) -> str:
        return self.stored_column if name == self.column else name

    def build_conditions(self, incoming: Any) -> list[ColumnElement[bool]]:
        """Return the conditions on `events`. `incoming` maps names to column expressions."""
        # An expression on `type` rules out events_by_user, which reads a user's whole history.
        stored = {**events.c, "type": events.c.type + ""}
        return [
            *(
                stored[self.get_stored_name(name)] == incoming[name]
                for name in self.get_key_names()
            ),
            *(events.c[name].is_(None) for name in self.null_columns),
        ]


ID_LOOKUPS = (
    Lookup("event_id", "event_id", "event_id"),
    Lookup("order_id", "order_id", "order_id"),
)
_OWNER_LOOKUPS = (
    Lookup("content", "user_key", "user_key"),
    Lookup("content", "user_id", "visitor_id"),
    Lookup("content", "merged_into", "user_key"),
    Lookup("content", "session_id", "session_id", null_columns=("user_key",)),
)
CONTENT_LOOKUPS = (
    *_OWNER_LOOKUPS,
    Lookup("content", "session_id", "session_id", incoming_null_columns=("user_id",)),
    *(
        lookup._replace(
            null_columns=(*lookup.null_columns, "timestamp"), incoming_null_columns=("timestamp",)
        )
        for lookup in _OWNER_LOOKUPS
    ),
)


def lock_identities(connection: Connection, rows: Collection[EventRow] | None = None) -> None:
    """Wait for the writers that may store duplicates of `rows`; by default, of any event.

    A transaction takes these locks before those on users, sessions and events.
    """
    statement = select(identity_locks).order_by(identity_locks.c.bucket).with_for_update()
    if rows is not None:
        # Events with one owner wait on the owner's row, so one event_id suffices for a batch.
        first_event_id = min((row.event_id for row in rows if row.event_id), default=None)
        ids = filter(None, {first_event_id, *(row.order_id for row in rows)})
        if not (buckets := {crc32(id_.encode()) % _LOCK_BUCKET_COUNT for id_ in ids}):
            return
        statement = statement.where(identity_locks.c.bucket.in_(buckets))
    connection.execute(statement).all()


def is_same_event(basis: Basis, incoming: Candidate, stored: Candidate) -> bool:
    """Return whether `incoming` duplicates `stored`, which a lookup on `basis` has found."""
    new = incoming.row
    old = stored.row
    if _count_conflicts(new, old, ("event_id", "order_id")):
        return False
    has_other_user = _has_other_user(incoming, stored)
    if basis == "content":
        return not has_other_user and not _count_conflicts(new, old, _DETAIL_FIELDS)
    is_retry = incoming.is_live and stored.is_live
    if basis == "order_id" and is_retry and _count_conflicts(new, old, _AMOUNT_FIELDS):
        return False  # a retry repeats its values, so this is another line of the order
    difference = _get_time_difference(new, old)
    is_within_window = difference is None or difference <= MAX_TIME_DIFFERENCE
    if has_other_user:
        # A site and its export may use two ids for one customer; two sources of one kind do not.
        if incoming.is_live == stored.is_live:
            return basis == "event_id" and difference == 0
        return is_within_window and (difference is not None or not incoming.is_live)
    has_same_owner = bool(new.user_id and old.user_id) or (
        new.session_id is not None and new.session_id == old.session_id
    )
    return is_within_window or (
        has_same_owner and (basis == "event_id" or incoming.has_server_timestamp)
    )


def is_contradictory(incoming: Candidate, stored: Candidate) -> bool:
    """Return whether two events that were paired contradict each other."""
    # An export's timestamp is expected to differ from that of the live call.
    fields = _AMOUNT_FIELDS if stored.is_live else (*_AMOUNT_FIELDS, "timestamp")
    conflict_count = _count_conflicts(incoming.row, stored.row, fields)
    return _has_other_user(incoming, stored) or conflict_count > 0


def pair_events(
    lookup: Lookup, incoming: Sequence[Candidate], stored: Sequence[Candidate]
) -> list[tuple[Candidate, Candidate]]:
    """Pair events that share a lookup key. Of equally good `stored` events, the first is taken."""
    if "timestamp" in lookup.null_columns:  # untimed rows match only within the same file
        digests = {
            digest
            for candidate in incoming
            for digest in (candidate.file_digest, candidate.v1_identity)
        }
        stored = [
            candidate
            for candidate in stored
            if candidate.file_digest and candidate.file_digest in digests
        ]
    if not stored:
        return []
    if len(incoming) == len(stored) == 1:
        is_same = is_same_event(lookup.basis, incoming[0], stored[0])
        return [(incoming[0], stored[0])] if is_same else []
    # A row with more fields has fewer possible matches, so it is paired first.
    incoming = sorted(incoming, key=lambda candidate: candidate.row.count(None))
    pairs = list(_pair_agreeing_events(lookup.basis, incoming, stored))
    paired_incoming = {new.key for new, _ in pairs}
    paired_stored = {old.key for _, old in pairs}
    remaining_incoming = [
        candidate for candidate in incoming if candidate.key not in paired_incoming
    ]
    remaining_stored = [candidate for candidate in stored if candidate.key not in paired_stored]
    return [*pairs, *_pair_nearest_events(lookup.basis, remaining_incoming, remaining_stored)]


def _pair_agreeing_events(
    basis: Basis, incoming: Sequence[Candidate], stored: Sequence[Candidate]
) -> Iterator[tuple[Candidate, Candidate]]:
    """Pair events with no conflict, by hashing the fields that every event of the group has."""
    columns = zip(*(candidate.row for candidate in (*incoming, *stored)), strict=True)
    get_key = itemgetter(*(index for index, values in enumerate(columns) if None not in values))
    queues = defaultdict[Any, deque[Candidate]](deque)
    for old in stored:
        queues[get_key(old.row)].append(old)
    for new in incoming:
        queue = queues[get_key(new.row)]
        for index, old in enumerate(islice(queue, _MAX_COMPARISONS)):
            if not _count_conflicts(new.row, old.row) and is_same_event(basis, new, old):
                del queue[index]
                yield new, old
                break


def _pair_nearest_events(
    basis: Basis, incoming: Sequence[Candidate], stored: Sequence[Candidate]
) -> Iterator[tuple[Candidate, Candidate]]:
    """Pair each `incoming` event with its best match among the `stored` ones nearest in time."""
    unpaired = sorted(stored, key=_get_sort_time)
    for new in incoming:
        middle = bisect_left(unpaired, _get_sort_time(new), key=_get_sort_time)
        start = max(0, middle - _MAX_COMPARISONS)
        ranking = [
            (_measure_distance(new, old), index)
            for index, old in enumerate(unpaired[start : middle + _MAX_COMPARISONS], start)
            if is_same_event(basis, new, old)
        ]
        if ranking:
            yield new, unpaired.pop(min(ranking)[1])


def _measure_distance(incoming: Candidate, stored: Candidate) -> tuple[bool, int, int]:
    return (
        _has_other_user(incoming, stored),
        _count_conflicts(incoming.row, stored.row, _AMOUNT_FIELDS),
        _get_time_difference(incoming.row, stored.row) or 0,
    )


def _get_sort_time(candidate: Candidate) -> int:
    return candidate.row.timestamp or 0


def _get_time_difference(first: EventRow, second: EventRow) -> int | None:
    if first.timestamp is None or second.timestamp is None:
        return None
    return abs(first.timestamp - second.timestamp)


def _has_other_user(incoming: Candidate, stored: Candidate) -> bool:
    new_user_id = incoming.row.user_id
    old_user_id = stored.row.user_id
    is_merged = incoming.account_key is not None and incoming.account_key == stored.account_key
    return (
        new_user_id is not None
        and old_user_id is not None
        and new_user_id != old_user_id
        and not is_merged
    )


def _count_conflicts(
    first: EventRow, second: EventRow, fields: Sequence[str] = EventRow._fields
) -> int:
    """Count the `fields` that both rows have, with different values."""
    conflict_count = 0
    for name in fields:
        if (value := getattr(first, name)) is not None:
            conflict_count += getattr(second, name) not in (None, value)
    return conflict_count

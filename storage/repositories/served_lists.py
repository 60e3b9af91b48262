"""The log of served lists, in the table `shown`, and the events that are attributed to them.

A request id begins with its time, so rows are appended in order and a period is a range of ids.
"""

import math
import os
import time
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import orjson
from sqlalchemy import ColumnElement, Connection, Insert, func, select

from domain.timestamps import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR
from storage.database import Database
from storage.database.functions import ByteLength
from storage.database.schema import events, experiments, shown, state, users
from storage.identity import erasures

_DELETE_BATCH_SIZE = 20_000
_EVICTED_SHARE = 0.05
DISK_RESERVE_BYTES = 64 * 2**20  # for the write-ahead log
_ROW_OVERHEAD_BYTES = 200  # the other columns, the index entries and the pages' unused space
_USER_ID_COPIES = 3  # the row and two indexes
_ROW_BYTES = (
    ByteLength(shown.c.list)
    + _USER_ID_COPIES * func.coalesce(ByteLength(shown.c.user_id), 0)
    + _ROW_OVERHEAD_BYTES
)

# The user id, the timestamp, and the row as a JSON array. A plain tuple is faster to create.
EncodedList = tuple[str | None, int, bytes]


class Usage(NamedTuple):
    used_bytes: int
    limit_bytes: int


class HourlyCounts(NamedTuple):
    start: int
    list_count: int
    fallback_count: int
    clicked_count: int  # the lists with attributed positive feedback


class ClickRule(NamedTuple):
    """Which attributed events are not clicks, besides those with a negative quantity or value."""

    excluded_types: Collection[str]
    negative_ratings: tuple[float, float]  # a half-open interval
    unrated_code: float | None


def generate_request_id() -> str:
    return f"{time.time_ns() // 10**6:012x}{os.urandom(10).hex()}"


def parse_request_timestamp(request_id: str) -> int:
    return int(request_id[:12], 16) * 1000


def _format_id_prefix(seconds: float) -> str:
    return f"{max(int(seconds * 1000), 0):012x}"


def encode_list(
    request_id: str,
    column_values: tuple[str | None, ...],
    summary: bytes,
    session_id: str | None = None,
) -> EncodedList:
    """Encode a row of `shown` from its `column_values`, user_id to arm, and the JSON `summary`."""
    timestamp = parse_request_timestamp(request_id)
    leading_cells = orjson.dumps((request_id, timestamp, *column_values))[:-1]
    return (
        column_values[0],
        timestamp,
        b"%b,%b,%b]" % (leading_cells, summary, orjson.dumps(session_id)),
    )


def insert_lists(database: Database, rows: Sequence[EncodedList]) -> None:
    """Store `rows` in an exclusive transaction, so that no list outlives its user's erasure."""
    with database.begin_write(exclusive=True) as connection:
        if not (rows := _drop_erased_lists(database, connection, rows)):
            return
        times = [timestamp / MICROSECONDS_PER_SECOND for _, timestamp, _ in rows]
        first_id = _format_id_prefix(min(times) - 1e-3)
        last_id = _format_id_prefix(max(times) + 2e-3)
        is_in_period = (shown.c.request_id >= first_id) & (shown.c.request_id < last_id)
        previous_bytes = _measure_bytes(connection, is_in_period)
        text = b"[%b]" % b",".join([json_row for _, _, json_row in rows])
        connection.execute(_build_insert_statement(database), {"rows": text.decode()})
        _add_to_size(connection, _measure_bytes(connection, is_in_period) - previous_bytes)


def _drop_erased_lists(
    database: Database, connection: Connection, rows: Sequence[EncodedList]
) -> Sequence[EncodedList]:
    """Keep an erased id's `rows` only if it is a user again, so that clock skew leaks none."""
    user_ids = {user_id for user_id, _, _ in rows if user_id}
    if not (erasure_times := erasures.read_erasure_times(database, connection, user_ids)):
        return rows
    statement = select(users.c.user_id).where(database.match_ids(users.c.user_id))
    returned_ids = set(connection.scalars(statement, {"ids": [*erasure_times]}))
    return [
        (user_id, timestamp, json_row)
        for user_id, timestamp, json_row in rows
        if user_id not in erasure_times
        or (user_id in returned_ids and timestamp > erasure_times[user_id])
    ]


@cache
def _build_insert_statement(database: Database) -> Insert:
    """The rows are sent as one JSON text, so that the database parses them instead of Python."""
    cells = database.unnest_json_rows([column.type for column in shown.c])
    rows = select(*cells).where(cells[0].is_not(None))  # SQLite needs a WHERE before ON CONFLICT
    return database.build_insert(shown).from_select(list(shown.c), rows).on_conflict_do_nothing()


def count_lists_by_hour(
    database: Database, hour_count: int, click_rule: ClickRule
) -> list[HourlyCounts]:
    """Return the counts of the last `hour_count` hours, oldest first, including the current one."""
    first_start = (int(time.time()) // SECONDS_PER_HOUR - hour_count + 1) * SECONDS_PER_HOUR
    first_id = _format_id_prefix(first_start)
    hour_index = shown.c.shown_at // (SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND)
    hour = (hour_index * SECONDS_PER_HOUR).label("hour")
    is_fallback = shown.c.list["source"].as_string() == "popular"
    totals = select(hour, func.count(), func.count().filter(is_fallback))
    totals = totals.where(shown.c.request_id >= first_id).group_by("hour")
    clicks = select(hour, func.count(shown.c.request_id.distinct()))
    clicks = clicks.where(events.c.request_id >= first_id, is_click(click_rule)).group_by("hour")
    with database.open_connection() as connection:
        served_counts = {row[0]: row[1:] for row in connection.execute(totals)}
        clicked_counts = dict(connection.execute(clicks).all())
    starts = range(first_start, first_start + hour_count * SECONDS_PER_HOUR, SECONDS_PER_HOUR)
    return [
        HourlyCounts(start, *served_counts.get(start, (0, 0)), clicked_counts.get(start, 0))
        for start in starts
    ]


def is_click(rule: ClickRule) -> ColumnElement[bool]:
    """Return the condition that a row of `events` is a click on a row of `shown`, under `rule`."""
    rating = events.c.rating
    low, high = rule.negative_ratings
    is_rated = rating.is_distinct_from(rule.unrated_code) & (
        (rating != 0) | (events.c.type == "rating")
    )
    is_negative = is_rated & (rating >= low) & (rating < high)
    is_negative |= (events.c.quantity < 0) | (events.c.value < 0)
    return (
        (events.c.request_id == shown.c.request_id)
        & events.c.type.not_in(rule.excluded_types)
        & ~func.coalesce(is_negative, False)
    )


def delete_old_lists(database: Database, before: float, *, keep_running_experiments: bool) -> None:
    is_old = shown.c.request_id < _format_id_prefix(before)
    _delete_oldest_lists(
        database, (is_old & _is_evictable()) if keep_running_experiments else is_old
    )


def delete_future_lists(database: Database, after: float) -> None:
    """Delete the lists that were logged while the clock was ahead, which would not age."""
    _delete_oldest_lists(database, shown.c.request_id >= _format_id_prefix(after))


def get_usage(database: Database, max_bytes: int) -> Usage:
    """Return the size of the lists and their limit.

    The limit is `max_bytes`, or half of the disk space that is free or used by lists if that is
    less.
    """
    with database.open_connection() as connection:
        used_bytes: int = connection.execute(select(state.c.shown_bytes)).scalar_one()
    if (free_bytes := database.get_free_bytes()) is None:
        return Usage(used_bytes, max_bytes)
    available_bytes = max(used_bytes + free_bytes - DISK_RESERVE_BYTES, 0)
    return Usage(used_bytes, min(max_bytes, available_bytes // 2))


def evict_lists(database: Database, max_bytes: int, needed_bytes: int = 0) -> bool:
    """Delete the oldest lists until `needed_bytes` more fit. Return whether they do."""
    used_bytes, limit_bytes = get_usage(database, max_bytes)
    if (excess_bytes := used_bytes + needed_bytes - limit_bytes) <= 0:
        return True
    # More than the excess, so that the following batches need no deletion.
    target_bytes = excess_bytes + int(limit_bytes * _EVICTED_SHARE)
    return _delete_oldest_lists(database, _is_evictable(), target_bytes) >= excess_bytes


def has_evictable_lists(database: Database) -> bool:
    with database.open_connection() as connection:
        return bool(connection.scalar(select(select(shown).where(_is_evictable()).exists())))


def estimate_bytes(rows: Sequence[EncodedList]) -> int:
    return sum(len(json_row) for _, _, json_row in rows) + _ROW_OVERHEAD_BYTES * len(rows)


def delete_lists(
    connection: Connection,
    condition: ColumnElement[bool],
    parameters: Mapping[str, Any] | None = None,
) -> int:
    """Delete the lists that meet `condition`. Return the number of bytes that were freed."""
    deletion = shown.delete().where(condition).returning(_ROW_BYTES)
    freed_bytes = sum(connection.scalars(deletion, parameters))
    _add_to_size(connection, -freed_bytes)
    return freed_bytes


def reassign_lists(connection: Connection, old_user_id: str, new_user_id: str) -> None:
    update = shown.update().where(shown.c.user_id == old_user_id).values(user_id=new_user_id)
    growth_bytes = _USER_ID_COPIES * (len(new_user_id.encode()) - len(old_user_id.encode()))
    _add_to_size(connection, connection.execute(update).rowcount * growth_bytes)


def _is_evictable() -> ColumnElement[bool]:
    running = select(experiments.c.name).where(experiments.c.stopped_at.is_(None))
    return shown.c.experiment.is_(None) | shown.c.experiment.not_in(running)


def _delete_oldest_lists(
    database: Database, condition: ColumnElement[bool], target_bytes: float = math.inf
) -> int:
    """Delete in batches, so that live writes can run between them. Return the bytes freed."""
    oldest = select(shown.c.request_id, _ROW_BYTES).where(condition).order_by(shown.c.request_id)
    freed_bytes = 0
    last_id = ""
    while freed_bytes < target_bytes:
        is_remaining = shown.c.request_id > last_id
        with database.open_connection() as connection:
            rows = connection.execute(oldest.where(is_remaining).limit(_DELETE_BATCH_SIZE)).all()
        if not rows:
            break
        cumulative_bytes = list(accumulate(row_bytes for _, row_bytes in rows))
        last_index = bisect_left(cumulative_bytes, target_bytes - freed_bytes, hi=len(rows) - 1)
        last_id = rows[last_index].request_id
        with database.begin_write(exclusive=True) as connection:
            is_in_batch = is_remaining & (shown.c.request_id <= last_id)
            freed_bytes += delete_lists(connection, condition & is_in_batch)
    return freed_bytes


def _measure_bytes(connection: Connection, condition: ColumnElement[bool]) -> int:
    return int(connection.scalar(select(func.sum(_ROW_BYTES)).where(condition)) or 0)


def _add_to_size(connection: Connection, byte_count: int) -> None:
    if byte_count:
        connection.execute(state.update().values(shown_bytes=state.c.shown_bytes + byte_count))

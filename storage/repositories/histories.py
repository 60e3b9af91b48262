"""Reads the event log: a few histories for serving, or all events for training."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from math import inf
from operator import itemgetter
from random import Random
from time import time_ns
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    SelectBase,
    bindparam,
    case,
    func,
    literal,
    literal_column,
    or_,
    select,
    union_all,
)

from domain.feedback import TIMESTAMP_INDEX, Feedback
from domain.timestamps import MICROSECONDS_PER_SECOND
from storage.database import Database, run_transaction
from storage.database.schema import events, sessions, state, users

MAX_CLOCK_SKEW = 300 * MICROSECONDS_PER_SECOND  # by which a timestamp may lead the wall clock
MAX_HISTORY_LENGTH = 20_000  # a history with up to this many events is read whole
TRUNCATED_HISTORY_LENGTH = 2_000  # the events read of a longer one, usually of a shared id
_MAX_TYPE_COUNT = 50
_STREAM_BATCH_SIZE = 50_000
# An event cannot have happened after it was received.
_EVENT_TIME = func.coalesce(events.c.received_at, events.c.timestamp)
FEEDBACK_COLUMNS = (  # the fields of `Feedback`
    events.c.item_id,
    events.c.type,
    events.c.rating,
    events.c.quantity,
    _EVENT_TIME.label("timestamp"),
    events.c.position,
    events.c.value,
)


class Revisions(NamedTuple):
    """The cache revisions and the active version at the start of a batch of requests."""

    store_revision: str
    active_version: str | None
    catalogue_serial: int
    users: dict[str, tuple[int, str]]  # the key and the revision
    sessions: dict[str, str]


class StoredHistories(NamedTuple):
    """The events of users and sessions, oldest first. An unknown key gives an empty list."""

    users: dict[int, list[Feedback]]
    sessions: dict[str, list[Feedback]]
    attributes: dict[int, dict[str, Any]]  # by user key, if a model uses them


def get_future_cutoff() -> int:
    """Return the timestamp after which an event is future-dated, and left out of statistics."""
    return time_ns() // 1000 + MAX_CLOCK_SKEW


def exclude_future_events() -> ColumnElement[bool]:
    """Return the condition that a row of `events` is not future-dated."""
    return or_(events.c.timestamp.is_(None), events.c.timestamp <= get_future_cutoff())


@cache  # these run for every batch of requests
def _build_user_revision_statement(database: Database) -> Select[*tuple[Any, ...]]:
    user_columns = users.c.user_id, users.c.key, users.c.revision
    store_columns = state.c.revision, state.c.active_version, state.c.catalogue_serial
    return select(*user_columns, *store_columns).select_from(
        state.outerjoin(users, database.match_ids(users.c.user_id))
    )


@cache
def _build_session_revision_statement(database: Database) -> Select[*tuple[Any, ...]]:
    return select(sessions).where(database.match_ids(sessions.c.session_id))


def read_revisions(
    database: Database,
    connection: Connection,
    user_ids: Collection[str] = (),
    session_ids: Collection[str] = (),
) -> Revisions:
    rows = connection.execute(
        _build_user_revision_statement(database), {"ids": list(user_ids)}
    ).all()
    user_revisions = {row[0]: row[1:3] for row in rows if row[0] is not None}
    store_revision, active_version, catalogue_serial = rows[0][3:]
    revisions = Revisions(store_revision, active_version, catalogue_serial, user_revisions, {})
    if session_ids:
        session_rows = connection.execute(
            _build_session_revision_statement(database), {"ids": list(session_ids)}
        )
        revisions.sessions.update(session_rows.all())
    return revisions


def create_empty_histories() -> StoredHistories:
    return StoredHistories(defaultdict(list), defaultdict(list), defaultdict(dict))


def read_stored_histories(
    database: Database,
    connection: Connection,
    user_keys: Collection[int],
    session_ids: Collection[str],
) -> StoredHistories:
    histories = create_empty_histories()
    histories.users.update(_read_owner_histories(database, connection, "user_key", user_keys))
    histories.sessions.update(
        _read_owner_histories(database, connection, "session_id", session_ids)
    )
    return histories


def _read_owner_histories(
    database: Database, connection: Connection, owner: str, owner_ids: Collection[Any]
) -> Iterator[tuple[Any, list[Feedback]]]:
    """Yield the history of each of `owner_ids`, which are values of the column `owner`.

    One statement reads them all. Only an over-long or future-dated history takes another.
    """
    if not owner_ids:
        return
    statement = _select_histories(database, owner)
    cutoff = get_future_cutoff()
    rows: SelectBase
    for owner_id, text in connection.execute(statement, {"ids": list(owner_ids)}).all():
        if text is None:
            rows = _select_latest_events(connection, owner, owner_id)
        elif _ends_in_future(history := orjson.loads(text), cutoff):
            rows = _select_events(owner).where(events.c[owner] == owner_id)
        else:
            yield owner_id, history
            continue
        text = connection.scalar(_select_json(database, rows, "id"))
        yield owner_id, _redate_future_events(orjson.loads(text or "[]"), cutoff)


@cache
def _select_histories(database: Database, owner: str) -> Select[*tuple[Any, ...]]:
    """Select each owner in `ids` and their history, or NULL if it exceeds MAX_HISTORY_LENGTH."""
    owner_id = database.unnest_ids(events.c[owner].type)
    is_own = events.c[owner] == owner_id
    index_order = (events.c.type, events.c.id) if owner == "user_key" else (events.c.id,)
    excess = select(events.c.id).where(is_own).order_by(*index_order)
    excess = excess.offset(_hide_from_planner(MAX_HISTORY_LENGTH)).limit(literal_column("1"))
    is_within_limit = excess.correlate_except(events).scalar_subquery().is_(None)
    rows = _select_events(owner).where(is_own).correlate_except(events)
    history = func.coalesce(_select_json(database, rows).scalar_subquery(), "[]")
    return select(owner_id, case((is_within_limit, history)))


def _hide_from_planner(value: int | str) -> ColumnElement[Any]:
    """Wrap a limit or an owner in a subquery, so that PostgreSQL plans an index scan that stops
    early. Given the value, it may sort all of the owner's events, or spend longer on JIT.
    """
    return select(literal(value)).scalar_subquery()


def _select_events(owner: str) -> Select[*tuple[Any, ...]]:
    session_start: ColumnElement[Any] = literal_column("0")
    if owner == "user_key":  # as in training, a user's sessions with no times follow one another
        session_events = events.alias()
        first_id = select(func.min(session_events.c.id)).where(
            session_events.c.session_id == events.c.session_id
        )
        is_untimed = events.c.timestamp.is_(None) & events.c.session_id.is_not(None)
        session_start = case((is_untimed, first_id.scalar_subquery()))
    return select(*FEEDBACK_COLUMNS, session_start.label("session_start"), events.c.id)


def _select_json(database: Database, rows: SelectBase, *extra_names: str) -> Select[str]:
    """Select `rows`, oldest first, as one JSON text: drivers are slow at many small rows."""
    columns = rows.subquery().c
    order = (columns[name].nulls_first() for name in ("timestamp", "session_start", "position"))
    names = *(column.name for column in FEEDBACK_COLUMNS), *extra_names
    ordered = select(*columns[names]).order_by(*order, columns.id).subquery()
    return select(database.aggregate_json_rows(*ordered.c))


def _select_latest_events(connection: Connection, owner: str, owner_id: Any) -> SelectBase:
    """Select the events stored last. A user's event types have equal shares of the limit, so
    views and impressions never displace purchases and dislikes.
    """
    rows = _select_events(owner).where(events.c[owner] == _hide_from_planner(owner_id))
    types = _read_event_types(connection, owner_id) if owner == "user_key" else []
    parts = [rows.where(events.c.type == type_) for type_ in types] or [rows]
    limit = _hide_from_planner(TRUNCATED_HISTORY_LENGTH // len(parts))
    latest = (part.order_by(events.c.id.desc()).limit(limit).subquery() for part in parts)
    return union_all(*map(select, latest))


def _read_event_types(connection: Connection, user_key: int) -> list[str]:
    """Return up to _MAX_TYPE_COUNT of a user's event types, with one index lookup for each."""
    is_next = (events.c.user_key == user_key) & (events.c.type > bindparam("previous"))
    statement = select(func.min(events.c.type)).where(is_next)
    types = [""]
    while len(types) <= _MAX_TYPE_COUNT:
        if (type_ := connection.scalar(statement, {"previous": types[-1]})) is None:
            break
        types.append(type_)
    return types[1:]


def _ends_in_future(rows: list[Any], cutoff: int) -> bool:
    return bool(rows) and (rows[-1][TIMESTAMP_INDEX] or 0) > cutoff


def _redate_future_events(rows: list[Any], cutoff: int) -> list[Feedback]:
    """Date each future-dated event directly after the events that were stored before it.

    Such an event came from a file or a wrong server clock, and has no `received_at`.
    `rows` are oldest first and end in their event id, which is removed.
    """
    if _ends_in_future(rows, cutoff):
        latest_time = 0
        for row in sorted(rows, key=itemgetter(-1)):
            if (row[TIMESTAMP_INDEX] or 0) > cutoff:
                row[TIMESTAMP_INDEX] = latest_time + 1
            latest_time = max(latest_time, row[TIMESTAMP_INDEX] or 0)
        rows.sort(key=lambda row: -inf if row[TIMESTAMP_INDEX] is None else row[TIMESTAMP_INDEX])
    return [row[:-1] for row in rows]


def get_log_position(database: Database) -> tuple[int, int]:
    """Return the event count and the last event id. Any insertion or deletion changes them."""
    last_id_query = select(func.coalesce(func.max(events.c.id), 0)).scalar_subquery()
    count_query = select(func.count()).select_from(events).scalar_subquery()
    with database.open_connection() as connection:
        event_count, last_id = connection.execute(select(count_query, last_id_query)).one()
    return event_count, last_id


def get_training_log_position(database: Database) -> tuple[int, int]:
    """Return the log position of the events that are not future-dated, which training reads."""
    statement = select(func.count(), func.coalesce(func.max(events.c.id), 0))
    with database.open_connection() as connection:
        event_count, last_id = connection.execute(statement.where(exclude_future_events())).one()
    return event_count, last_id


def sample_events(database: Database, sample_size: int) -> tuple[Sequence[Sequence[Any]], bool]:
    """Return up to `sample_size` random events that are not future-dated, oldest first, and
    whether they are all such events. A row is the user key, the session id and FEEDBACK_COLUMNS.
    """
    statement = select(events.c.user_key, events.c.session_id, *FEEDBACK_COLUMNS)
    statement = statement.where(exclude_future_events())
    statement = statement.order_by(_EVENT_TIME.nulls_first(), events.c.id)
    with database.open_connection() as connection:
        if connection.scalar(select(events.c.id).offset(sample_size).limit(1)) is None:
            return connection.execute(statement).all(), True
        first_id, last_id = (
            connection.scalar(select(aggregate(events.c.id))) for aggregate in (func.min, func.max)
        )
        id_range = range(first_id or 0, (last_id or 0) + 1)
        ids = Random(0).sample(id_range, min(sample_size, len(id_range)))
        result = connection.execute(statement.where(database.match_ids(events.c.id)), {"ids": ids})
        return result.all(), False


def read_example_ids(database: Database) -> tuple[str | None, list[str]]:
    """Return the first user id and the first three distinct item ids in the log."""
    user_ids = select(users.c.user_id).join(events, events.c.user_key == users.c.key)
    with database.open_connection() as connection:
        user_id = connection.scalar(user_ids.order_by(events.c.id).limit(1))
        item_ids = connection.scalars(select(events.c.item_id).order_by(events.c.id).limit(100))
        return user_id, list(dict.fromkeys(item_ids))[:3]


def read_user_keys(database: Database) -> dict[str, int]:
    with database.open_connection() as connection:
        return {row[0]: row[1] for row in connection.execute(select(users.c.user_id, users.c.key))}


def stream_columns(database: Database, names: Sequence[str]) -> Iterator[dict[str, Sequence[Any]]]:
    """Yield the columns `names` of the events that are not future-dated, in batches, by id."""
    columns = (_EVENT_TIME if name == "timestamp" else events.c[name] for name in names)
    statement = select(*columns).where(exclude_future_events())
    statement = statement.order_by(events.c.id)
    with database.open_connection() as connection, run_transaction(connection):
        result = connection.execute(statement.execution_options(yield_per=_STREAM_BATCH_SIZE))
        for rows in result.partitions():
            yield dict(zip(names, zip(*rows, strict=True), strict=True))

"""Stages an import's rows in a temporary table, so that only the merge delays live writes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    false,
    func,
    select,
)

from domain.events import EventRow
from storage.database import Database
from storage.database.schema import KEY_TYPE, erased_events, events
from storage.identity import erasures, tombstones
from storage.identity.rules import REDELIVERY_FIELDS, Candidate

# The columns that are copied to `events` unchanged.
COPIED_NAMES = (*EventRow._fields[1:], "received_at", "is_live", "file_digest")

_BATCH_SIZE = 50_000
_MAX_SEEN_USER_COUNT = 1_000_000


def define_temporary_table(name: str, *parts: Any, **options: Any) -> Table:
    return Table(name, MetaData(), *parts, prefixes=["TEMPORARY"], **options)


staged = define_temporary_table(
    "staged",
    Column("number", KEY_TYPE, autoincrement=False),
    PrimaryKeyConstraint("number").ddl_if("sqlite"),  # elsewhere it is faster to add after loading
    Column("user_id", Text),
    Column("account_id", Text),  # in an export: the account to which a merge moved the event
    Column("is_new_user", Integer),  # 1 in each user's first row, and perhaps in a few more
    Column("v1_identity", LargeBinary),
    Column("is_live", Boolean, server_default=false()),
    *(Column(name, events.c[name].type) for name in COPIED_NAMES if name != "is_live"),
)
staged_user_ids = select(staged.c.user_id).where(
    staged.c.is_new_user == 1, staged.c.user_id.is_not(None)
)


class EventBatch(NamedTuple):
    """Some rows of one file, as columns of `staged`."""

    file_index: int
    columns: dict[str, list[Any]]


@dataclass
class StagedFile:
    start: int  # its rows are numbered from `start`, up to but excluding `stop`
    stop: int
    filled_names: set[str] = field(default_factory=set)  # the columns with some value
    null_names: set[str] = field(default_factory=set)  # the columns with some NULL

    @property
    def row_count(self) -> int:
        return self.stop - self.start

    def contains_row(self, number: ColumnElement[Any]) -> ColumnElement[bool]:
        return number.between(self.start, self.stop - 1)


def stage_events(
    database: Database, connection: Connection, batches: Iterable[EventBatch]
) -> list[StagedFile]:
    """Create `staged` and load `batches` into it. Return the row range of each file."""
    files = dict[int, StagedFile]()
    seen_user_ids = set[str | None]()

    def number_rows() -> Iterator[dict[str, Sequence[Any]]]:
        start = 0
        for file_index, columns in batches:
            file = files.setdefault(file_index, StagedFile(start, start))
            file.stop = start + len(columns["item_id"])
            for name in staged.c.keys():  # noqa: SIM118
                values = columns.get(name, [None])
                if (null_count := values.count(None)) < len(values):
                    file.filled_names.add(name)
                if null_count:
                    file.null_names.add(name)
            if len(seen_user_ids) > _MAX_SEEN_USER_COUNT:
                seen_user_ids.clear()
            if "user_id" in columns:
                columns["is_new_user"] = _flag_first_rows(columns["user_id"], seen_user_ids)
            yield {"number": range(start, file.stop), **columns}
            start = file.stop

    staged.create(connection)
    database.load_rows(connection, staged, number_rows())
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"CREATE UNIQUE INDEX ON {staged.name} (number)")
    return list(files.values())


def _flag_first_rows(user_ids: Sequence[str | None], seen: set[str | None]) -> list[int]:
    """Return 1 for each of `user_ids` that is not yet in `seen`, and add it there.

    This is much faster than an ordered SELECT DISTINCT.
    """
    flags = [0] * len(user_ids)
    for index, user_id in enumerate(user_ids):
        if user_id not in seen:
            seen.add(user_id)
            flags[index] = 1
    return flags


def drop_redeliveries(connection: Connection, file: StagedFile) -> None:
    """Delete the rows of `file` that repeat an earlier row with an event_id."""
    if "event_id" not in file.filled_names:
        return
    has_id = (file.contains_row(staged.c.number), staged.c.event_id.is_not(None))
    repeated = select(staged.c.event_id).where(*has_id).group_by(staged.c.event_id)
    repeated_ids = repeated.having(func.count() > 1).correlate(None)
    rank = func.row_number().over(
        partition_by=[*staged.c[REDELIVERY_FIELDS]], order_by=staged.c.number
    )
    ranked = select(staged.c.number, rank.label("rank")).where(
        *has_id, staged.c.event_id.in_(repeated_ids)
    )
    rows = ranked.subquery()
    repeats = select(rows.c.number).where(rows.c.rank > 1)
    connection.execute(staged.delete().where(*has_id, staged.c.number.in_(repeats)))


def drop_erased_events(database: Database, connection: Connection) -> int:
    """Delete the rows that were erased. Return how many of them name a user who was not."""
    if not erasures.has_erasures(connection):
        return 0
    erased_rows = dict[int, str | None]()  # the user_id, by row number
    erased_user_ids = set[str]()
    for owner, condition, ids in _find_erasure_candidates(database, connection, erased_user_ids):
        statement = select(
            *staged.c["number", "is_live", "v1_identity"], owner, *staged.c[EventRow._fields[1:]]
        ).where(condition)
        result = connection.execute(
            statement.execution_options(yield_per=_BATCH_SIZE), {"ids": ids}
        )
        for partition in result.partitions():
            incoming = [
                Candidate(number, EventRow._make(values), is_live=is_live, v1_identity=identity)
                for number, is_live, identity, *values in partition
            ]
            keys = erasures.find_erased_events(database, connection, incoming)
            erased_rows |= {
                candidate.key: candidate.row.user_id
                for candidate in incoming
                if candidate.key in keys
            }
    if not erased_rows:
        return 0
    # An erasure also covers the rows of a user's sessions from before they signed in.
    is_listed = database.match_ids(staged.c.number)
    session_ids = select(staged.c.session_id).where(is_listed).correlate(None)
    is_anonymous = staged.c.user_id.is_(None) & staged.c.session_id.in_(session_ids)
    named_numbers = [
        number for number, user_id in erased_rows.items() if user_id in erased_user_ids
    ]
    connection.execute(staged.delete().where(is_anonymous), {"ids": named_numbers})
    connection.execute(staged.delete().where(is_listed), {"ids": list(erased_rows)})
    user_ids = [user_id for user_id in erased_rows.values() if user_id]
    update = staged.update().where(database.match_ids(staged.c.user_id))
    connection.execute(update.values(is_new_user=1), {"ids": list(set(user_ids))})
    return sum(user_id not in erased_user_ids for user_id in user_ids)


def _find_erasure_candidates(
    database: Database, connection: Connection, erased_user_ids: set[str]
) -> Iterator[tuple[Column[Any], ColumnElement[bool], list[str]]]:
    """Yield conditions, with their owner column and `ids`, that every erased row meets one of.

    Hashing ids is far cheaper than hashing rows. Erased users are added to `erased_user_ids`.
    """
    for name in (*tombstones.ID_BASES, "account_id"):
        column = staged.c[name]
        is_user = name in ("user_id", "account_id")
        values = staged_user_ids if name == "user_id" else select(column).where(column != "")
        candidate_ids = set[str]()
        result = connection.scalars(values.execution_options(yield_per=_BATCH_SIZE))
        for ids in map(set, batched(result, _BATCH_SIZE, strict=False)):
            field_name = "user_id" if is_user else name
            candidate_ids |= tombstones.find_tombstoned_ids(database, connection, field_name, ids)
            if is_user:
                erasure_times = erasures.read_erasure_times(database, connection, ids)
                erased_user_ids.update(erasure_times)
                candidate_ids.update(erasure_times)
        if candidate_ids:
            yield (
                column if is_user else staged.c.user_id,
                database.match_ids(column),
                [*candidate_ids],
            )
    yield staged.c.user_id, staged.c.v1_identity.in_(select(erased_events)), []

"""Finds the staged rows that duplicate stored events, and records that the import asserts them.

SQL pairs a row with its only candidate if the two do not conflict. `pair_events` decides the rest.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Select,
    Table,
    UniqueConstraint,
    and_,
    case,
    func,
    literal,
    or_,
    select,
    true,
)

from domain.events import EventRow
from storage.database import Database
from storage.database.schema import KEY_TYPE, events, imports, supplies, users
from storage.identity import event_provenance
from storage.identity.deduplication import create_candidate, read_candidates
from storage.identity.rules import (
    CONTENT_LOOKUPS,
    ID_LOOKUPS,
    Candidate,
    Lookup,
    is_contradictory,
    pair_events,
)
from storage.transfer.staging import StagedFile, define_temporary_table, staged

_BATCH_SIZE = 5000
_SEVERAL_CANDIDATES = 0  # stored instead of an event's id
_INVARIANT_NAMES = ("item_id", "type", "file_digest")  # the columns that no variant has

_candidates = define_temporary_table(
    "candidates",
    Column("lookup", Integer, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("event_key", BigInteger),
    sqlite_with_rowid=False,
)
_matches = define_temporary_table(
    "matches",
    Column("number", KEY_TYPE, primary_key=True, autoincrement=False),
    Column("file_start", BigInteger),  # each file can assert an event once
    Column("event_key", BigInteger),
    Column("variant", Integer),  # NULL if the row asserts new values
    UniqueConstraint("file_start", "event_key"),
)
_ambiguous_rows = define_temporary_table(
    "ambiguous_rows", Column("number", KEY_TYPE, primary_key=True, autoincrement=False)
)

_account = users.alias("account")
incoming = (
    select(
        staged,
        users.c.key.label("user_key"),
        _account.c.key.label("account_key"),
        func.coalesce(_account.c.key, users.c.merged_into).label("merged_into"),
    )
    .outerjoin_from(staged, users, staged.c.user_id == users.c.user_id)
    .outerjoin(_account, staged.c.account_id == _account.c.user_id)
    .subquery("incoming")
)


def is_matched(number: ColumnElement[Any]) -> ColumnElement[bool]:
    return select(_matches.c.number).where(_matches.c.number == number).exists()


def _is_candidate(lookup_index: int, file: StagedFile) -> ColumnElement[bool]:
    return (_candidates.c.lookup == lookup_index) & file.contains_row(_candidates.c.number)


class AmbiguousMatches(NamedTuple):
    """The rows that resemble a stored event but contradict it, and had the same outcome."""

    is_duplicate: bool
    row_count: int
    example: EventRow


class DuplicateFinder:
    """Compares one import's files in turn with the stored events that meet `condition`."""

    def __init__(
        self,
        database: Database,
        connection: Connection,
        import_id: int,
        condition: ColumnElement[bool],
    ) -> None:
        self._database = database
        self._connection = connection
        self._import_id = import_id
        self._condition = condition
        for table in (_candidates, _matches, _ambiguous_rows):
            table.create(connection)
        self._has_merges = self._has_rows(users.c.merged_into.is_not(None))

    def match_file(self, file: StagedFile) -> int:
        """Return how many rows of `file` are duplicates. Unless all are, see `is_matched`."""
        if self._match_whole_import(file):
            return file.row_count
        match_count = self._pair_rows_by_position(file) if "file_digest" in file.filled_names else 0
        for lookup_index, lookup in enumerate((*ID_LOOKUPS, *CONTENT_LOOKUPS)):
            if match_count == file.row_count or not self._is_lookup_applicable(lookup, file):
                continue
            if not (candidate_count := self._find_candidates(lookup_index, lookup, file)):
                continue
            if not match_count and self._has_only_other_files(lookup_index, lookup, file):
                numbers = select(_candidates.c.number).where(_is_candidate(lookup_index, file))
                self._insert_rows(_ambiguous_rows, numbers)
                continue
            unique_count = self._pair_unique_candidates(lookup_index, lookup, file)
            match_count += unique_count
            if unique_count < candidate_count:
                match_count += self._pair_remaining_rows(lookup_index, lookup, file)
        if match_count:
            self._record_assertions(file)
        return match_count

    def read_ambiguous_matches(self) -> Iterator[AmbiguousMatches]:
        for is_duplicate in (True, False):
            condition = is_matched(_ambiguous_rows.c.number)
            summary = select(func.count(), func.min(_ambiguous_rows.c.number))
            summary = summary.where(condition if is_duplicate else ~condition)
            row_count, number = self._connection.execute(summary).one()
            if row_count:
                example = select(*staged.c[EventRow._fields]).where(staged.c.number == number)
                yield AmbiguousMatches(
                    is_duplicate, row_count, EventRow(*self._connection.execute(example).one())
                )

    def _match_whole_import(self, file: StagedFile) -> bool:
        """Return whether `file` repeats an earlier import row for row, and record it if so.

        One comparison then replaces the lookups. That import must have stored all its rows, and
        `file` must repeat them all: otherwise an older equal event could be the correct match.
        """
        statement = select(staged).where(staged.c.number == file.start)
        if not (first_row := self._connection.execute(statement).first()):
            return False
        same_size_ids = select(imports.c.import_id).where(
            imports.c.rows == file.row_count, imports.c.stored == file.row_count
        )
        first_events = select(events.c.import_id, func.min(events.c.id)).where(
            *(events.c[name] == first_row._mapping[name] for name in ("timestamp", "item_id")),
            events.c.file_digest == first_row.file_digest,
            events.c.import_id.in_(same_size_ids),
        )
        statement = first_events.group_by(events.c.import_id).order_by(events.c.import_id)
        if not (first_event := self._connection.execute(statement.limit(1)).first()):
            return False
        import_id, first_key = first_event
        new = incoming.c
        last_key = first_key + file.row_count - 1
        is_equal = and_(
            *(events.c[name].is_not_distinct_from(new[name]) for name in _INVARIANT_NAMES),
            events.c.import_id == import_id,
            event_provenance.select_variant_number(incoming) == 0,
        )
        equal_count = self._connection.scalar(
            select(func.count().filter(is_equal))
            .join_from(incoming, events, events.c.id == new.number + (first_key - file.start))
            .where(file.contains_row(new.number), events.c.id.between(first_key, last_key))
        )
        if equal_count != file.row_count:
            return False
        insert = self._database.build_insert(supplies).on_conflict_do_nothing()
        self._connection.execute(insert.values((self._import_id, 0, first_key, last_key)))
        return True

    def _pair_rows_by_position(self, file: StagedFile) -> int:
        """Pair the untimed rows of a file that is imported again in the same order.

        Its events have consecutive ids. Repeated rows are common in such a file, and a lookup
        would leave all of them to `pair_events`, which is several times slower.
        """
        new = incoming.c
        is_same_file = and_(
            events.c.timestamp.is_(None),
            events.c.item_id == new.item_id,
            events.c.file_digest == new.file_digest,
            self._condition,
        )
        first_event = select(func.min(events.c.id)).join_from(incoming, events, is_same_file)
        first_key = self._connection.scalar(first_event.where(new.number == file.start))
        if first_key is None:
            return 0
        event_key = (staged.c.number + (first_key - file.start)).label("event_key")
        pairs = select(staged.c.number, event_key).subquery()
        names = ("user_key", *EventRow._fields[1:], "file_digest")
        # IS TRUE keeps the planner from joining on these columns instead of the event's id.
        is_equal = and_(*(events.c[name].is_not_distinct_from(new[name]) for name in names))
        is_untimed = new.file_digest.is_not(None)
        return self._insert_matches(file, pairs, is_untimed, is_equal.is_(True), self._condition)

    def _is_lookup_applicable(self, lookup: Lookup, file: StagedFile) -> bool:
        filled_names = file.filled_names.copy()
        if "user_id" in filled_names:
            filled_names.add("user_key")
        if "account_id" in filled_names or ("user_id" in filled_names and self._has_merges):
            filled_names.add("merged_into")
        return (
            filled_names.issuperset(lookup.get_key_names())
            and file.null_names.issuperset(lookup.incoming_null_columns)
            and self._has_rows(events.c[lookup.stored_column].is_not(None))
        )

    def _has_rows(self, condition: ColumnElement[bool]) -> bool:
        return bool(self._connection.scalar(select(select(1).where(condition).exists())))

    def _find_candidates(self, lookup_index: int, lookup: Lookup, file: StagedFile) -> int:
        """Store the candidate of each unmatched row that has any. Return the row count."""
        conditions = lookup.build_conditions(incoming.c)
        candidate_keys = select(events.c.id).where(*conditions, self._condition).correlate(incoming)
        first_two = candidate_keys.limit(2).subquery()
        only_key = case((func.count() > 1, _SEVERAL_CANDIDATES), else_=func.min(first_two.c.id))
        rows = select(
            literal(lookup_index), incoming.c.number, select(only_key).scalar_subquery()
        ).where(
            file.contains_row(incoming.c.number),
            incoming.c[lookup.column].is_not(None),
            *(incoming.c[name].is_(None) for name in lookup.incoming_null_columns),
            candidate_keys.exists(),
            ~is_matched(incoming.c.number),
        )
        return self._insert_rows(_candidates, rows)

    def _has_only_other_files(self, lookup_index: int, lookup: Lookup, file: StagedFile) -> bool:
        """Return whether the candidates are all untimed rows of other files, which never match."""
        if "timestamp" not in lookup.null_columns:
            return False
        keys = (
            select(*incoming.c[lookup.get_key_names()])
            .join_from(_candidates, incoming, _candidates.c.number == incoming.c.number)
            .where(_is_candidate(lookup_index, file), file.contains_row(incoming.c.number))
            .distinct()
            .subquery()
        )
        is_in_file = file.contains_row(staged.c.number)
        has_same_digest = or_(
            *(
                events.c.file_digest.in_(select(staged.c[name]).where(is_in_file))
                for name in ("file_digest", "v1_identity")
            )
        )
        same_file = select(events.c.id).where(*lookup.build_conditions(keys.c), has_same_digest)
        statement = select(1).select_from(keys).where(same_file.exists()).limit(1)
        return not self._connection.scalar(statement)

    def _pair_unique_candidates(self, lookup_index: int, lookup: Lookup, file: StagedFile) -> int:
        """Pair each row with its only candidate, unless they conflict. Return the pair count."""
        new = incoming.c
        conditions = [
            events.c.user_key.is_not_distinct_from(new.user_key),
            events.c.timestamp.is_not_distinct_from(new.timestamp),
            *(
                func.coalesce(events.c[name] == new[name], True)
                for name in EventRow._fields[4:]
                if name in file.filled_names
            ),
        ]
        if "timestamp" in lookup.null_columns:
            conditions.append(events.c.file_digest.in_([new.file_digest, new.v1_identity]))
        is_current = _is_candidate(lookup_index, file)
        return self._insert_matches(file, _candidates, is_current, *conditions)

    def _pair_remaining_rows(self, lookup_index: int, lookup: Lookup, file: StagedFile) -> int:
        """Pair the other rows that have candidates by `pair_events`. Return the pair count."""
        is_claimed = (_matches.c.file_start == file.start) & (_matches.c.event_key == events.c.id)
        conditions = self._condition, ~select(_matches.c.number).where(is_claimed).exists()
        number, event_key = self._database.unnest_json_rows([BigInteger(), BigInteger()])
        json_pairs = select(number.label("number"), event_key.label("event_key")).subquery()
        # Distinct rows often share a timestamp. A shared id or an equal untimed row is reported.
        reports_unpaired = lookup.basis != "content" or "timestamp" in lookup.null_columns
        pairs = list[tuple[int, int]]()
        ambiguous_numbers = list[int]()
        for groups in self._read_groups(lookup_index, lookup, file):
            stored = read_candidates(self._database, self._connection, lookup, groups, *conditions)
            for group_index, group in enumerate(groups.values()):
                candidates = stored.get(group_index, ())
                group_pairs = pair_events(lookup, group, candidates)
                pairs += [(new.key, old.key) for new, old in group_pairs]
                ambiguous_numbers += [
                    new.key for new, old in group_pairs if is_contradictory(new, old)
                ]
                if reports_unpaired and len(group_pairs) < min(len(group), len(candidates)):
                    ambiguous_numbers += {candidate.key for candidate in group} - {
                        new.key for new, _ in group_pairs
                    }
        if ambiguous_numbers:
            rows = select(self._database.unnest_ids(BigInteger())).where(true())
            self._insert_rows(_ambiguous_rows, rows, {"ids": ambiguous_numbers})
        return self._insert_matches(
            file, json_pairs, parameters={"rows": orjson.dumps(pairs).decode()}
        )

    def _read_groups(
        self, lookup_index: int, lookup: Lookup, file: StagedFile
    ) -> Iterator[dict[tuple[Any, ...], list[Candidate]]]:
        """Yield batches of the unmatched rows that have candidates, grouped by lookup key."""
        new = incoming.c
        key_names = lookup.get_key_names()
        statement = (
            select(new.number, func.coalesce(new.merged_into, new.user_key))
            .add_columns(*new["is_live", "file_digest", *EventRow._fields, "v1_identity"])
            .add_columns(*(new[name].label(f"key_{name}") for name in key_names))
            .join_from(_candidates, incoming, _candidates.c.number == new.number)
            .where(_is_candidate(lookup_index, file))
            .where(file.contains_row(new.number), ~is_matched(new.number))
            .order_by(*new[*key_names, "number"])
        )
        rows = self._connection.execute(statement.execution_options(yield_per=_BATCH_SIZE))
        groups = dict[tuple[Any, ...], list[Candidate]]()
        key_start = -len(key_names)
        for key, group in groupby(map(tuple, rows), lambda row: row[key_start:]):
            groups[key] = [create_candidate(row, row[key_start - 1]) for row in group]
            if len(groups) == _BATCH_SIZE:
                yield groups
                groups = {}
        if groups:
            yield groups

    def _insert_matches(
        self,
        file: StagedFile,
        pairs: FromClause,
        *conditions: ColumnElement[bool],
        parameters: dict[str, Any] | None = None,
    ) -> int:
        """Store the `pairs` (number, event_key). The first row that claims an event keeps it."""
        variant = event_provenance.select_variant_number(incoming)
        rows = (
            select(pairs.c.number, literal(file.start), events.c.id, variant)
            .join_from(pairs, incoming, pairs.c.number == incoming.c.number)
            .join(events, pairs.c.event_key == events.c.id)
            .where(file.contains_row(incoming.c.number), *conditions)
            .order_by(pairs.c.number)
        )
        return self._insert_rows(_matches, rows, parameters)

    def _insert_rows(
        self, table: Table, rows: Select[*tuple[Any, ...]], parameters: dict[str, Any] | None = None
    ) -> int:
        insert = self._database.build_insert(table).from_select(list(table.c), rows)
        if table is not _candidates:  # its rows never conflict, and the check is slow on PostgreSQL
            insert = insert.on_conflict_do_nothing()
        statement = insert.execution_options(preserve_rowcount=True)
        row_count = self._connection.execute(statement, parameters).rowcount
        if row_count > _BATCH_SIZE:  # PostgreSQL never analyses a temporary table automatically
            self._connection.exec_driver_sql(f"ANALYZE {table.name}")
        return row_count

    def _record_assertions(self, file: StagedFile) -> None:
        is_in_file = file.contains_row(_matches.c.number)
        existing_variants = select(_matches.c.event_key, _matches.c.variant)
        existing_variants = existing_variants.where(is_in_file, _matches.c.variant.is_not(None))
        event_provenance.add_supplies(
            self._database, self._connection, self._import_id, existing_variants
        )
        new_variants = (
            select(_matches.c.event_key, incoming)
            .join_from(_matches, incoming, _matches.c.number == incoming.c.number)
            .where(is_in_file, file.contains_row(incoming.c.number), _matches.c.variant.is_(None))
        )
        # A user_id can replace a guest order's session_id.
        null_names = {*EventRow._fields} - file.filled_names - {"session_id"}
        event_provenance.add_variants(
            self._connection, new_variants.subquery(), self._import_id, null_names=null_names
        )

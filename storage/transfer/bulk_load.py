"""Stores many events in one transaction."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, func, literal, select

from storage.database import Database
from storage.database.schema import events, generate_revision, state, users
from storage.identity import event_provenance
from storage.identity.deduplication import STORED_CANDIDATES, create_candidate, find_live_duplicates
from storage.identity.rules import lock_identities
from storage.repositories import catalogue, imports
from storage.transfer import staging
from storage.transfer.bulk_deduplication import (
    AmbiguousMatches,
    DuplicateFinder,
    incoming,
    is_matched,
)
from storage.transfer.staging import COPIED_NAMES, EventBatch, StagedFile, staged

ItemAttributes = dict[str, dict[str, Any]]  # values by attribute, then by item

_MIN_REINDEX_ROW_COUNT = 50_000


class LoadResult(NamedTuple):
    import_id: int
    stored_count: int
    ambiguous_matches: list[AmbiguousMatches]
    ambiguous_erased_count: int  # rows that match an erased event, but name another user


def load_events(
    database: Database,
    file_names: Sequence[str],
    batches: Iterable[EventBatch],
    item_attributes: ItemAttributes,
    *,
    is_restore: bool = False,
) -> LoadResult:
    """Store all of `batches` as one import, or none of them.

    `item_attributes` fill in what the catalogue lacks. With `is_restore`, the rows of one file are
    not deduplicated against each other.
    """
    with database.open_bulk_connection() as connection:
        files = staging.stage_events(database, connection, batches)
        for file in () if is_restore else files:
            staging.drop_redeliveries(connection, file)
        with database.begin_transaction(connection):
            lock_identities(connection)
            last_key = _get_last_key(connection)
        with database.begin_transaction(connection, exclusive=True):
            result = _merge_files(database, connection, file_names, files, last_key)
            catalogue.fill_item_attributes(
                database, connection, item_attributes, select(staged.c.item_id), result.import_id
            )
            connection.execute(state.update().values(revision=generate_revision()))
        with database.begin_transaction(connection):
            merged_count = _merge_concurrent_events(
                database, connection, result.import_id, last_key
            )
    return result._replace(stored_count=result.stored_count - merged_count)


def _get_last_key(connection: Connection) -> int:
    return connection.scalar(select(func.max(events.c.id))) or 0


def _merge_files(
    database: Database,
    connection: Connection,
    file_names: Sequence[str],
    files: Sequence[StagedFile],
    last_key: int,
) -> LoadResult:
    """Insert the new rows of `files`. Live events after `last_key` are not compared with them."""
    import_id = imports.start_import(connection, "events", file_names)
    ambiguous_erased_count = staging.drop_erased_events(database, connection)
    _insert_users(database, connection, import_id, files)
    is_comparable = (events.c.id <= last_key) | events.c.import_id.is_not(None)
    finder = DuplicateFinder(database, connection, import_id, is_comparable)
    stored_count = 0
    for file in files:
        if row_count := file.row_count - finder.match_file(file):
            stored_count += _insert_events(database, connection, import_id, file, row_count)
    imports.finish_import(connection, import_id, files[-1].stop if files else 0, stored_count)
    return LoadResult(
        import_id, stored_count, [*finder.read_ambiguous_matches()], ambiguous_erased_count
    )


def _insert_users(
    database: Database, connection: Connection, import_id: int, files: Sequence[StagedFile]
) -> None:
    revision = literal(imports.get_import_revision(connection, import_id))
    sources = [staging.staged_user_ids]
    if any("account_id" in file.filled_names for file in files):
        sources.append(select(staged.c.account_id).where(staged.c.account_id.is_not(None)))
    for user_ids in sources:
        rows = user_ids.add_columns(revision).order_by(staged.c.number)
        insert = database.build_insert(users).from_select(["user_id", "revision"], rows)
        connection.execute(insert.on_conflict_do_nothing())


def _insert_events(
    database: Database, connection: Connection, import_id: int, file: StagedFile, row_count: int
) -> int:
    """Insert the unmatched rows of `file`, of which there are at most `row_count`."""
    new = incoming.c
    rows = select(
        literal(import_id),
        func.coalesce(new.account_key, new.user_key),
        case((new.account_id.is_not(None), new.user_id)),
        *new[COPIED_NAMES],
    ).where(file.contains_row(new.number), ~is_matched(new.number))
    names = ["import_id", "user_key", "visitor_id", *COPIED_NAMES]
    insert = events.insert().from_select(names, rows.order_by(new.number))
    # Rebuilding an index is much faster than doubling it by random insertions.
    is_majority = row_count >= max(_get_last_key(connection), _MIN_REINDEX_ROW_COUNT)
    is_serving = connection.scalar(select(state.c.active_version))
    rebuilds_indexes = is_majority and not (is_serving and database.REINDEXING_BLOCKS_READS)
    if rebuilds_indexes:
        database.lock_table(connection, events)
    with database.defer_indexes(connection, events) if rebuilds_indexes else nullcontext():
        return connection.execute(insert.execution_options(preserve_rowcount=True)).rowcount


def _merge_concurrent_events(
    database: Database, connection: Connection, import_id: int, last_key: int
) -> int:
    """Merge the live events after `last_key` into their imported duplicates. Return the count.

    Live writes do not wait for an import, and neither sees the other's uncommitted rows.
    """
    lock_identities(connection)
    has_id = events.c.event_id.is_not(None) | events.c.order_id.is_not(None)
    statement = STORED_CANDIDATES.where(
        events.c.id > last_key, events.c.import_id.is_(None), has_id
    )
    live_events = [
        create_candidate(row) for row in connection.execute(statement.order_by(events.c.id))
    ]
    is_imported = events.c.import_id == import_id
    if pairs := list(find_live_duplicates(database, connection, live_events, is_imported)):
        event_provenance.add_live_variants(database, connection, pairs)
        parameters = {"ids": [new.key for new, _ in pairs]}
        is_paired = database.match_ids(events.c.id)
        event_provenance.delete_events(connection, is_paired, parameters=parameters)
        connection.execute(state.update().values(revision=generate_revision()))
    return len(pairs)

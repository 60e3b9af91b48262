"""Restores an export. No value is reinterpreted, so the result equals the exported store."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from sqlalchemy import Connection, bindparam, select

from domain.attributes import ItemChange, UserChange
from domain.events import Event, EventRow, Id, compute_v1_identity
from storage.database import Database
from storage.database.schema import (
    build_catalogue_change,
    erased_events,
    event_tombstones,
    generate_revision,
    state,
    users,
)
from storage.errors import BadFileError
from storage.identity.erasures import has_erasures, read_erasure_times, record_erasures
from storage.identity.tombstones import insert_tombstones
from storage.repositories import catalogue, imports
from storage.transfer import bulk_load
from storage.transfer.export import FILE_NAMES, MANIFEST_NAME
from storage.transfer.reports import FileReport, ImportReport
from storage.transfer.staging import COPIED_NAMES, EventBatch

_BATCH_SIZE = 2000
_STAGED_NAMES = ("user_id", "account_id", "v1_identity", *COPIED_NAMES)
_get_row_values = itemgetter(*EventRow._fields)

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Digest = Annotated[str, Field(pattern="^([0-9a-f]{2}){1,32}$"), AfterValidator(bytes.fromhex)]


class _Manifest(BaseModel):
    format: Literal[1, 2]
    rows: dict[str, int]
    secret: Id
    scenarios: dict[str, dict[str, Any]]
    erasures: dict[Id, _Int64]
    erased_events: list[_Digest]
    erased_event_count: Annotated[_Int64, Field(ge=0)] = 0
    v1_erased_at: _Int64 | None = None
    tombstones: list[tuple[_Int64, _Int64, _Int64 | None, _Int64 | None, _Int64 | None, bool]] = []
    removed_attributes: list[str] = []


class _User(UserChange):
    # Several writes can add up to more attributes than one may hold.
    attributes: dict[str, Any] = Field(default_factory=dict)
    merged_into: Id | None = None
    merge_record: dict[Literal["attributes", "copied"], dict[str, Any]] | None = None


class _Item(ItemChange):
    attributes: dict[str, Any] = Field(default_factory=dict)
    added_at: float | None = None


class _Event(Event):
    type: Id
    timestamp: _Int64 | None = None
    position: float | None = None
    visitor_id: Id | None = None
    received_at: _Int64 | None = None
    # Format 1 does not say. Assuming a live event lets it match an order under a guest's id.
    is_live: bool = True
    file_digest: _Digest | None = None
    identity: _Digest | None = None  # of format 1, as is `copy`
    copy_number: int = Field(1, alias="copy")


def find_export_directory(path: Path) -> Path | None:
    """Return the export directory that is or contains `path`, if any."""
    directory = path.parent if path.name in (MANIFEST_NAME, *FILE_NAMES.values()) else path
    return directory if (directory / MANIFEST_NAME).is_file() else None


def restore_export(
    database: Database | None, directory: Path, paths: Sequence[Path]
) -> dict[str, ImportReport]:
    """Restore the files of the export `directory` that `paths` select, each in a transaction.

    If `database` is None, this is a dry run.
    """
    manifest_path = directory / MANIFEST_NAME
    manifest = _parse_record(_Manifest, manifest_path.read_bytes(), str(manifest_path))
    selected_files = {
        kind: directory / name
        for kind, name in FILE_NAMES.items()
        if {directory, directory / name} & set(paths)
    }
    for kind, file in selected_files.items():
        if not file.is_file() or _count_lines(file) != manifest.rows.get(kind):
            raise BadFileError(f"{file} is missing, or has lost or gained rows; export it again")
    if database:
        with database.open_connection() as connection:
            _select_secret(connection, manifest)  # it must raise before any write
    reports = {}
    for kind, file in selected_files.items():
        report = FileReport(str(file), {}, read_count=manifest.rows[kind])
        import_id, stored_count = _RESTORERS[kind](database, file) if database else (None, None)
        reports[kind] = ImportReport([report], stored_count, import_id=import_id)
    if database:  # last, or the erasures would filter the data of users who returned later
        _restore_state(database, manifest)
    return reports


def _restore_users(database: Database, file: Path) -> tuple[int, int]:
    records = list(_read_records(_User, file))
    with database.begin_write(exclusive=True) as connection:
        import_id = imports.start_import(connection, "users", [str(file)])
        erased_ids = catalogue.find_erased_users(
            database, connection, {record.user_id for record in records}
        )
        kept_records = [
            record for record in records if not {record.user_id, record.merged_into} & erased_ids
        ]
        _drop_copied_attributes(database, connection, records)
        # Insert them in the exported order, which `apply_user_changes` would not keep.
        rows = [
            {"user_id": record.user_id, "revision": generate_revision()} for record in kept_records
        ]
        insert = database.build_insert(users).on_conflict_do_nothing().returning(users.c.user_id)
        added_ids = set(connection.scalars(insert, rows) if rows else ())
        changes = [dict(record) for record in kept_records if record.attributes]
        stored_count = len(added_ids - {change["user_id"] for change in changes})
        stored_count += catalogue.apply_user_changes(
            database, connection, changes, import_id, limit_size=False
        )
        _restore_merges(connection, kept_records)
        imports.finish_import(connection, import_id, len(records), stored_count)
    return import_id, stored_count


def _drop_copied_attributes(
    database: Database, connection: Connection, records: Sequence[_User]
) -> None:
    """Delete from the accounts in `records` the values that came from visitors erased since."""
    visitors = {record.user_id: record for record in records if record.merge_record}
    copies = defaultdict[str | None, list[tuple[str, Any]]](list)  # by account id
    for visitor_id in read_erasure_times(database, connection, visitors):
        visitor = visitors[visitor_id]
        copies[visitor.merged_into] += (visitor.merge_record or {}).get("copied", {}).items()
    for record in records:
        for name, value in copies.get(record.user_id, ()):
            if record.attributes.get(name) == value:
                record.attributes.pop(name, None)


def _restore_merges(connection: Connection, records: Sequence[_User]) -> None:
    """Store the merges in `records`, unless they conflict with the store's or form a chain.

    Erasure does not follow a chain of merges.
    """
    account = users.alias()
    stored_merges = select(users.c.user_id, account.c.user_id).join_from(
        users, account, users.c.merged_into == account.c.key
    )
    account_ids = dict[str, str](connection.execute(stored_merges).all())  # by visitor id
    merged_ids = {*account_ids, *account_ids.values()}
    merges = [
        {
            "visitor_id": record.user_id,
            "account_id": record.merged_into,
            "merge_record": record.merge_record,
        }
        for record in records
        if record.merged_into
        and record.merged_into not in account_ids
        and record.user_id not in merged_ids
    ]
    if merges:
        key = select(account.c.key).where(account.c.user_id == bindparam("account_id"))
        update = users.update().where(users.c.user_id == bindparam("visitor_id"))
        connection.execute(update.values(merged_into=key.scalar_subquery()), merges)


def _restore_items(database: Database, file: Path) -> tuple[int, int]:
    changes = [dict(record) for record in _read_records(_Item, file)]
    with database.begin_write(exclusive=True) as connection:
        import_id = imports.start_import(connection, "items", [str(file)])
        stored_count = catalogue.apply_item_changes(
            database, connection, changes, import_id, limit_size=False
        )
        imports.finish_import(connection, import_id, len(changes), stored_count)
    return import_id, stored_count


def _restore_events(database: Database, file: Path) -> tuple[int, int]:
    def read_batches() -> Iterator[EventBatch]:
        for records in batched(_read_records(_Event, file), _BATCH_SIZE, strict=False):
            rows = [_convert_event(record) for record in records]
            yield EventBatch(0, {name: [row[name] for row in rows] for name in _STAGED_NAMES})

    result = bulk_load.load_events(database, [str(file)], read_batches(), {}, is_restore=True)
    return result.import_id, result.stored_count


def _convert_event(record: _Event) -> dict[str, Any]:
    """Return the record's values by column of the staging table."""
    values = vars(record)
    values["account_id"] = record.user_id if record.visitor_id else None
    values["user_id"] = record.visitor_id or record.user_id
    values["v1_identity"] = record.identity or compute_v1_identity(_get_row_values(values))
    if record.timestamp is None:
        values["file_digest"] = record.file_digest or record.identity
    return values


_RESTORERS = {"users": _restore_users, "items": _restore_items, "events": _restore_events}


def _restore_state(database: Database, manifest: _Manifest) -> None:
    with database.begin_write(exclusive=True) as connection:
        secret = _select_secret(connection, manifest)
        record_erasures(database, connection, manifest.erasures)
        _restore_tombstones(database, connection, manifest)
        scenarios = connection.execute(select(state.c.scenarios)).scalar_one() | manifest.scenarios
        connection.execute(build_catalogue_change().values(secret=secret, scenarios=scenarios))
        catalogue.record_removed_attributes(database, connection, manifest.removed_attributes)


def _restore_tombstones(database: Database, connection: Connection, manifest: _Manifest) -> None:
    stored_tombstones = set(map(tuple, connection.execute(select(event_tombstones))))
    insert_tombstones(
        database,
        connection,
        (tombstone for tombstone in manifest.tombstones if tombstone not in stored_tombstones),
    )
    if rows := [{"identity": identity} for identity in manifest.erased_events]:
        connection.execute(database.build_insert(erased_events).on_conflict_do_nothing(), rows)
    event_count, erased_at = connection.execute(
        select(*state.c["erased_event_count", "v1_erased_at"])
    ).one()
    event_count = max(event_count, manifest.erased_event_count, len(manifest.erased_events))
    times = manifest.erasures.values() if manifest.format == 1 else [manifest.v1_erased_at]
    erased_at = max(filter(None, [erased_at, *times]), default=None)
    connection.execute(
        state.update().values(erased_event_count=event_count, v1_erased_at=erased_at)
    )


def _select_secret(connection: Connection, manifest: _Manifest) -> str:
    """Return the secret to store: erasures are usable only with the one that hashed them."""
    if not has_erasures(connection):
        return manifest.secret
    stored_secret: str = connection.execute(select(state.c.secret)).scalar_one()
    if manifest.erasures and stored_secret != manifest.secret:
        raise BadFileError(
            "this store and the export have erasures under different secrets, which cannot be "
            "merged; import the export into a new store"
        )
    return stored_secret


def _count_lines(file: Path) -> int:
    with file.open("rb") as lines:
        return sum(1 for _ in lines)


def _read_records[Record: BaseModel](model: type[Record], file: Path) -> Iterator[Record]:
    with file.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            yield _parse_record(model, line, f"{file}, line {line_number}")


def _parse_record[Record: BaseModel](model: type[Record], text: bytes, location: str) -> Record:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"][:1]), first_error["msg"]])
        raise BadFileError(f"{location}: invalid export record ({cause})") from None

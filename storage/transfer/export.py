"""Writes the store as a directory of JSON Lines files, which `restore` reads."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import Connection, Select, select

from storage.database import Database
from storage.database.schema import (
    erased_events,
    event_tombstones,
    events,
    items,
    state,
    users,
)
from storage.identity.erasures import read_all_erasures
from storage.repositories import catalogue
from storage.transfer.staging import COPIED_NAMES

FORMAT_VERSION = 2
MANIFEST_NAME = "nextpick-export.json"
FILE_NAMES = {"users": "users.jsonl", "items": "items.jsonl", "events": "events.jsonl"}

_BATCH_SIZE = 10_000
_account = users.alias()
_STATEMENTS: dict[str, Select[*tuple[Any, ...]]] = {
    "users": select(users.c.user_id, users.c.attributes, _account.c.user_id.label("merged_into"))
    .add_columns(users.c.merge_record)
    .outerjoin_from(users, _account, users.c.merged_into == _account.c.key)
    .order_by(users.c.key),
    "items": select(*items.c["item_id", "available", "group_id", "attributes", "added_at"])
    .where(~items.c.withdrawn)
    .order_by(items.c.key),
    "events": select(users.c.user_id, *events.c["visitor_id", *COPIED_NAMES])
    .outerjoin_from(events, users, events.c.user_key == users.c.key)
    .order_by(events.c.id),
}


def write_export(database: Database, directory: Path) -> dict[str, int]:
    """Write one snapshot of the store into `directory`. Return the row count of each kind."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with database.open_snapshot() as connection:
        row_counts = {
            kind: _write_records(directory / name, _read_records(connection, kind))
            for kind, name in FILE_NAMES.items()
        }
        manifest = {"format": FORMAT_VERSION, "rows": row_counts, **_read_state(connection)}
        _write_records(directory / MANIFEST_NAME, [manifest])
    return row_counts


def _read_state(connection: Connection) -> dict[str, Any]:
    columns = state.c["scenarios", "secret", "erased_event_count", "v1_erased_at"]
    order = (column.nulls_first() for column in event_tombstones.c)
    values = connection.execute(select(*columns)).one()
    return {
        **dict(zip(map(str, columns.keys()), values, strict=True)),
        "removed_attributes": catalogue.read_removed_attributes(connection),
        "erasures": read_all_erasures(connection),
        "erased_events": connection.scalars(select(erased_events).order_by("identity")).all(),
        "tombstones": [*map(tuple, connection.execute(select(event_tombstones).order_by(*order)))],
    }


def _read_records(connection: Connection, kind: str) -> Iterator[dict[str, Any]]:
    rows = connection.execute(_STATEMENTS[kind].execution_options(yield_per=_BATCH_SIZE))
    names = [*map(str, rows.keys())]
    for row in rows:
        yield {name: value for name, value in zip(names, row, strict=True) if value is not None}


def _write_records(path: Path, records: Iterable[dict[str, Any]]) -> int:
    path.touch(mode=0o600)
    with path.open("wb") as file:
        lines = (orjson.dumps(record, bytes.hex, orjson.OPT_APPEND_NEWLINE) for record in records)
        return sum(1 for _ in map(file.write, lines))

"""The history of imports."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from storage.database import Database
from storage.database.schema import event_variants, generate_revision, imports

_LISTED_COLUMNS = ("import_id", "created_at", "kind", "files", "rows", "stored", "undone_at")


def start_import(connection: Connection, kind: str, files: Sequence[str]) -> int:
    names = [name.encode(errors="replace").decode() for name in files]
    initial_values = {
        "created_at": time.time(),
        "revision": generate_revision(),
        "rows": 0,
        "stored": 0,
    }
    insert = imports.insert().values(kind=kind, files=names, **initial_values)
    return int(connection.execute(insert.returning(imports.c.import_id)).scalar_one())


def finish_import(
    connection: Connection, import_id: int, row_count: int, stored_count: int
) -> None:
    update = imports.update().where(imports.c.import_id == import_id)
    connection.execute(update.values(rows=row_count, stored=stored_count))


def get_import_revision(connection: Connection, import_id: int) -> str:
    statement = select(imports.c.revision).where(imports.c.import_id == import_id)
    return str(connection.execute(statement).scalar_one())


def list_imports(database: Database) -> list[dict[str, Any]]:
    """Return all imports, newest first."""
    with database.open_connection() as connection:
        rows = connection.execute(
            select(*imports.c[_LISTED_COLUMNS]).order_by(imports.c.import_id.desc())
        )
        return [row._asdict() for row in rows]


def get_last_change_time(database: Database) -> float:
    """Return when an import or an undo last changed events, or 0 if none has."""
    has_variants = imports.c.import_id.in_(select(event_variants.c.import_id))
    has_effect = (imports.c.stored > 0) | imports.c.undone_at.is_not(None) | has_variants
    last_change = func.max(func.coalesce(imports.c.undone_at, imports.c.created_at))
    with database.open_connection() as connection:
        statement = select(last_change).where(imports.c.kind == "events", has_effect)
        return connection.scalar(statement) or 0.0

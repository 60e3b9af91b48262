"""A copy of the erasures outside the database, so that restoring a backup does not undo them.

Each line holds the keyed hash of an id and the time. A file is named after the secret that keys
the hashes, which a restored store shares with its original.
"""

import os
import re
from hashlib import sha256
from pathlib import Path

from sqlalchemy import func, select

from storage.database import Database
from storage.database.schema import erasures, state
from storage.identity.erasures import read_all_erasures, record_erasures, select_newer_erasures
from storage.repositories import users

_ENTRY = re.compile(rb"^([0-9a-f]{64}) (\d{1,18})\.$", re.MULTILINE)  # skips a truncated line


def replay_journal(database: Database, directory: Path) -> int:
    """Repeat the erasures that only the journal in `directory` has. Return their count."""
    journal_times = _read_journal(_get_journal_path(database, directory))
    stored_times = _read_erasures(database) if journal_times else {}
    if missing_times := select_newer_erasures(journal_times, stored_times):
        users.replay_erasures(database, missing_times)
        with database.begin_write(exclusive=True) as connection:
            record_erasures(database, connection, missing_times)  # including those of absent users
    return len(missing_times)


def update_journal(database: Database, directory: Path) -> None:
    """Append to the journal in `directory` the erasures that only the database has."""
    path = _get_journal_path(database, directory)
    if not (missing_times := select_newer_erasures(_read_erasures(database), _read_journal(path))):
        return
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("a", encoding="ascii") as file:
        file.write(
            "".join(f"\n{digest} {erased_at}." for digest, erased_at in missing_times.items())
        )
        file.flush()
        os.fsync(file.fileno())


def get_erasure_marker(database: Database) -> tuple[int, int | None]:
    """Return the count and the latest time of the erasures, which any erasure changes."""
    with database.open_connection() as connection:
        row = connection.execute(select(func.count(), func.max(erasures.c.erased_at))).one()
    return row[0], row[1]


def _get_journal_path(database: Database, directory: Path) -> Path:
    with database.open_connection() as connection:
        secret: str = connection.execute(select(state.c.secret)).scalar_one()
    return directory / f"{sha256(secret.encode()).hexdigest()[:16]}.log"


def _read_journal(path: Path) -> dict[str, int]:
    entries = _ENTRY.findall(path.read_bytes()) if path.exists() else []
    return dict(sorted((digest.decode(), int(erased_at)) for digest, erased_at in entries))


def _read_erasures(database: Database) -> dict[str, int]:
    with database.open_connection() as connection:
        return read_all_erasures(connection)

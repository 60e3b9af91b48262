"""Erases a user from the database and from the files in NEXTPICK_HOME."""

import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from storage.database import Database
from storage.identity import erasures
from storage.privacy import erasure_journal
from storage.repositories import users
from storage.transfer import rejects

logger = logging.getLogger("nextpick")


def get_rejects_directory(home: Path) -> Path:
    return home / "rejects"


def erase_user(database: Database, home: Path, user_id: str) -> int:
    """Erase `user_id` from `database` and `home`, and return the number of deleted events."""
    event_count = users.erase_user(database, user_id)
    erase_copies(database, home)
    return event_count


def erase_copies(database: Database, home: Path) -> bool:
    """Apply every erasure to this machine's files. Return False if the call must be repeated."""
    try:
        erasure_journal.update_journal(database, home / "erasures")
    except OSError as error:  # a read-only home must not prevent erasure
        logger.error("cannot write the erasure journal in NEXTPICK_HOME: %s", error)
    for path in rejects.list_files(get_rejects_directory(home)):
        redact_rejects(database, path)
    return database.purge_deleted_rows()


def redact_rejects(database: Database, path: Path) -> None:
    if erasure_journal.get_erasure_marker(database)[0]:
        rejects.redact_rows(path, partial(_find_erased_ids, database))


def replay_erasures(database: Database, home: Path) -> None:
    """Repeat the erasures in the journal under `home` that a restored `database` lacks."""
    if erasure_journal.replay_journal(database, home / "erasures"):
        database.purge_deleted_rows()


def _find_erased_ids(database: Database, tokens: set[str]) -> Collection[str]:
    with database.open_connection() as connection:
        return erasures.read_erasure_times(database, connection, tokens)

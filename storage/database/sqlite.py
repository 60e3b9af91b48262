"""The SQLite client, for one file on one machine."""

import os
import shutil
import socket
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import JSON, URL, ColumnElement, Connection, Table, bindparam, event, func
from sqlalchemy.dialects import sqlite
from sqlalchemy.types import TypeEngine

from storage.database.base import (
    WRITE_TIMEOUT_SECONDS,
    Columns,
    Database,
    logger,
    run_transaction,
    translate_driver_errors,
)
from storage.database.sqlite_pages import PageFile
from storage.errors import StorageError

_CHECKPOINT_TIMEOUT_SECONDS = 0.25
_MAX_VACUUM_BYTES = 32 * 2**20
_MAX_IDLE_WAL_BYTES = 64 * 2**20
_SCRUB_BATCH_BYTES = 8 * 2**20  # writers wait for one batch
_SCRUB_BATCH_COUNT = 32  # for each call
_SCRUB_PAUSE_SECONDS = 0.01  # lets waiting writers take the lock


class SQLite(Database):
    REINDEXING_BLOCKS_READS = False
    _BULK_SETTINGS = ("PRAGMA mmap_size = 0", "PRAGMA threads = 2")
    _BEGIN_SNAPSHOT = "BEGIN"

    def __init__(self, url: URL) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise StorageError(
                f"Nextpick needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}"
                ": use another Python build, or PostgreSQL"
            )
        super().__init__(url, timeout=WRITE_TIMEOUT_SECONDS)
        self._path = Path(url.database or "")
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Before 3.51.3, a write that races a checkpoint can corrupt the WAL. Checkpoints run
        # within a commit, so one lock around whole transactions rules the race out.
        self._write_lock = filelock.FileLock(
            f"{self._path}.lock", WRITE_TIMEOUT_SECONDS, poll_interval=0.002
        )
        self._training_lock_path = f"{self._path}.training"
        event.listen(self.engine, "connect", self._configure_connection)

    def _configure_connection(self, connection: sqlite3.Connection, _record: object) -> None:
        if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
            with self._write_lock:  # SQLite ignores busy_timeout when it changes the mode
                if not self._path.stat().st_size:
                    self._path.chmod(0o600)  # the write-ahead log inherits the mode
                connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")  # a commit survives a power failure
        connection.execute("PRAGMA cache_size = -65536")
        connection.execute("PRAGMA mmap_size = 1073741824")
        connection.execute("PRAGMA main.secure_delete = ON")  # overwrites deleted rows with zeros
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_WAL_BYTES}")

    def get_instance_key(self) -> str:
        path = self._path.resolve()
        return f"{socket.gethostname()}:{path}:{path.stat().st_ino}"

    def get_free_bytes(self) -> int:
        """Return the free space of the disk plus that of the file's unused pages."""
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        with self.open_connection() as connection:
            unused_bytes: int = connection.exec_driver_sql(query).scalar_one()
        return shutil.disk_usage(self._path).free + unused_bytes

    def purge_deleted_rows(self) -> bool:
        """Truncate the write-ahead log, which holds earlier versions of pages.

        `secure_delete` misses the stale copies that a page split leaves, so a small file is also
        rebuilt. For a large one that would block writes too long: see `scrub_pages`.
        """
        with self.open_connection() as connection, self._write_lock:
            if not _truncate_log(connection):
                return False
            free_bytes = shutil.disk_usage(self._path).free  # VACUUM makes two temporary copies
            if self._path.stat().st_size > min(_MAX_VACUUM_BYTES, free_bytes // 3):
                return True
            connection.exec_driver_sql("VACUUM").close()
            return _truncate_log(connection)

    def scrub_pages(self, last_page: int | None = None) -> int:
        """Run backwards, because a page split renumbers pages downwards when it reuses one."""
        next_page = last_page or sys.maxsize
        for _ in range(_SCRUB_BATCH_COUNT):
            with self.open_connection() as connection, self._write_lock:
                if not _truncate_log(connection):
                    break
                next_page = self._scrub_batch(connection, next_page)
                # A cached page would bring its stale bytes back when it is next written. Resetting
                # the log clears the other connections' caches, and the pragma this one's.
                _truncate_log(connection)
                connection.exec_driver_sql("PRAGMA shrink_memory").close()
            os.fsync(self._descriptor)
            if not next_page:
                break
            time.sleep(_SCRUB_PAUSE_SECONDS)
        return next_page

    def _scrub_batch(self, connection: Connection, last_page: int) -> int:
        # The transaction excludes other programs too, and an empty log leaves nothing for their
        # checkpoints to write.
        with self.begin_transaction(connection):
            if Path(f"{self._path.resolve()}-wal").stat().st_size:
                return last_page
            pages = PageFile(self._descriptor)
            if pages.is_scrubbable:
                return pages.scrub_pages(last_page, _SCRUB_BATCH_BYTES)
        logger.warning(
            "%s uses auto_vacuum or has 2**25 pages or more, so stale copies of erased rows may "
            "remain in it: stop Nextpick and run VACUUM",
            self.name,
        )
        return 0

    @cached_property
    def _descriptor(self) -> int:
        """It is never closed: that would release SQLite's POSIX locks in this whole process."""
        return os.open(self._path, os.O_RDWR)

    @contextmanager
    def begin_transaction(
        self, connection: Connection, *, exclusive: bool = False
    ) -> Iterator[None]:
        with self._write_lock, run_transaction(connection, "BEGIN IMMEDIATE"):
            yield

    @contextmanager
    def try_training_lock(self) -> Iterator[bool]:
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self._training_lock_path, blocking=False))
                is_acquired = True
            except filelock.Timeout:
                is_acquired = False
            yield is_acquired

    def build_insert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def unnest_ids(self, type_: TypeEngine[Any]) -> ColumnElement[Any]:
        return func.json_each(bindparam("ids", type_=JSON)).table_valued("value").c.value

    def unnest_json_rows(self, types: Sequence[TypeEngine[Any]]) -> list[ColumnElement[Any]]:
        row = func.json_each(bindparam("rows")).table_valued("value").c.value
        return [func.json_extract(row, f"$[{index}]") for index in range(len(types))]

    def aggregate_json_rows(self, *columns: ColumnElement[Any]) -> ColumnElement[str]:
        return func.json_group_array(func.json_array(*columns))

    def lock_table(self, connection: Connection, table: Table) -> None:
        """Do nothing, since every SQLite write transaction blocks all other writers."""

    def load_rows(self, connection: Connection, table: Table, batches: Iterable[Columns]) -> None:
        driver: Any = connection.connection.driver_connection
        max_variable_count = driver.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        # A temporary table needs no write lock.
        with run_transaction(connection), translate_driver_errors(connection):
            for batch in batches:
                # The driver binds a bytearray faster than bytes.
                columns = [
                    map(bytearray, column)
                    if type(column[0]) is bytes and None not in column
                    else column
                    for column in batch.values()
                ]
                insert = f"INSERT INTO {table.name} ({','.join(batch)}) VALUES "
                row_count = max_variable_count // len(batch)
                for rows in batched(zip(*columns, strict=True), row_count, strict=False):
                    placeholders = ",".join([f"({','.join('?' * len(batch))})"] * len(rows))
                    driver.execute(insert + placeholders, list(chain.from_iterable(rows)))


def _truncate_log(connection: Connection) -> bool:
    """Return False if a reader still needs the log. A long wait would block writers."""
    _set_busy_timeout(connection, _CHECKPOINT_TIMEOUT_SECONDS)
    try:
        return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    finally:
        _set_busy_timeout(connection, WRITE_TIMEOUT_SECONDS)


def _set_busy_timeout(connection: Connection, seconds: float) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(seconds * 1000)}").close()

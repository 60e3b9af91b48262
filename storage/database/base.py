"""The interface of a database: connections, transactions, locks, migrations, health checks."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import filelock
from sqlalchemy import URL, ColumnElement, Connection, Table, create_engine, exc, inspect, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.types import TypeEngine

from storage.errors import DatabaseDownError, StorageError

WRITE_TIMEOUT_SECONDS = 30
_HEALTH_CHECK_INTERVAL_SECONDS = 0.25
_HEALTH_CHECK_TIMEOUT_SECONDS = 1.0

Columns = Mapping[str, Sequence[Any]]  # values by column name, for at most a few thousand rows

logger = logging.getLogger("nextpick")

# The seconds for which the current connection waits for a response from the server.
response_timeout: ContextVar[float] = ContextVar("response_timeout", default=math.inf)


class Database(ABC):
    """A connection pool. Connections autocommit, so a read costs one round trip."""

    REINDEXING_BLOCKS_READS: bool
    _BULK_SETTINGS: tuple[str, ...]
    _BEGIN_SNAPSHOT: str
    # It reads no rows, but takes the tables' locks.
    _HEALTH_CHECK_QUERY = "SELECT 1 FROM state, users, events LIMIT 0"

    def __init__(self, url: URL, **connect_args: Any) -> None:
        self.name = url.set(query={}).render_as_string(hide_password=True)
        self.outage: str | None = None  # the error message, while the health check fails
        self._default_timeout = math.inf
        self._exclusive_lock = threading.Lock()
        try:
            self.engine = create_engine(
                url,
                isolation_level="AUTOCOMMIT",
                connect_args=connect_args,
                hide_parameters=True,  # logged tracebacks must not contain user ids
            )
        except exc.ArgumentError, ValueError:
            raise StorageError(f"check the host and options in the URL {self.name}") from None

    def open_connection(self, timeout: float | None = None) -> AbstractContextManager[Connection]:
        """Open a connection that fails if the server does not respond for `timeout` seconds."""
        if self.outage:
            raise DatabaseDownError(self.outage)
        return self._open_connection(timeout or self._default_timeout)

    @contextmanager
    def _open_connection(self, timeout: float) -> Iterator[Connection]:
        previous_timeout = response_timeout.get()
        response_timeout.set(timeout)
        try:
            with self.engine.connect() as connection:
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, filelock.Timeout) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise DatabaseDownError(f"cannot use the database {self.name}: {cause}") from error
        finally:
            response_timeout.set(previous_timeout)

    def start_health_checks(self) -> None:
        """Poll the database in a thread, so that callers fail at once during an outage."""
        self._default_timeout = WRITE_TIMEOUT_SECONDS
        threading.Thread(
            target=self._run_health_checks, name="database-health-check", daemon=True
        ).start()

    def _run_health_checks(self) -> None:
        while True:
            try:
                with self._open_connection(_HEALTH_CHECK_TIMEOUT_SECONDS) as connection:
                    connection.exec_driver_sql(self._HEALTH_CHECK_QUERY).close()
                if self.outage:
                    logger.info("the database is reachable again")
                self.outage = None
            except DatabaseDownError as error:
                if not self.outage:
                    logger.error("%s", error)
                self.outage = str(error)
            time.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)

    @contextmanager
    def begin_write(self, *, exclusive: bool = False) -> Iterator[Connection]:
        """Yield a connection inside a write transaction. See `begin_transaction`."""
        with (
            self._queue_exclusive_write() if exclusive else nullcontext(),
            self.open_connection() as connection,
            self.begin_transaction(connection, exclusive=exclusive),
        ):
            yield connection

    @contextmanager
    def _queue_exclusive_write(self) -> Iterator[None]:
        """Wait without a pooled connection, so that reads and other writes still get one."""
        timeout = min(self._default_timeout, threading.TIMEOUT_MAX)
        if not self._exclusive_lock.acquire(timeout=timeout):
            raise DatabaseDownError(f"timed out waiting for the write lock of {self.name}")
        try:
            yield
        finally:
            self._exclusive_lock.release()

    @contextmanager
    def open_snapshot(self) -> Iterator[Connection]:
        """Yield a connection whose reads all see the same committed state."""
        with self.open_connection() as connection, self.begin_snapshot(connection):
            yield connection

    def begin_snapshot(self, connection: Connection) -> AbstractContextManager[None]:
        return run_transaction(connection, self._BEGIN_SNAPSHOT)

    @contextmanager
    def open_bulk_connection(self) -> Iterator[Connection]:
        """Yield a connection tuned for large sorts. Its temporary tables are dropped on exit."""
        with self.open_connection() as connection:
            try:
                for setting in self._BULK_SETTINGS:
                    connection.exec_driver_sql(setting).close()
                yield connection
            finally:
                connection.invalidate()

    @contextmanager
    def defer_indexes(self, connection: Connection, table: Table) -> Iterator[None]:
        """Drop the indexes of `table`, and rebuild them on exit. It requires a transaction."""
        for index in table.indexes:
            index.drop(connection)
        yield
        for index in table.indexes:
            index.create(connection)

    def get_free_bytes(self) -> int | None:
        """Return the disk space that is left for rows, or None if the server does not report it."""
        return None

    def purge_deleted_rows(self) -> bool:
        """Remove deleted rows from files that Nextpick owns. Return False if a reader blocks it."""
        return True

    def scrub_pages(self, last_page: int | None = None) -> int:
        """Zero the unused bytes of a bounded number of pages, in a file that Nextpick owns.

        The pass runs backwards from `last_page`, by default the file's last. Return the page with
        which the next call must continue, or 0 if the pass is complete.
        """
        return 0

    def require_session_affinity(self) -> None:  # noqa: B027
        """Raise StorageError unless each connection keeps one server session."""

    @abstractmethod
    def get_instance_key(self) -> str:
        """Return a value that all clients of this database share, and no copy of it has."""

    @abstractmethod
    def lock_table(self, connection: Connection, table: Table) -> None:
        """Block other writers of `table` until the current transaction ends."""

    @abstractmethod
    def try_training_lock(self) -> AbstractContextManager[bool]:
        """Yield whether the lock was acquired. It is released even if its holder is killed."""

    @abstractmethod
    def begin_transaction(
        self, connection: Connection, *, exclusive: bool = False
    ) -> AbstractContextManager[None]:
        """Run a write transaction. The `exclusive` ones run one at a time, across all hosts."""

    @abstractmethod
    def build_insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT into `table` that accepts an ON CONFLICT clause."""

    @abstractmethod
    def load_rows(self, connection: Connection, table: Table, batches: Iterable[Columns]) -> None:
        """Insert `batches` into the temporary `table` by the fastest method of the dialect."""

    @abstractmethod
    def unnest_ids(self, type_: TypeEngine[Any]) -> ColumnElement[Any]:
        """Return the list parameter `ids` as a column. The SQL does not depend on its length."""

    @abstractmethod
    def aggregate_json_rows(self, *columns: ColumnElement[Any]) -> ColumnElement[str]:
        """Aggregate `columns` into the text of a JSON array of rows, in their subquery's order."""

    @abstractmethod
    def unnest_json_rows(self, types: Sequence[TypeEngine[Any]]) -> list[ColumnElement[Any]]:
        """Return the columns, of `types`, of the JSON array of rows in the parameter `rows`."""

    def match_ids(self, column: ColumnElement[Any]) -> ColumnElement[bool]:
        """Return the condition that `column` is in the list parameter `ids`."""
        return column.in_(select(self.unnest_ids(column.type)))

    def migrate_schema(self) -> None:
        # These imports are slow, and serving workers never migrate.
        from alembic import command
        from alembic.config import Config
        from alembic.runtime.migration import MigrationContext
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", "migrations:")
        scripts = ScriptDirectory.from_config(config)
        with self.open_connection() as connection:
            current_revision = MigrationContext.configure(connection).get_current_revision()
            if current_revision == scripts.get_current_head():
                return
            if current_revision and current_revision not in {
                script.revision for script in scripts.walk_revisions()
            }:
                raise StorageError(
                    f"the database {self.name} belongs to a newer Nextpick or to another program: "
                    "upgrade Nextpick, or give it a database of its own"
                )
            with self.begin_transaction(connection, exclusive=True):
                config.attributes["connection"] = connection
                command.upgrade(config, "head")

    def has_table(self, table: Table) -> bool:
        with self.open_connection() as connection:
            return inspect(connection).has_table(table.name)


@contextmanager
def run_transaction(connection: Connection, statement: str = "BEGIN") -> Iterator[None]:
    """Begin a transaction with `statement`. Commit it on exit, or roll it back on an error."""
    connection.exec_driver_sql(statement)
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        with suppress(exc.SQLAlchemyError):  # the failure may have ended the transaction already
            connection.exec_driver_sql("ROLLBACK")
        raise


@contextmanager
def translate_driver_errors(connection: Connection) -> Iterator[None]:
    """Wrap errors from the driver's own cursor, which SQLAlchemy does not intercept."""
    try:
        yield
    except connection.dialect.loaded_dbapi.Error as error:
        raise exc.OperationalError(None, None, error) from error

"""The PostgreSQL client, with a timeout for a server that stops responding."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, ColumnElement, Connection, Table, Text, bindparam, event, func, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

from storage.database.base import (
    Columns,
    Database,
    response_timeout,
    run_transaction,
    translate_driver_errors,
)
from storage.errors import StorageError

# Arbitrary advisory lock ids, which other programs are unlikely to use.
_EXCLUSIVE_LOCK_ID = 0x6E657874
_TRAINING_LOCK_ID = 0x6E657875
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4}
_CONNECT_DEFAULTS = {"connect_timeout": 3, **_KEEPALIVES}
_POLL_INTERVAL_SECONDS = 0.1
_POOLER_PROBE_COUNT = 8


class _TimeoutConnection(psycopg.Connection[Any]):
    """Enforces `response_timeout`. TCP timeouts miss a frozen server, whose kernel responds."""

    database: Database
    is_committing = False

    def wait[Result](
        self,
        gen: PQGen[Result],
        interval: float = _POLL_INTERVAL_SECONDS,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        return super().wait(self._enforce_timeout(gen, interval), interval, *args, **kwargs)

    def _enforce_timeout[Result](self, exchange: PQGen[Result], interval: float) -> PQGen[Result]:
        idle_seconds = 0.0
        try:
            wait_state = next(exchange)
            while True:
                ready_state = yield wait_state
                idle_seconds = 0 if ready_state else idle_seconds + interval
                # An abandoned commit may still succeed, so an outage does not shorten its timeout.
                if idle_seconds > response_timeout.get() or (
                    idle_seconds and self.database.outage and not self.is_committing
                ):
                    self.close()
                    raise psycopg.OperationalError("the server does not respond")
                wait_state = exchange.send(ready_state)
        except StopIteration as stop:
            result: Result = stop.value
            return result


def _query_backend_pid(connection: Connection) -> int:
    driver: Any = connection.connection.driver_connection
    with translate_driver_errors(connection):
        return int(driver.execute("SELECT pg_backend_pid()", prepare=False).fetchone()[0])


class PostgreSQL(Database):
    REINDEXING_BLOCKS_READS = True
    _BULK_SETTINGS = (
        "SET work_mem = '192MB'",
        "SET maintenance_work_mem = '256MB'",
        "SET jit = off",
    )
    _BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ"
    # Without the timeout, health checks that wait for a lock would exhaust the connections.
    _HEALTH_CHECK_QUERY = f"SET LOCAL lock_timeout = 500; {Database._HEALTH_CHECK_QUERY}"

    def __init__(self, url: URL) -> None:
        # SQLAlchemy lets connect_args override the URL's options.
        defaults = {key: value for key, value in _CONNECT_DEFAULTS.items() if key not in url.query}
        super().__init__(url.set(drivername="postgresql+psycopg"), **defaults)
        event.listen(self.engine, "do_connect", self._create_driver_connection)

    def _create_driver_connection(
        self, _dialect: object, _record: object, args: Any, kwargs: Any
    ) -> object:
        connection = _TimeoutConnection.connect(*args, **kwargs)
        connection.database = self
        return connection

    def require_session_affinity(self) -> None:
        """Advisory locks, temporary tables and prepared statements all belong to a session."""
        with self.open_connection() as first_connection:
            driver: Any = first_connection.connection.driver_connection
            if (
                _query_backend_pid(first_connection) == driver.info.backend_pid
            ):  # a pooler reports a fake one
                return
            with self.open_connection() as second_connection:
                # A pooler that reuses sessions gives both one pid, or changes the pid of either.
                probes = (first_connection, first_connection, second_connection, second_connection)
                samples = {
                    tuple(map(_query_backend_pid, probes)) for _ in range(_POOLER_PROBE_COUNT)
                }
        pids = samples.pop()
        if samples or not pids[0] == pids[1] != pids[2] == pids[3]:
            raise StorageError(
                f"the database {self.name} is behind a pooler in transaction or statement mode, "
                "which breaks locks and imports: set NEXTPICK_DATABASE_URL to PostgreSQL itself, "
                "or to a pool with pool_mode=session"
            )

    def get_instance_key(self) -> str:
        """A physical copy keeps the system identifier and the oid, but not the start time."""
        query = """
            SELECT oid || ':' || extract(epoch FROM pg_postmaster_start_time())
            FROM pg_database WHERE datname = current_database()
        """
        with self.open_connection() as connection:
            return str(connection.exec_driver_sql(query).scalar_one())

    @contextmanager
    def begin_transaction(
        self, connection: Connection, *, exclusive: bool = False
    ) -> Iterator[None]:
        driver: Any = connection.connection.driver_connection
        try:
            with run_transaction(connection):
                if exclusive:
                    connection.execute(select(func.pg_advisory_xact_lock(_EXCLUSIVE_LOCK_ID)))
                yield
                driver.is_committing = True
        finally:
            driver.is_committing = False

    @contextmanager
    def try_training_lock(self) -> Iterator[bool]:
        with self.open_connection() as connection:
            if not connection.scalar(select(func.pg_try_advisory_lock(_TRAINING_LOCK_ID))):
                yield False
                return
            try:
                for name, value in _KEEPALIVES.items():  # releases the lock if this host fails
                    connection.exec_driver_sql(f"SET tcp_{name} = {value}")
                yield True
            finally:
                connection.invalidate()  # closing the session releases the lock

    def build_insert(self, table: Table) -> postgresql.Insert:
        return postgresql.insert(table)

    def unnest_ids(self, type_: TypeEngine[Any]) -> ColumnElement[Any]:
        return func.unnest(bindparam("ids", type_=postgresql.ARRAY(type_))).column_valued()

    def unnest_json_rows(self, types: Sequence[TypeEngine[Any]]) -> list[ColumnElement[Any]]:
        rows = bindparam("rows", type_=Text).cast(postgresql.JSONB)
        row = func.jsonb_array_elements(rows, type_=postgresql.JSONB).column_valued()
        return [row[index].astext.cast(type_) for index, type_ in enumerate(types)]

    def aggregate_json_rows(self, *columns: ColumnElement[Any]) -> ColumnElement[str]:
        return func.json_agg(func.json_build_array(*columns)).cast(Text)

    @contextmanager
    def defer_indexes(self, connection: Connection, table: Table) -> Iterator[None]:
        """Defer the primary key as well, since PostgreSQL stores it as a separate index."""
        alter_table = f"ALTER TABLE {table.name}"
        key_names = ",".join(table.primary_key.columns.keys())
        connection.exec_driver_sql(f"{alter_table} DROP CONSTRAINT {table.name}_pkey")
        with super().defer_indexes(connection, table):
            yield
        connection.exec_driver_sql(f"{alter_table} ADD PRIMARY KEY ({key_names})")

    def lock_table(self, connection: Connection, table: Table) -> None:
        connection.exec_driver_sql(f"LOCK TABLE {table.name}")

    def load_rows(self, connection: Connection, table: Table, batches: Iterable[Columns]) -> None:
        cursor = connection.connection.cursor()
        for column_names, batch_group in groupby(batches, ",".join):
            command = f"COPY {table.name} ({column_names}) FROM STDIN"
            with translate_driver_errors(connection), cursor.copy(command) as copy:
                for batch in batch_group:
                    for row in zip(*batch.values(), strict=True):
                        copy.write_row(row)
        connection.exec_driver_sql(f"ANALYZE {table.name}")

"""Runs writes on a few threads, so that database connections remain available for reads."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from app.errors import OverloadedError
from app.serving.backpressure import BackpressureLimit
from storage.database import Database

_THREAD_COUNT = 4
_MAX_QUEUED_ROWS = 100_000
_COMMIT_COST_ROWS = 100  # the fixed cost of a commit, in rows
_QUEUE_TIMEOUT_SECONDS = 10

type _Write[Row] = Callable[[Database, Sequence[Row]], int]


class Writer:
    """Events have their own queue, because an import can block every catalogue write."""

    def __init__(self, database: Database) -> None:
        self._event_queue = _WriteQueue(database)
        self._catalogue_queue = _WriteQueue(database)

    async def store_events[Row](self, write: _Write[Row], rows: Sequence[Row]) -> int:
        return await self._event_queue.submit_write(write, rows)

    async def store_catalogue_changes[Row](self, write: _Write[Row], rows: Sequence[Row]) -> int:
        """Write `rows` of items or users."""
        return await self._catalogue_queue.submit_write(write, rows)


class _WriteQueue:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._row_limit = BackpressureLimit(_MAX_QUEUED_ROWS)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="writer")

    async def submit_write[Row](self, write: _Write[Row], rows: Sequence[Row]) -> int:
        deadline = time.monotonic() + _QUEUE_TIMEOUT_SECONDS

        def run_write() -> int:
            if time.monotonic() > deadline:
                raise OverloadedError
            return write(self._database, rows)

        with self._row_limit.reserve_capacity(len(rows) + _COMMIT_COST_ROWS):
            return await asyncio.get_running_loop().run_in_executor(self._executor, run_write)

"""Writes the served lists to the database, in batches and off the request path."""

import logging
import threading
import time
from collections import deque

from app.monitoring import metrics
from app.serving.responses import EncodedResponse
from storage.database import Database
from storage.errors import DatabaseDownError
from storage.repositories import served_lists

_FLUSH_INTERVAL_SECONDS = 1.0
_FLUSH_BATCH_SIZE = 15_000
_MAX_PENDING_ROWS = 50_000  # bounds memory during a database outage
_HIGH_LOAD_ROWS = 500
_MAX_DEFERRED_FLUSHES = 4
_FULL_RETRY_SECONDS = 30
_CLOSE_TIMEOUT_SECONDS = 10  # workers commit sequentially

logger = logging.getLogger("nextpick")


class ServedListLogger:
    """Logs every list if `log_all` is true, and otherwise only the lists of experiments."""

    def __init__(self, database: Database, *, log_all: bool, max_bytes: int = 2**30) -> None:
        self._database = database
        self._log_all = log_all
        self._max_bytes = max_bytes
        self._full_until = 0.0
        self._pending_rows: deque[served_lists.EncodedList] = deque()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(
            target=self._flush_periodically, name="served-list-logger", daemon=True
        )
        self._thread.start()

    def log_response(self, request_id: str, response: EncodedResponse) -> None:
        """Queue `response`, encoded now: encoding a whole batch later would stall requests."""
        if not response.summary or not (self._log_all or response.log_fields.arm):
            return
        if len(self._pending_rows) >= _MAX_PENDING_ROWS:
            metrics.unlogged_lists.inc()
            return
        row = served_lists.encode_list(
            request_id, response.log_fields, response.summary, response.session_id
        )
        self._pending_rows.append(row)

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        if self._pending_rows or self._thread.is_alive():
            logger.warning("the last served lists could not be logged before shutdown")

    def _flush_periodically(self) -> None:
        is_stopping = False
        deferred_count = 0
        while not is_stopping:
            is_stopping = self._stop_event.wait(_FLUSH_INTERVAL_SECONDS)
            # A commit rewrites much of the user index, so a busy worker commits less often.
            is_busy = _HIGH_LOAD_ROWS <= len(self._pending_rows) < _FLUSH_BATCH_SIZE
            if is_busy and deferred_count < _MAX_DEFERRED_FLUSHES and not is_stopping:
                deferred_count += 1
                continue
            deferred_count = 0
            try:
                # Looping until the queue is empty would, under load, commit every few lists.
                for _ in range(0, len(self._pending_rows), _FLUSH_BATCH_SIZE):
                    self._flush_batch()
            except DatabaseDownError as error:
                logger.warning("cannot log served lists: %s", error)
            except Exception:  # the thread must survive, or no later list would be logged
                logger.exception("a batch of served lists was dropped")

    def _flush_batch(self) -> None:
        row_count = min(len(self._pending_rows), _FLUSH_BATCH_SIZE)
        rows = [self._pending_rows.popleft() for _ in range(row_count)]
        try:
            if self._reclaim_space(served_lists.estimate_bytes(rows)):
                served_lists.insert_lists(self._database, rows)
            else:
                metrics.unlogged_lists.inc(row_count)
        except DatabaseDownError:
            self._pending_rows.extendleft(reversed(rows))
            raise

    def _reclaim_space(self, needed_bytes: int) -> bool:
        """Evict lists, and return whether `needed_bytes` fit. A failure delays the next scan."""
        if time.monotonic() < self._full_until:
            return False
        if served_lists.evict_lists(self._database, self._max_bytes, needed_bytes):
            return True
        logger.warning("the log of served lists is full: see `nextpick status`")
        self._full_until = time.monotonic() + _FULL_RETRY_SECONDS
        return False

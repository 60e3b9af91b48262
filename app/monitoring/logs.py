"""Configures the service's log: one line of JSON per record, on standard error."""

import atexit
import json
import logging
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

from cachetools import TTLCache

from app.auth.keys import ROLES, Key
from app.settings import Settings

_MAX_QUEUED_RECORDS = 10_000
_REPEAT_INTERVAL_SECONDS = 60
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


def start_logging(settings: Settings) -> None:
    records: Queue[logging.LogRecord] = Queue(_MAX_QUEUED_RECORDS)
    handler = _NonBlockingHandler(records)
    handler.setFormatter(_JsonFormatter(settings))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("nextpick").setLevel(logging.INFO)
    listener = QueueListener(records, logging.StreamHandler())
    listener.start()
    atexit.register(listener.stop)


class _NonBlockingHandler(QueueHandler):
    """Drops records when the queue is full, so that a slow log reader blocks no request."""

    _recent_warnings: TTLCache[str, bool] = TTLCache(1000, _REPEAT_INTERVAL_SECONDS)

    def emit(self, record: logging.LogRecord) -> None:
        """Enqueue `record`, unless it repeats a warning within _REPEAT_INTERVAL_SECONDS."""
        if record.levelno == logging.WARNING:
            if (message := record.getMessage()) in self._recent_warnings:
                return
            self._recent_warnings[message] = True
        super().emit(record)

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            self.queue.put_nowait(record)


class _JsonFormatter(logging.Formatter):
    """Formats a record as JSON and redacts the keys, which a client may have put in a path."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._keys = [Key(settings, role) for role in ROLES]
        for key in self._keys:
            key.read_accepted_keys()  # caches them, in case the files cannot be opened later

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        fields |= {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        for secret in (secret for key in self._keys for secret in key.read_accepted_keys()):
            for name, value in fields.items():
                if isinstance(value, str):
                    fields[name] = value.replace(secret, "***")
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        header = {"time": timestamp, "level": record.levelname.lower(), "process": record.process}
        return json.dumps(header | fields, default=str)

"""Enqueues periodic retraining jobs."""

import time

from storage.database import Database
from storage.repositories import jobs, versions

_CHECKS_PER_PERIOD = 20  # counting the events of a large log is too slow for every poll


class RetrainingSchedule:
    """A job is due `period_seconds` after the previous one, whatever its origin and status."""

    def __init__(self, database: Database, period_seconds: int) -> None:
        self._database = database
        self._period_seconds = period_seconds
        self._next_check_time = 0.0

    def enqueue_if_due(self) -> None:
        if not self._period_seconds or time.monotonic() < self._next_check_time:
            return
        self._next_check_time = time.monotonic() + self._period_seconds / _CHECKS_PER_PERIOD
        since = time.time() - self._period_seconds
        if jobs.is_idle_since(self._database, since) and versions.has_new_events(self._database):
            jobs.enqueue_job_if_idle(self._database, since, request={})

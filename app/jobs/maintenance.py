"""Periodic deletion of expired data, and of every copy of an erased user."""

import logging
import threading
import time
from collections.abc import Callable

from app.admin import erasure
from app.jobs.model_expiry import expire_models
from app.settings import Settings
from domain.timestamps import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from storage.database import Database
from storage.errors import StorageError
from storage.model_store.store import ModelStore
from storage.privacy import erasure_journal
from storage.privacy.retention_clock import RetentionClock, read_stored_time
from storage.privacy.scrubbing import ErasureScrubber
from storage.repositories import event_deletion, served_lists
from storage.transfer import rejects

_POLL_INTERVAL_SECONDS = 5
_SECONDS_PER_MINUTE = 60

logger = logging.getLogger("nextpick")


class Maintenance:
    """Runs the deletion tasks. It has its own thread, so that training does not delay them."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._clock = RetentionClock(database, settings.retention_days)
        self._erasure_marker: object = None
        self._intervals: dict[Callable[[], object], float] = {
            self._apply_new_erasures: _POLL_INTERVAL_SECONDS,
            ErasureScrubber(database).scrub_next_pages: _POLL_INTERVAL_SECONDS,
            self._clock.advance_time: _SECONDS_PER_MINUTE,
            self._limit_served_lists: _SECONDS_PER_MINUTE,
            self._delete_old_data: SECONDS_PER_HOUR,
            self._delete_old_models: SECONDS_PER_HOUR,
        }
        self._due_times = dict.fromkeys(self._intervals, 0.0)

    def run_until(self, stop_event: threading.Event) -> None:
        self.run_due_tasks()
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            self.run_due_tasks()

    def run_due_tasks(self) -> None:
        for task, interval in self._intervals.items():
            if time.monotonic() < self._due_times[task]:
                continue
            try:
                task()
            except Exception as error:  # one failure must not stop the other deletions
                is_expected = isinstance(error, StorageError | OSError)
                logger.warning("maintenance failed: %s", error, exc_info=not is_expected)
                interval = min(interval, _SECONDS_PER_MINUTE)
            self._due_times[task] = time.monotonic() + interval

    def _apply_new_erasures(self) -> None:
        """Apply the erasures made on another machine, and those that a restored database lacks."""
        database = self._database
        home = self._settings.home
        if (marker := erasure_journal.get_erasure_marker(database)) != self._erasure_marker:
            erasure.replay_erasures(database, home)
            if not marker[0] or erasure.erase_copies(database, home):
                self._erasure_marker = marker

    def _limit_served_lists(self) -> None:
        """Free space for writes even while no list is being served."""
        served_lists.evict_lists(self._database, self._settings.shown_megabytes * 2**20)

    def _delete_old_data(self) -> None:
        database = self._database
        settings = self._settings
        now = self._clock.advance_time()
        served_lists.delete_old_lists(
            database, now - settings.shown_days * SECONDS_PER_DAY, keep_running_experiments=True
        )
        latest_time = max(time.time(), read_stored_time(database))
        served_lists.delete_future_lists(database, after=latest_time + SECONDS_PER_DAY)
        rejects_days = min(settings.retention_days or rejects.MAX_AGE_DAYS, rejects.MAX_AGE_DAYS)
        rejects_directory = erasure.get_rejects_directory(settings.home)
        rejects.delete_old_files(rejects_directory, before=now - rejects_days * SECONDS_PER_DAY)
        if settings.retention_days:
            cutoff = now - settings.retention_days * SECONDS_PER_DAY
            served_lists.delete_old_lists(database, cutoff, keep_running_experiments=False)
            if event_count := event_deletion.delete_old_events(
                database, int(cutoff * MICROSECONDS_PER_SECOND)
            ):
                logger.info("old events were deleted", extra={"events": event_count})

    def _delete_old_models(self) -> None:
        store = ModelStore(self._settings.models)
        expire_models(self._database, store, self._clock.advance_time())

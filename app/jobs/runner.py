"""Claims queued jobs and runs each in a child process, for `nextpick serve` and `worker`."""

import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from app.jobs.maintenance import Maintenance
from app.jobs.schedule import RetrainingSchedule
from app.settings import Settings
from storage.database import Database
from storage.errors import DatabaseDownError, JobOwnershipLostError, ModelStoreDownError
from storage.model_store.store import ModelStore
from storage.repositories import jobs, versions

_POLL_INTERVAL_SECONDS = 0.5

logger = logging.getLogger("nextpick")


@contextmanager
def run_jobs_in_background(settings: Settings, database: Database) -> Iterator[None]:
    """Run jobs and maintenance in threads. On exit, a job that is still running is requeued."""
    database.start_health_checks()
    stop_event = threading.Event()
    runner = _JobRunner(settings, database, stop_event)
    maintenance = Maintenance(settings, database)
    threads = [
        threading.Thread(target=runner.poll_queue, name="jobs"),
        threading.Thread(target=maintenance.run_until, args=[stop_event], name="maintenance"),
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


class _JobRunner:
    def __init__(self, settings: Settings, database: Database, stop_event: threading.Event) -> None:
        self._settings = settings
        self._database = database
        self._stop_event = stop_event

    def poll_queue(self) -> None:
        schedule = RetrainingSchedule(self._database, self._settings.retrain_seconds)
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            try:
                schedule.enqueue_if_due()
                if jobs.list_unfinished_jobs(self._database):
                    self._run_next_job()
            except (DatabaseDownError, ModelStoreDownError, OSError) as error:
                logger.warning("cannot run jobs: %s", error)

    def _run_next_job(self) -> None:
        database = self._database
        with database.try_training_lock() as is_acquired:
            if not (is_acquired and (attempt := jobs.claim_job(database))):
                return
            logger.info("a job started", extra=attempt._asdict())
            job_update = self._supervise_process(attempt)
            # The update is rejected if the job already has a final status.
            with suppress(JobOwnershipLostError), database.begin_write() as connection:
                jobs.update_job(connection, attempt, **job_update)
        if job := jobs.find_job(database, attempt.job_id):
            log_fields = {name: job[name] for name in ("job_id", "status", "version", "reason")}
            logger.info("a job stopped", extra=log_fields)
        store = ModelStore(self._settings.models)
        versions.prune_versions(database, store, self._settings.keep_versions)

    def _supervise_process(self, attempt: jobs.JobAttempt) -> dict[str, Any]:
        """Run `attempt`, and return the job's new columns in case the process stored no status."""
        # -P keeps the working directory, which may contain an app.py, off the import path.
        command = [sys.executable, "-P", "-m", "app.jobs.process", *map(str, attempt)]
        # A new process group receives no Ctrl-C. In a new session, Linux would ignore `nice`.
        with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as process:
            while process.poll() is None:
                if self._stop_event.wait(_POLL_INTERVAL_SECONDS / 2) or self._is_revoked(attempt):
                    process.kill()
                    break
        if self._stop_event.is_set():  # a service manager may also have signalled the process
            return {"status": "queued", "progress": 0, "attempt": attempt.attempt - 1}
        if (exit_status := process.returncode) < 0:
            reason = f"the trainer was killed by signal {-exit_status}; it may have lacked memory"
        else:
            reason = f"the trainer exited with status {exit_status}: see its log"
        return {"status": "failed", "reason": reason}

    def _is_revoked(self, attempt: jobs.JobAttempt) -> bool:
        try:
            return not jobs.is_running(self._database, attempt)
        except DatabaseDownError:  # the database may recover before training ends
            return False

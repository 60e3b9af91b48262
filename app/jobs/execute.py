"""Executes a training job, in `nextpick train` or in a runner's child process."""

import errno
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import cast

from app.device import select_device
from app.device_errors import describe_device_error
from app.settings import Settings, SettingsError
from models.errors import TrainingSpecError
from models.registry import Task
from models.training_spec import TrainingSpec
from storage.database import Database
from storage.errors import DatabaseDownError, StorageError, UnusableModelError
from storage.model_store.store import ModelStore
from storage.repositories import jobs, versions
from storage.repositories.versions import PipelineRecord, VersionRecord
from training.fit.errors import BrokenModelError, TrainingError
from training.fit.ray_executor import RayExecutor
from training.fitting import ProgressCallback, ignore_progress
from training.trainer import Trainer

EXPECTED_ERRORS = (
    TrainingError,
    TrainingSpecError,
    StorageError,
    SettingsError,
    OSError,
    MemoryError,
)
_PROGRESS_INTERVAL_SECONDS = 1.0

type _CallbackFactory = Callable[[list[str]], ProgressCallback]


def create_trainer(
    settings: Settings,
    database: Database,
    *,
    seed: int = 0,
    force: bool,
    ignore_active_version: bool = False,
) -> Trainer:
    device = select_device(settings.device)
    return Trainer(
        database,
        ModelStore(settings.models),
        device,
        seed=seed,
        force=force,
        executor=RayExecutor(settings.ray_address, device) if settings.ray_address else None,
        ignore_active_version=ignore_active_version,
    )


def execute_job(
    attempt: jobs.JobAttempt,
    trainer: Trainer,
    specs: Mapping[Task, TrainingSpec],
    create_callback: _CallbackFactory = lambda _: ignore_progress,
    *,
    activate: bool = True,
) -> VersionRecord:
    """Train `specs`, and publish the version and the status of `attempt` in one transaction.

    A cancelled job therefore changes nothing. `create_callback` gets the labels of the models.
    """
    database = trainer.database
    active_version = versions.get_active_version(database)
    active_pipelines = active_version.pipelines if active_version else {}
    # A task whose active pipeline cannot be inherited is retrained with its active spec.
    repair_specs = {
        cast(Task, task): TrainingSpec(**pipeline["recipe"])
        for task, pipeline in active_pipelines.items()
        if task not in specs and not _is_inheritable(trainer, pipeline)
    }
    candidate = trainer.train_version(
        {**repair_specs, **specs},
        lambda labels: _ProgressReporter(database, attempt, labels, create_callback(labels)),
    )
    for task in candidate.skipped_tasks.keys() & active_pipelines.keys():
        if not _is_inheritable(trainer, active_pipelines[task]):
            candidate.replaced_tasks.add(task)
    overrides_pause = trainer.force or trainer.ignore_active_version
    with database.begin_write(exclusive=True) as connection:
        record = candidate.publish_version(connection, activate=activate, force=overrides_pause)
        held_because = record.held_because or (None if activate else "--no-activate was given")
        jobs.update_job(
            connection,
            attempt,
            status="held" if held_because else "promoted",
            progress=1,
            version=record.version,
            metrics={task: pipeline["metrics"] for task, pipeline in record.pipelines.items()},
            reason=held_because or "; ".join(record.left_out.values()) or None,
        )
    return record


def _is_inheritable(trainer: Trainer, pipeline: PipelineRecord) -> bool:
    """Return whether the active `pipeline` is neither about to expire nor corrupt."""
    if trainer.ignore_active_version:
        return False
    try:
        trainer.store.load_artifact(pipeline["folder"])
    except UnusableModelError:
        return False
    return True


@contextmanager
def record_failure(database: Database, attempt: jobs.JobAttempt) -> Iterator[None]:
    """Store the status and the reason of `attempt` if the block raises, and then re-raise."""
    try:
        yield
    except BaseException as error:
        status, reason = _classify_failure(error)
        with suppress(StorageError), database.begin_write() as connection:
            jobs.update_job(connection, attempt, status=status, reason=reason)
        raise


def _classify_failure(error: BaseException) -> tuple[jobs.Status, str | None]:
    if isinstance(error, KeyboardInterrupt):
        return "cancelled", None
    if message := describe_device_error(error):
        return "failed", message
    if isinstance(error, MemoryError):
        return "failed", "the trainer ran out of memory: add memory, or use a smaller model"
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "failed", "the disk is full: free space, as with `nextpick models prune --keep 0`"
    if isinstance(error, EXPECTED_ERRORS):
        return "held" if isinstance(error, BrokenModelError) else "failed", str(error)
    return "failed", f"the trainer raised an unexpected {type(error).__name__}: see its log"


class _ProgressReporter:
    """Stores a job's progress. The update raises if the job was cancelled, which stops training."""

    def __init__(
        self,
        database: Database,
        attempt: jobs.JobAttempt,
        model_labels: list[str],
        callback: ProgressCallback,
    ) -> None:
        self._database = database
        self._attempt = attempt
        self._callback = callback
        self._fractions = dict.fromkeys(model_labels, 0.0)
        self._next_update_time = 0.0

    def __call__(self, model_label: str, fraction: float) -> None:
        self._callback(model_label, fraction)
        if model_label in self._fractions:  # the promotion check may fit additional models
            self._fractions[model_label] = fraction
        if time.monotonic() >= self._next_update_time:
            progress = min(sum(self._fractions.values()) / len(self._fractions), 0.99)
            with suppress(DatabaseDownError), self._database.begin_write() as connection:
                jobs.update_job(connection, self._attempt, progress=progress)
            self._next_update_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

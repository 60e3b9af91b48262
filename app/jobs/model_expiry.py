"""Replaces and deletes the model versions that may have been trained on an erased user's data."""

import logging
import math
import time

from domain.timestamps import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from storage.database import Database
from storage.model_store.store import ModelStore
from storage.privacy import model_deadlines
from storage.privacy.retention_clock import read_stored_time
from storage.repositories import event_stats, experiments, jobs, versions

# How long before the active version's deadline daily retraining starts.
_RETRAIN_LEAD_SECONDS = 7 * SECONDS_PER_DAY
# How long before that deadline retraining becomes hourly, and ignores the active version.
_REPLACE_LEAD_SECONDS = SECONDS_PER_DAY

logger = logging.getLogger("nextpick")


def expire_models(database: Database, store: ModelStore, now: float) -> None:
    """Delete the versions that have expired at `now`, and retrain before the active one does."""
    remaining_seconds = _compute_remaining_seconds(database, now)
    active_seconds = _get_active_seconds(database, remaining_seconds)
    if active_seconds <= _REPLACE_LEAD_SECONDS:
        jobs.enqueue_job(database, {}, "schedule")
    elif active_seconds <= _RETRAIN_LEAD_SECONDS:
        jobs.enqueue_job_if_idle(database, time.time() - SECONDS_PER_DAY, {})
    expired_names = [name for name, seconds in remaining_seconds.items() if seconds <= 0]
    for experiment in experiments.list_experiments(database) if expired_names else ():
        arm_versions = {arm["model_version"] for arm in experiment.design["arms"]}
        if not experiment.stopped_at and arm_versions.intersection(expired_names):
            _stop_experiment(database, experiment.name)
    # Even with no names, this deletes the directories that earlier calls could not delete.
    versions.delete_versions(database, store, expired_names)
    if expired_names:
        logger.info("model versions expired after an erasure", extra={"versions": expired_names})


def is_active_version_expiring(database: Database) -> bool:
    """Return whether the active version must be replaced now, even by a less accurate one."""
    remaining_seconds = _compute_remaining_seconds(database, read_stored_time(database))
    return _get_active_seconds(database, remaining_seconds) <= _REPLACE_LEAD_SECONDS


def _stop_experiment(database: Database, name: str) -> None:
    """Stop experiment `name`. Its results infer the rating scale from events, not from a model."""
    # Imported here, since they import PyTorch, which a supervisor does not otherwise need.
    from app.admin.experiments import stop_experiment
    from engine.catalogue.catalogue import Catalogue
    from engine.untrained import build_untrained_recommender

    histories = event_stats.read_recent_histories(database)
    stop_experiment(database, name, build_untrained_recommender(histories, Catalogue()))


def _get_active_seconds(database: Database, remaining_seconds: dict[str, float]) -> float:
    active_version = versions.get_promotion_state(database).active_version
    return remaining_seconds.get(active_version, math.inf) if active_version else math.inf


def _compute_remaining_seconds(database: Database, now: float) -> dict[str, float]:
    """Return the seconds from `now` to the deadline of each version that has one.

    A version that inherits a pipeline also inherits its deadline.
    """
    records = versions.list_versions(database)
    training_times = {}
    for record in records:
        for pipeline in record.pipelines.values():
            *_, trained_at_microseconds = pipeline["trained_on"]
            training_times[pipeline["folder"]] = trained_at_microseconds / MICROSECONDS_PER_SECOND
    deadlines = model_deadlines.update_deadlines(database, training_times, now)
    return {
        record.version: min(deadlines[directory] for directory in directories) - now
        for record in records
        if (directories := record.directories & deadlines.keys())
    }

"""The checks of `nextpick status`. Each warning and problem says how to fix it."""

import shutil
import time
from collections.abc import Callable, Iterator

import redis

from app.device import select_device
from app.monitoring import CheckResult, anomalies
from app.monitoring.storage_checks import LOW_DISK_BYTES, check_storage
from app.settings import Settings, SettingsError
from domain.timestamps import MICROSECONDS_PER_DAY, SECONDS_PER_HOUR
from storage.cache import connect_to_redis, probe_redis
from storage.database import Database, open_database
from storage.errors import DatabaseDownError, StorageError
from storage.model_store.store import ModelStore
from storage.repositories import event_stats, histories, jobs, versions

_REDIS_TIMEOUT_SECONDS = 2
_MAX_UNCLAIMED_SECONDS = 30
_START_RUNNER_ADVICE = "start `nextpick worker`, or `nextpick serve` without --no-jobs"


def run_health_checks(
    settings: Settings, on_open: Callable[[Database], None]
) -> Iterator[CheckResult]:
    """Check every dependency in `settings`. `on_open` gets the database before its checks."""
    store = ModelStore(settings.models)
    try:
        database = open_database(settings.database)
        database.start_health_checks()
        on_open(database)
        event_count, _ = histories.get_log_position(database)
        yield CheckResult("database", "ok", f"{database.name} holds {event_count:,} events")
        yield from check_storage(database, settings)
        yield from _check_active_model(database, store)
        yield _check_jobs(database, settings.retrain_seconds)
        yield from _check_events(database)
    except DatabaseDownError as error:
        advice = "start it, or check NEXTPICK_DATABASE_URL"
        yield CheckResult("database", "problem", f"{error}: {advice}")
    except StorageError as error:
        yield CheckResult("database", "problem", str(error))
    yield _check_cache(settings)
    yield _check_model_store(store)
    yield _check_device(settings)


def _check_cache(settings: Settings) -> CheckResult:
    if not (settings.cache_seconds and settings.redis_url):
        return CheckResult("cache", "ok", "in each worker" if settings.cache_seconds else "off")
    try:
        with connect_to_redis(settings.redis_url, _REDIS_TIMEOUT_SECONDS) as client:
            server_info = client.info()
            if server_info.get("cluster_enabled"):
                advice = "set NEXTPICK_REDIS_URL to a standalone server, or unset it"
                return CheckResult("cache", "problem", f"Redis is in cluster mode: {advice}")
            probe_redis(client)
    except redis.ResponseError as error:
        advice = "set NEXTPICK_REDIS_URL to a standalone server that accepts MGET and SET"
        return CheckResult("cache", "problem", f"Redis refused a command ({error}): {advice}")
    except redis.RedisError as error:
        cause = str(error).rstrip(".")
        return CheckResult("cache", "problem", f"{cause}: start Redis, or check NEXTPICK_REDIS_URL")
    if not server_info.get("maxmemory") or server_info.get("maxmemory_policy") == "noeviction":
        advice = "set maxmemory, and set maxmemory-policy to allkeys-lru"
        return CheckResult("cache", "warning", f"Redis evicts nothing when memory is low: {advice}")
    return CheckResult("cache", "ok", f"Redis uses {server_info['used_memory_human']}")


def _check_model_store(store: ModelStore) -> CheckResult:
    try:
        store.check_writable()
    except OSError as error:
        return CheckResult("model store", "problem", f"{error}: check NEXTPICK_MODEL_STORE")
    except StorageError as error:
        return CheckResult("model store", "problem", str(error))
    if isinstance(store.root, str):
        return CheckResult("model store", "ok", f"{store.root} is writable")
    free_bytes = shutil.disk_usage(store.root).free
    detail = f"{store.root} has {free_bytes / 2**30:,.1f} GiB free"
    if free_bytes < LOW_DISK_BYTES:
        detail += ": free disk space, as with `nextpick models prune --keep 0`"
        return CheckResult("model store", "warning" if free_bytes else "problem", detail)
    return CheckResult("model store", "ok", detail)


def _check_device(settings: Settings) -> CheckResult:
    try:
        return CheckResult("device", "ok", str(select_device(settings.device)))
    except SettingsError as error:
        return CheckResult("device", "problem", str(error))


def _check_active_model(database: Database, store: ModelStore) -> Iterator[CheckResult]:
    if not (record := versions.get_active_version(database)):
        yield CheckResult("model", "problem", "none is live: run `nextpick train`")
        return
    try:
        for directory in record.directories:
            store.load_artifact(directory)
        age_hours = (time.time() - record.created_at) / SECONDS_PER_HOUR
        yield CheckResult(
            "model", "ok", f"{record.version} is live, and {age_hours:,.1f} hours old"
        )
    except StorageError as error:
        yield CheckResult("model", "problem", str(error))
    if pause_reason := versions.get_promotion_state(database).paused_because:
        yield CheckResult("model", "warning", pause_reason)


def _check_jobs(database: Database, period_seconds: int) -> CheckResult:
    if unfinished_jobs := jobs.list_unfinished_jobs(database):
        waiting_seconds = time.time() - unfinished_jobs[0]["created_at"]
        with database.try_training_lock() as is_acquired:
            if is_acquired and waiting_seconds > _MAX_UNCLAIMED_SECONDS:
                detail = f"nothing is running them: {_START_RUNNER_ADVICE}"
                return CheckResult("jobs", "problem", detail)
        return CheckResult("jobs", "ok", f"{len(unfinished_jobs)} queued or running")
    since = time.time() - 2 * period_seconds - _MAX_UNCLAIMED_SECONDS
    if period_seconds and jobs.is_idle_since(database, since) and versions.has_new_events(database):
        return CheckResult("jobs", "problem", f"retraining is overdue: {_START_RUNNER_ADVICE}")
    for last_job in jobs.list_recent_jobs(database, limit=1):
        if last_job["status"] == "failed":
            return CheckResult("jobs", "problem", f"the last one failed: {last_job['reason']}")
        if last_job["status"] == "held":
            return CheckResult("jobs", "warning", f"the last one was held: {last_job['reason']}")
    return CheckResult("jobs", "ok", "none is waiting")


def _check_events(database: Database) -> Iterator[CheckResult]:
    """Detect anomalies relative to the log time, so that an old export is not reported as one."""
    now = time.time_ns() // 1000
    if (newest_timestamp := event_stats.read_newest_timestamp(database, now)) is None:
        return
    if (age_days := (now - newest_timestamp) // MICROSECONDS_PER_DAY) >= 1:
        advice = "if newer ones are expected, check what sends them"
        yield CheckResult("events", "warning", f"the newest is {age_days:,} days old: {advice}")
    log_time = anomalies.read_log_time(database) or newest_timestamp
    daily_counts = event_stats.count_daily_events(database, log_time, anomalies.WINDOW_DAYS)
    messages = list(anomalies.detect_anomalies(daily_counts))
    yield from (CheckResult("events", "problem", message) for message in messages)
    if not messages:
        yield CheckResult("events", "ok", "no type has stopped or spiked")

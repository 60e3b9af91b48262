"""The checks of `nextpick status` for disk space, the served-list log and the clock."""

import time
from collections.abc import Iterator

from app.monitoring import CheckResult
from app.settings import Settings
from domain.timestamps import SECONDS_PER_DAY
from storage.database import Database
from storage.privacy import retention_clock
from storage.repositories import served_lists

LOW_DISK_BYTES = 2**30
_FULL_SHARE = 0.9


def check_storage(database: Database, settings: Settings) -> Iterator[CheckResult]:
    if (free_bytes := database.get_free_bytes()) is not None:
        yield _check_disk(free_bytes)
    yield _check_served_lists(database, settings.shown_megabytes * 2**20)
    yield from _check_clock(database, settings.retention_days)


def _check_disk(free_bytes: int) -> CheckResult:
    detail = f"the database has {free_bytes / 2**20:,.0f} MiB free"
    if free_bytes < served_lists.DISK_RESERVE_BYTES:
        return CheckResult("disk", "problem", f"{detail}, so writes may fail: free some disk space")
    if free_bytes < LOW_DISK_BYTES:
        return CheckResult("disk", "warning", f"{detail}: free some disk space")
    return CheckResult("disk", "ok", detail)


def _check_served_lists(database: Database, max_bytes: int) -> CheckResult:
    used_bytes, limit_bytes = served_lists.get_usage(database, max_bytes)
    detail = f"the log takes {used_bytes / 2**20:,.0f} of {limit_bytes / 2**20:,.0f} MiB"
    advice = "free some disk space" if limit_bytes < max_bytes else "raise NEXTPICK_SHOWN_MEGABYTES"
    if used_bytes < _FULL_SHARE * limit_bytes:
        return CheckResult("served lists", "ok", detail)
    if served_lists.has_evictable_lists(database):
        return CheckResult(
            "served lists", "warning", f"{detail}, so the oldest are deleted early: {advice}"
        )
    consequence = "so new lists are not logged, and experiments miss them"
    return CheckResult("served lists", "problem", f"{detail}, {consequence}: {advice}")


def _check_clock(database: Database, retention_days: int) -> Iterator[CheckResult]:
    lag_seconds = time.time() - retention_clock.read_stored_time(database)
    if lag_seconds > retention_clock.get_max_step_seconds(retention_days):
        cause = "the clock has jumped, or nothing has run the jobs for that long"
        detail = f"deletion by age is {lag_seconds / SECONDS_PER_DAY:,.1f} days behind: {cause}"
        yield CheckResult(
            "clock", "warning", f"{detail}; it catches up while `serve` or `worker` runs"
        )

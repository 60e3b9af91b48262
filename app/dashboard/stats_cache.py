"""Caches slow statistics. A page shows the previous value while a thread computes the next."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from threading import Thread
from typing import Any

from fastapi import Request

_WAIT_TIMEOUT_SECONDS = 0.4
_COOLDOWN_FACTOR = 10  # limits computing to a tenth of the time, however often a page is loaded


@dataclass
class _CacheEntry:
    future: Future[Any] | None = None
    value: Any = None
    next_refresh_time: float = 0.0

    def collect_result(self) -> None:
        future = self.future
        self.future = None  # before `result`, which may raise
        if future:
            self.value = future.result()


class StatsCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _CacheEntry] = {}

    def get_or_compute[Stats](
        self, key: Hashable, compute: Callable[[], Stats]
    ) -> tuple[Stats | None, bool]:
        """Return the latest value for `key`, if any, and whether `compute` is still running."""
        entry = self._entries.setdefault(key, _CacheEntry())
        if entry.future and entry.future.done():  # it finished after the previous request
            entry.collect_result()
        future = entry.future
        if not future and time.monotonic() >= entry.next_refresh_time:
            future = entry.future = Future()
            Thread(target=_refresh_entry, args=(entry, future, compute), daemon=True).start()
        if future and wait([future], _WAIT_TIMEOUT_SECONDS).done:
            entry.collect_result()
        return entry.value, entry.future is not None


def _refresh_entry(entry: _CacheEntry, future: Future[Any], compute: Callable[[], object]) -> None:
    start_time = time.monotonic()
    try:
        value = compute()
    except Exception as error:
        future.set_exception(error)
        return
    elapsed_seconds = time.monotonic() - start_time
    if elapsed_seconds > _WAIT_TIMEOUT_SECONDS:
        entry.next_refresh_time = time.monotonic() + _COOLDOWN_FACTOR * elapsed_seconds
    future.set_result(value)


def get_stats_cache(request: Request) -> StatsCache:
    cache: StatsCache = request.app.state.stats_cache
    return cache

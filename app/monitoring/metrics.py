"""Prometheus metrics, summed over the worker processes. No label contains client input."""

import collections
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from storage.database import Database
from storage.errors import DatabaseDownError
from storage.repositories import jobs, versions

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


def _create_counters(name: str, description: str, label: str, *values: str) -> dict[str, Counter]:
    """Create a series for each of `values` now, since their file cannot grow on a full disk."""
    family = Counter(f"nextpick_{name}", description, [label])
    return {value: family.labels(value) for value in values}


cache_lookups = _create_counters("cache_lookups", "Result cache lookups.", "result", "hit", "miss")
lists_served = _create_counters("lists", "Lists served.", "source", "model", "popular")
degraded_responses = _create_counters(
    "degraded", "Responses served without a dependency.", "lacking", "cache", "database", "model"
)
events_received = _create_counters(
    "events", "Events received over HTTP.", "result", "stored", "duplicate"
)
unlogged_lists = Counter("nextpick_unlogged", "Served lists that could not be logged.")
shed_requests = Counter("nextpick_shed", "Requests rejected because of overload.")
_requests = Counter("nextpick_requests", "Requests completed.", ["route", "status"])
_latency = Histogram(
    "nextpick_request_seconds", "Request latency.", ["route"], buckets=_LATENCY_BUCKETS_SECONDS
)


class RouteMetrics:
    def __init__(self, route: str) -> None:
        self._latency = _latency.labels(route)
        self._requests = {
            status_class: _requests.labels(route, f"{status_class}xx")
            for status_class in (2, 3, 4, 5)
        }

    def record_request(self, status_code: int, latency_seconds: float) -> None:
        self._requests[status_code // 100].inc()
        self._latency.observe(latency_seconds)


def render_exposition(database: Database) -> bytes:
    """Return the metrics of all workers and of `database`, in Prometheus's text format."""
    registry = _create_multiprocess_registry()
    registry.register(_DatabaseCollector(database))
    return generate_latest(registry)


def collect_totals() -> collections.Counter[tuple[str, ...]]:
    """Return each series' value, keyed by its name and its label values in label name order."""
    totals = collections.Counter[tuple[str, ...]]()
    for family in _create_multiprocess_registry().collect():
        for sample in family.samples:
            label_values = (value for _, value in sorted(sample.labels.items()))
            totals[sample.name.removeprefix("nextpick_"), *label_values] = int(sample.value)
    return totals


def _create_multiprocess_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry


class _DatabaseCollector(Collector):
    """Collects the metrics that are read from the database, and so are equal on every replica."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterable[Metric]:
        metrics: list[Metric] = []
        with suppress(DatabaseDownError):
            metrics = list(self._read_metrics())
        is_up = bool(metrics)
        return [*metrics, GaugeMetricFamily("nextpick_database_up", "1 if it responds.", is_up)]

    def _read_metrics(self) -> Iterator[Metric]:
        if record := versions.get_active_version(self._database):
            age = time.time() - record.created_at
            yield GaugeMetricFamily("nextpick_model_age_seconds", "The active version's age.", age)
        is_paused = bool(versions.get_promotion_state(self._database).paused_because)
        yield GaugeMetricFamily("nextpick_promotion_paused", "1 after a rollback.", is_paused)
        finished = CounterMetricFamily("nextpick_jobs", "Finished jobs.", labels=["status"])
        unfinished = GaugeMetricFamily(
            "nextpick_unfinished_jobs", "Queued and running jobs.", labels=["status"]
        )
        for status, job_count in jobs.count_jobs_by_status(self._database).items():
            family = unfinished if status in ("queued", "running") else finished
            family.add_metric([status], job_count)
        yield from (finished, unfinished)

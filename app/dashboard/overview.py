"""The overview page: traffic, latency, click-through and the active model."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from app.admin import models
from app.charts import render_column_chart
from app.dashboard.pages import render_page
from app.dashboard.stats_cache import get_stats_cache
from app.experiments.clicks import build_click_rule
from app.jobs.admin import list_jobs
from app.monitoring import metrics
from app.serving.worker import get_worker
from storage.database import Database
from storage.repositories import histories, served_lists

router = APIRouter()

_LIST_ROUTES = ("/recommend", "/session", "/similar", "/popular", "/rank")


@router.get("/")
def show_overview(request: Request) -> Response:
    worker = get_worker(request)
    version_list = models.list_versions(worker.database)
    totals = metrics.collect_totals()
    hit_count = totals["cache_lookups_total", "hit"]
    miss_count = totals["cache_lookups_total", "miss"]
    click_rule = build_click_rule(worker.model_manager.recommender)
    daily_stats, is_refreshing = get_stats_cache(request).get_or_compute(
        "overview", lambda: _compute_daily_stats(worker.database, click_rule)
    )
    return render_page(
        request,
        "overview",
        daily_stats=daily_stats,
        is_refreshing=is_refreshing,
        active_version=next((version for version in version_list.models if version.active), None),
        is_paused=version_list.paused,
        last_job=next(iter(list_jobs(worker.database).jobs), None),
        cache_hit_rate=_compute_ratio(hit_count, hit_count + miss_count),
        latency={quantile: _compute_latency_bound(totals, quantile) for quantile in (0.5, 0.99)},
    )


def _compute_daily_stats(database: Database, click_rule: served_lists.ClickRule) -> dict[str, Any]:
    """Return the totals and the hourly charts of the last 24 hours."""
    hours = served_lists.count_lists_by_hour(database, 24, click_rule)
    labels = [f"{datetime.fromtimestamp(hour.start, UTC):%H:%M}" for hour in hours]
    fallback_counts = [hour.fallback_count for hour in hours]
    clicked_counts = [hour.clicked_count for hour in hours]
    served_series = {
        "Personal": [hour.list_count - hour.fallback_count for hour in hours],
        "Popular": fallback_counts,
    }
    list_count = sum(hour.list_count for hour in hours)
    event_count, _ = histories.get_log_position(database)
    return {
        "event_count": event_count,
        "list_count": list_count,
        "fallback_rate": _compute_ratio(sum(fallback_counts), list_count),
        "click_through_rate": _compute_ratio(sum(clicked_counts), list_count),
        "served_chart": render_column_chart("Lists an hour", labels, served_series),
        "clicked_chart": any(clicked_counts)
        and render_column_chart("Lists clicked", labels, {"Clicked": clicked_counts}),
    }


def _compute_latency_bound(totals: Counter[tuple[str, ...]], quantile: float) -> float | None:
    """Return the upper bound, in ms, of the bucket that contains the list routes' `quantile`."""
    counts_by_bound = Counter[float]()
    for (name, *labels), count in totals.items():
        if name == "request_seconds_bucket":
            upper_bound, route = labels
            if route.startswith(_LIST_ROUTES):
                counts_by_bound[float(upper_bound)] += count
    request_count = max(counts_by_bound.values(), default=0)  # the buckets are cumulative
    bounds = (
        bound for bound, count in counts_by_bound.items() if count >= quantile * request_count
    )
    return 1000 * min(bounds) if request_count else None


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None

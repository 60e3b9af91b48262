"""Detects event types that have stopped or spiked, as with a broken tracker or a crawler."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import median

import numpy as np

from domain.influence import compute_log_time
from storage.database import Database
from storage.repositories.event_stats import read_newest_timestamps

WINDOW_DAYS = 29  # the last 24 hours, and four weeks to compare them with
_MIN_HISTORY_DAYS = 3
_MIN_MISSING_EVENTS = 20
_MIN_EXCESS_EVENTS = 100
_INACTIVE_RATIO = 0.1  # of the median daily count, below which a day is inactive
_SPIKE_RATIO = 5


def read_log_time(database: Database) -> int | None:
    """Return the log time, from the newest actors in the log, or None if no event is timed."""
    timestamps = np.array(read_newest_timestamps(database), dtype=np.int64)
    return compute_log_time(timestamps, np.arange(len(timestamps))) if len(timestamps) else None


def detect_anomalies(counts_by_type: Mapping[str, Sequence[int]]) -> Iterator[str]:
    """Yield a message per anomaly. `counts_by_type` has daily counts, the latest day first."""
    log_age_days = max(
        (day for counts in counts_by_type.values() for day, count in enumerate(counts) if count),
        default=0,
    )
    if log_age_days < _MIN_HISTORY_DAYS:
        return
    for event_type, window_counts in sorted(counts_by_type.items()):
        counts = window_counts[: log_age_days + 1]
        latest_count, *earlier_counts = counts
        nonzero_counts = [count for count in earlier_counts if count]
        median_count = median(nonzero_counts or [0])
        # The same weekday of the previous week counts too, since a weekly newsletter is no spike.
        reference_count = max([median_count, *earlier_counts[6:7]])
        has_history = len(nonzero_counts) >= _MIN_HISTORY_DAYS
        if has_history and (gap_days := _measure_anomalous_gap(counts, median_count)):
            yield (
                f"{event_type!r} has stopped, with {sum(counts[:gap_days]):,} in the last "
                f"{24 * gap_days} hours against {median_count:,.0f} a day: check what sends it"
            )
        elif latest_count >= max(_SPIKE_RATIO * reference_count, median_count + _MIN_EXCESS_EVENTS):
            yield (
                f"{event_type!r} has spiked, with {latest_count:,} in the last 24 hours against "
                f"{median_count:,.0f} a day: if a crawler or a bug wrote them, "
                "see `nextpick events delete`"
            )


def _measure_anomalous_gap(daily_counts: Sequence[int], median_count: float) -> int:
    """Return the length in days of the current gap if it exceeds every earlier one, or else 0."""
    groups = groupby(daily_counts, lambda count: count < _INACTIVE_RATIO * median_count)
    runs = [(is_gap, len([*days])) for is_gap, days in groups]
    (is_inactive, day_count), *earlier_runs = runs
    # The oldest run is no gap: it precedes the type's first events.
    longest_gap = max((length for is_gap, length in earlier_runs[:-1] if is_gap), default=0)
    is_anomalous = day_count > longest_gap and day_count * median_count >= _MIN_MISSING_EVENTS
    return day_count if is_inactive and is_anomalous else 0

"""Repeat consumption: how often users interact with an item again, and after what interval."""

from typing import NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, encode_pairs, get_first_occurrence_mask
from domain.dataset import Dataset
from domain.histories import NO_TIME
from domain.influence import compute_influence_weights
from domain.timestamps import MICROSECONDS_PER_DAY

MIN_REPEAT_RATE = 0.05  # from which an item, or a log, counts as having repeats
_RATE_PRIOR_WEIGHT = 2  # an item with few entries gets about the rate of the whole catalogue
_MIN_ENTRY_LIMIT = 2  # of one actor with one item, unless several actors have more


class RepeatStats(NamedTuple):
    """One entry per positive event that could be repeated, since its user had a later session.

    In statistics within sessions, every positive event could be.
    """

    item: IntArray
    is_repeated: BoolArray
    interval_days: Array  # until the repeat; NaN if there was none, or without timestamps
    actor: IntArray

    @classmethod
    def from_dataset(cls, dataset: Dataset, *, within_sessions: bool = False) -> RepeatStats:
        """Find the repeats in each user's history in `dataset`, or `within_sessions`.

        A repeat has the same type, since a view, a cart addition and a purchase are one decision.
        A user's repeat must also be in another session, so that page reloads do not count.
        """
        owner = dataset.session if within_sessions else dataset.user
        is_own_session = within_sessions | (dataset.time == NO_TIME)
        session = np.where(is_own_session, -1 - np.arange(len(dataset)), dataset.session)
        events = np.flatnonzero(dataset.strength > 0)
        events = events[
            get_first_occurrence_mask(session[events], dataset.item[events], dataset.type[events])
        ]
        last_event = np.zeros(owner.max(initial=0) + 1, np.int64)
        np.maximum.at(last_event, owner[events], events)

        pairs = encode_pairs(owner, dataset.item)
        events = events[np.lexsort((dataset.type[events], pairs[events]))]
        next_events = np.roll(events, -1)
        is_repeated = (
            (pairs[next_events] == pairs[events])
            & (dataset.type[next_events] == dataset.type[events])
            & (next_events > events)
        )
        has_interval = is_repeated & (dataset.time[events] != NO_TIME)
        intervals = (dataset.time[next_events] - dataset.time[events]) / MICROSECONDS_PER_DAY
        could_repeat = (session[last_event[owner[events]]] != session[events]) | within_sessions
        return cls(
            item=dataset.item[events][could_repeat],
            is_repeated=is_repeated[could_repeat],
            interval_days=np.where(has_interval, intervals, np.nan)[could_repeat],
            actor=dataset.user[events][could_repeat],
        )

    @property
    def repeat_rate(self) -> float:
        weights = self._compute_weights(slice(None))
        return float(weights @ self.is_repeated / max(weights.sum(), 1))

    def compute_item_rates(
        self, item_count: int, prior_weight: float = _RATE_PRIOR_WEIGHT
    ) -> Array:
        """Return each item's repeat rate [item_count], smoothed by `prior_weight`."""
        weights = self._compute_weights(slice(None))
        return compute_smoothed_means(
            self.item, self.is_repeated, weights, item_count, prior_weight
        )

    def compute_interval_stats(self, item_count: int) -> tuple[Array, Array]:
        """Return the mean and standard deviation [item_count] of `log1p(interval_days)`."""
        has_interval = self.interval_days > 0
        items = self.item[has_interval]
        log_intervals = np.log1p(self.interval_days[has_interval])
        weights = self._compute_weights(has_interval)
        means = compute_smoothed_means(items, log_intervals, weights, item_count)
        squared_errors = (log_intervals - means[items]) ** 2
        variances = compute_smoothed_means(items, squared_errors, weights, item_count)
        return means, np.sqrt(variances + 0.01)

    def _compute_weights(self, entries: BoolArray | slice) -> Array:
        return compute_influence_weights(self.actor[entries], self.item[entries], _MIN_ENTRY_LIMIT)


def compute_smoothed_means(
    items: IntArray, values: Array, weights: Array, item_count: int, prior_weight: float = 3
) -> Array:
    """Return each item's weighted mean of `values`, with the global mean at `prior_weight`."""
    prior_sum = prior_weight * (weights @ values) / max(weights.sum(), 1e-9)
    total_weights = np.bincount(items, weights, item_count) + prior_weight
    sums = np.bincount(items, weights * values, item_count) + prior_sum
    return np.asarray(sums / total_weights)

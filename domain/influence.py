"""Bounds on what one actor contributes to a statistic.

An actor is a user, or else a session: a row of `Dataset.user`. A limit is the count that several
actors have reached, so it adapts to the log, and no single actor can raise it.
"""

from dataclasses import replace

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, encode_pairs, get_first_occurrence_mask
from domain.dataset import Dataset
from domain.histories import NO_TIME, Histories
from domain.ties import shuffle_ties

_QUORUM = 5  # the number of actors that counts as several
# Limits for one actor with one item.
_MIN_ITEM_EVENT_LIMIT = 10
_MIN_ITEM_SESSION_LIMIT = 2
# The limit for one actor with all items.
_MIN_TOTAL_LIMIT = 100
_TOTAL_LIMIT_FACTOR = 2
_MIN_LOG_TIME_ACTOR_SHARE = 0.001  # so that a few visitors today do not age a large export


def find_quorum_maximum(values: Array, actors: IntArray, min_share: float = 0.0) -> Array:
    """Return the largest of `values` [1] that several `actors`, and `min_share` of all, reach."""
    maxima = np.full(actors.max() + 1, values.min())
    np.maximum.at(maxima, actors, values)
    maxima = np.sort(maxima[np.bincount(actors) > 0])
    return maxima[[-max(_compute_quorum(len(maxima)), int(min_share * len(maxima)))]]


def compute_log_time(timestamps: IntArray, actors: IntArray) -> int:
    """Return the newest of `timestamps` that several `actors` have reached, or else NO_TIME.

    This log time is the current time for decay, popularity and features. It is never later than
    the wall clock, since the readers of the log exclude future-dated events.
    """
    is_timed = timestamps != NO_TIME
    if not is_timed.any():
        return NO_TIME
    maximum = find_quorum_maximum(timestamps[is_timed], actors[is_timed], _MIN_LOG_TIME_ACTOR_SHARE)
    return int(maximum[0])


def compute_distinct_weights(actors: IntArray, items: Array) -> Array:
    """Return event weights that sum to 1 for each pair of `actors` and `items`."""
    _, pair, counts = np.unique(
        encode_pairs(actors, items), return_inverse=True, return_counts=True
    )
    return 1 / counts[pair]


def compute_influence_weights(
    actors: IntArray, items: IntArray, min_item_limit: int = _MIN_ITEM_EVENT_LIMIT
) -> Array:
    """Return event weights that bound the sum of each of `actors`, per item and in total.

    Most weights are 1. The limit per item is at least `min_item_limit`.
    """
    pair, counts, limits = _compute_item_limits(actors, items, min_item_limit)
    weights = np.minimum(limits / counts, 1)[pair]
    return weights * _compute_total_weights(actors, weights)


def sample_examples(actors: Array, rng: np.random.Generator) -> IntArray:
    """Return the indices of an epoch's examples, subsampled for `actors` over the total limit."""
    probabilities = _compute_total_weights(actors)
    mask = probabilities == 1
    mask[~mask] = rng.random(np.count_nonzero(~mask)) < probabilities[~mask]
    return np.flatnonzero(mask)


def find_session_actors(dataset: Dataset) -> IntArray:
    """Return each session's actor in `dataset`. A sign-in assigns it to that user."""
    actors = np.zeros(dataset.session.max(initial=-1) + 1, dtype=np.int64)
    np.maximum.at(actors, dataset.session, dataset.user)  # anonymous rows are numbered first
    return actors


def get_influence_mask(dataset: Dataset) -> BoolArray:
    """Return a mask of each actor's newest events in `dataset` that are within the limits.

    It serves statistics whose rows are sessions, of which one actor can have any number.
    """
    actors = find_session_actors(dataset)[dataset.session]
    _, first, occurrence = np.unique(
        encode_pairs(dataset.session, dataset.item), return_index=True, return_inverse=True
    )
    mask = _get_item_mask(actors[first], dataset.item[first], _MIN_ITEM_SESSION_LIMIT)[occurrence]
    mask[mask] = _get_item_mask(actors[mask], dataset.item[mask], _MIN_ITEM_EVENT_LIMIT)
    mask[mask] = _count_later_rows(actors[mask]) < _compute_total_limit(np.bincount(actors[mask]))
    return mask


def select_session_positives(dataset: Dataset) -> Histories:
    """Return each session's positive events in `dataset`, within the limits, ties shuffled."""
    dataset = shuffle_ties(dataset)
    is_excess = ~get_influence_mask(dataset) & (dataset.strength > 0)
    dataset = replace(dataset, strength=np.where(is_excess, 0, dataset.strength))
    return dataset.group_by_session().select_positives()


def get_distinct_mask(actors: IntArray, keys: IntArray, may_repeat: BoolArray) -> BoolArray:
    """Mask the first row of each pair of `actors` and `keys`, sorting only `may_repeat` rows."""
    mask = ~may_repeat
    mask[may_repeat] = get_first_occurrence_mask(actors[may_repeat], keys[may_repeat])
    return mask


def _compute_quorum(actor_count: int) -> int:
    """Return `_QUORUM`, or half of the actors in a log that has few."""
    return min(_QUORUM, -(-actor_count // 2))


def _compute_item_limits(
    actors: IntArray, items: IntArray, min_limit: int
) -> tuple[IntArray, IntArray, IntArray]:
    """Return each row's (actor, item) pair, and each pair's row count and limit."""
    pairs, pair, counts = np.unique(
        encode_pairs(items, actors), return_inverse=True, return_counts=True
    )
    pair_items = pairs >> 32
    frequent_pairs = np.flatnonzero(counts > min_limit)
    frequent_pairs = frequent_pairs[np.argsort(counts[frequent_pairs], kind="stable")]
    quorum = _compute_quorum(int(np.count_nonzero(np.bincount(actors))))
    reference = frequent_pairs[_count_later_rows(pair_items[frequent_pairs]) == quorum - 1]
    limits = np.full(items.max(initial=-1) + 1, min_limit)
    limits[pair_items[reference]] = counts[reference]
    return pair, counts, limits[pair_items]


def _get_item_mask(actors: IntArray, items: IntArray, min_limit: int) -> BoolArray:
    pair, _, limits = _compute_item_limits(actors, items, min_limit)
    return _count_later_rows(pair) < limits[pair]


def _compute_total_limit(totals: Array) -> float:
    descending = np.sort(totals[totals > 0])[::-1]
    reached = descending[_compute_quorum(len(descending)) - 1] if len(descending) else 0
    return float(max(_TOTAL_LIMIT_FACTOR * reached, _MIN_TOTAL_LIMIT))


def _compute_total_weights(actors: Array, weights: Array | None = None) -> Array:
    totals = np.bincount(actors, weights)
    scales: Array = np.minimum(_compute_total_limit(totals) / totals[actors], 1)
    return scales


def _count_later_rows(groups: IntArray) -> IntArray:
    """Return, for each row, the number of later rows with the same entry in `groups`."""
    order = np.argsort(groups, kind="stable")
    counts = np.empty_like(groups)
    counts[order] = np.cumsum(np.bincount(groups))[groups[order]] - np.arange(1, len(groups) + 1)
    return counts

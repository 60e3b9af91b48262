"""Baselines: the rankings and predictions that a model must beat."""

import numpy as np

from domain.arrays import IntArray, encode_pairs, get_first_occurrence_mask
from domain.dataset import Dataset
from domain.histories import Histories
from domain.timestamps import MICROSECONDS_PER_DAY
from models.base.rating_predictor import DEFER, Ratings

_POPULARITY_WINDOW = 28 * MICROSECONDS_PER_DAY


def predict_mean_rating(train: Dataset, target_count: int) -> Ratings:
    return Ratings(np.full(target_count, train.rating.mean()), np.full(target_count, DEFER))


def rank_by_recent_popularity(data: Dataset, k: int) -> IntArray:
    """Return the `k` items with the most users in the last four weeks. All time breaks ties."""
    positives = data.group_by_user().select_positives().deduplicate_items()
    recent_items = positives.item[positives.time > data.time[-1] - _POPULARITY_WINDOW]
    total_counts = np.bincount(positives.item, minlength=data.item_count)
    recent_counts = np.bincount(recent_items, minlength=data.item_count)
    return np.lexsort((-total_counts, -recent_counts))[:k]


def build_buy_again_lists(histories: Histories, popular_items: IntArray) -> IntArray:
    """Return each user's most frequent positives, padded with `popular_items` to that length.

    Recency breaks ties.
    """
    positives = histories.select_positives()
    k = len(popular_items)
    _, pair_indices, pair_counts = np.unique(
        encode_pairs(positives.row, positives.item), return_inverse=True, return_counts=True
    )
    order = np.lexsort((positives.age, -pair_counts[pair_indices]))
    users = np.arange(len(positives))
    rows = np.append(positives.row[order], np.repeat(users, k))
    items = np.append(positives.item[order], np.tile(popular_items, len(users)))
    distinct = np.flatnonzero(get_first_occurrence_mask(rows, items))
    distinct = distinct[rows[distinct].argsort(kind="stable")]
    starts = np.searchsorted(rows[distinct], users)
    lists: IntArray = items[distinct[starts[:, None] + np.arange(k)]]
    return lists

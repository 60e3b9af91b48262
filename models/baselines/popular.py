"""Time-decayed popularity: a baseline, and the fallback for a user with no usable history."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from domain.arrays import Array, IntArray, compute_offsets, encode_pairs
from domain.dataset import Dataset
from domain.histories import NO_TIME, Histories
from domain.influence import compute_log_time
from domain.timestamps import MICROSECONDS_PER_DAY
from models.base.scorer import Scorer
from models.ops import item_tables
from models.ops.topk import Exclusions, TopK

_DECAY_TIME = 14 * MICROSECONDS_PER_DAY  # an event of this age has a quarter of the weight
_MAX_GAP = 7 * MICROSECONDS_PER_DAY  # the cap on a period without any positive event
_LARGEST_VOTE_WEIGHT = 0.01


class _Ranking(NamedTuple):
    item_vectors: Tensor  # the tensor from which the ranking was computed
    scores: Array
    order: IntArray


class PopularityModel(Scorer):
    is_personalised = False
    scores_all_items = False
    _ranking: _Ranking | None = None

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        votes = compute_popularity(data.group_by_user().select_positives(), data.item_count)
        scores = votes / max(data.user_count, 1)
        self.item_vectors = self.to_tensor(scores.astype(np.float32)[None])

    def select_top_k(self, histories: Histories, k: int, exclusions: Exclusions) -> TopK:
        """Return the `k` most popular items outside `exclusions`, for each of `histories`."""
        _, scores, order = self._get_ranking()
        items = item_tables.select_first_items(order, len(histories), k, exclusions)
        return items, np.where(items < 0, -np.inf, scores[items])

    def _get_ranking(self) -> _Ranking:
        """Return the ranking that all users share. It is sorted again when items are added."""
        if self._ranking is None or self._ranking.item_vectors is not self.item_vectors:
            scores = self.item_vectors[0].cpu().numpy()
            self._ranking = _Ranking(self.item_vectors, scores, np.argsort(-scores, kind="stable"))
        return self._ranking

    def get_item_embeddings(self) -> None:
        return None

    def encode_histories(self, histories: Histories) -> Tensor:
        return self.item_vectors.new_ones(len(histories), 1)


def compute_popularity(
    positives: Histories, item_count: int, decay_time: float = _DECAY_TIME
) -> Array:
    """Return each item's sum of votes [item_count]. `positives` has one history per actor.

    An actor's vote is their strongest event with the item, decayed over `decay_time` microseconds.
    An item's largest vote is almost ignored, so that no single actor can make it popular.
    """
    strengths = positives.strength / positives.strength.max(initial=1e-9)
    event_votes = strengths * _compute_decay(positives, decay_time)
    pairs, pair = np.unique(encode_pairs(positives.row, positives.item), return_inverse=True)
    items = pairs & 0xFFFFFFFF
    votes = np.zeros(len(pairs))
    np.maximum.at(votes, pair, event_votes)
    largest_votes = np.zeros(item_count)
    np.maximum.at(largest_votes, items, votes)
    return np.bincount(items, votes, item_count) - (1 - _LARGEST_VOTE_WEIGHT) * largest_votes


def _compute_decay(positives: Histories, decay_time: float) -> Array:
    """Return the decay of `positives` at the log time. An untimed event counts as the oldest."""
    log_time = compute_log_time(positives.time, positives.row)
    if log_time == NO_TIME:
        return np.ones(len(positives.item))
    times = positives.time.clip(positives.time[positives.time != NO_TIME].min(), log_time)
    distinct_times, time_index = np.unique(times, return_inverse=True)
    # Gaps are capped, or a few clicks today would outweigh all of last year's export.
    elapsed = compute_offsets(np.minimum(np.diff(distinct_times), _MAX_GAP))
    decay: Array = (1 + (elapsed[-1] - elapsed[time_index]) / decay_time) ** -2
    return decay

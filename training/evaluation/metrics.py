"""Metrics of a recommender on held-out cases."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from domain.arrays import Array, BoolArray, IntArray, iterate_batches
from domain.histories import Histories
from engine.queries import QueryKind
from engine.recommender import Recommender
from models.base.rating_predictor import ACCEPT, DEFER, RatingPredictor, Ratings
from training.evaluation.cases import Cases

_RANK_BATCH_SIZE = 256
_LIGHT_USER_QUANTILE = 0.25  # of history length


@dataclass(frozen=True)
class Metrics:
    means: dict[str, float]
    # The criterion of early stopping and the promotion check, for which higher is better:
    # NDCG, reciprocal rank, or the negated squared error.
    per_case: Array
    criterion: str
    actors: IntArray  # [cases]

    @cached_property
    def per_actor(self) -> Array:
        """The mean of `per_case` for each actor, in ascending order of `actors`."""
        _, actor_indices = np.unique(self.actors, return_inverse=True)
        return np.bincount(actor_indices, self.per_case) / np.bincount(actor_indices)


def compute_standard_error(values: Array) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def evaluate_top_k(recommender: Recommender, cases: Cases, k: int) -> Metrics:
    """Return recall, NDCG and coverage at `k`, with all items as candidates."""
    is_hit, coverage = _compute_hits_and_coverage(recommender, "recommend", cases, k)
    target_counts = cases.targets.lengths
    discounts = 1 / np.log2(np.arange(2, k + 2))
    ndcg = is_hit @ discounts / discounts.cumsum()[np.minimum(target_counts, k) - 1]
    means = _compute_means({"recall": is_hit.sum(1) / target_counts, "ndcg": ndcg}, cases)
    return Metrics(means | {"coverage": coverage}, ndcg, "NDCG", cases.get_actors())


def evaluate_next_item(recommender: Recommender, cases: Cases, k: int) -> Metrics:
    """Return hit rate, MRR and coverage at `k`, for `cases` with one target each."""
    is_hit, coverage = _compute_hits_and_coverage(recommender, "session", cases, k)
    reciprocal_ranks = is_hit @ (1 / np.arange(1, k + 1))
    means = _compute_means({"hit": is_hit.sum(1), "mrr": reciprocal_ranks}, cases)
    means["coverage"] = coverage
    return Metrics(means, reciprocal_ranks, "MRR of next clicks", cases.get_actors())


def evaluate_sampled_ranking(recommender: Recommender, cases: Cases, k: int) -> Metrics:
    """Return hit rate and NDCG at `k`, with each target ranked only against the negatives."""
    hit_rates = np.empty(len(cases))
    ndcg = np.empty(len(cases))
    # Cases of similar size share a batch, which reduces padding.
    for rows in iterate_batches(np.argsort(cases.targets.lengths), _RANK_BATCH_SIZE):
        batch = cases.select_rows(rows)
        candidates = batch.merge_candidates()
        assert candidates is not None
        lists = recommender.rank_indices(batch.histories, candidates)
        is_target = batch.targets.contains_items(lists.items)
        negatives_above = np.cumsum(~is_target, axis=1)
        hit_weights = (is_target & (negatives_above < k)) / batch.targets.lengths[:, None]
        hit_rates[rows] = hit_weights.sum(1)
        ndcg[rows] = (hit_weights / np.log2(2 + negatives_above)).sum(1)
    means = _compute_means({"hit": hit_rates, "ndcg": ndcg}, cases)
    return Metrics(means, ndcg, "NDCG", cases.get_actors())


def evaluate_ratings(recommender: Recommender, cases: Cases, _k: int) -> Metrics:
    predictor = recommender.get_pipeline("predict").scorer
    assert isinstance(predictor, RatingPredictor)
    predicted = recommender.predict_indices(cases.histories, cases.targets)
    return compute_rating_metrics(predicted, cases.targets, predictor.positive_threshold)


def compute_rating_metrics(
    predicted: Ratings, targets: Histories, positive_threshold: float
) -> Metrics:
    errors = predicted.values - targets.rating
    is_decided = predicted.decisions != DEFER
    is_mistaken = (predicted.decisions == ACCEPT) != (targets.rating >= positive_threshold)
    means = {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(np.abs(errors).mean()),
        "deferred": float(1 - is_decided.mean()),
        "mistaken": float((is_mistaken & is_decided).sum() / max(is_decided.sum(), 1)),
    }
    return Metrics(means, -(errors**2), "squared error of ratings", targets.row)


def _compute_hits_and_coverage(
    recommender: Recommender, kind: QueryKind, cases: Cases, k: int
) -> tuple[BoolArray, float]:
    """Return a mask [cases, k] of the listed targets, and the share of items in any list."""
    lists = recommender.recommend_indices(kind, cases.histories, k, cases.seen).items
    lists = np.pad(lists, ((0, 0), (0, k - lists.shape[1])), constant_values=-1)
    items = np.arange(len(recommender.get_pipeline(kind).item_ids))
    return cases.targets.contains_items(lists), float(np.isin(items, lists).mean())


def _compute_means(per_case: dict[str, Array], cases: Cases) -> dict[str, float]:
    """Average each of `per_case` over all `cases`, and over those with the shortest histories."""
    lengths = cases.histories.lengths
    is_light = lengths <= np.quantile(lengths, _LIGHT_USER_QUANTILE)
    return {
        **{name: float(values.mean()) for name, values in per_case.items()},
        **{f"light_{name}": float(values[is_light].mean()) for name, values in per_case.items()},
    }

"""Statistics of the candidate, of the history, and of the candidate's events in the history."""

import numpy as np

from domain.arrays import Array, IntArray
from domain.dataset import Dataset
from domain.histories import NO_TIME
from domain.influence import compute_distinct_weights, compute_influence_weights
from domain.repeat_stats import compute_smoothed_means
from models import stored_names
from models.cost import FitCost
from models.ops import item_tables, kernels
from models.two_stage.signals.base import Signal, TrainingMatrices
from models.two_stage.signals.context import HistoryContext

_RECENT_FRACTIONS = (0.2, 0.04, 0.008)  # Of the log, for the trend features.


class ItemStats(Signal):
    name = "facts"
    tier = "core"
    fit_cost = FitCost(0.01, per_million_events=0.3)
    request_microseconds = 10
    prior_weight = 0.1

    @property
    def feature_names(self) -> list[str]:
        profile = self.profile
        names = ["log_user_count", "log_events_per_user"]
        if profile.has_order:
            names += ["mean_age", *(f"share_in_newest_{size}" for size in _RECENT_FRACTIONS)]
        names += [f"share_of_type_{event_type}" for event_type in range(1, profile.type_count)]
        if profile.rating_scale:
            names.append("mean_rating")
        if profile.has_negative_feedback:
            names.append("negative_share")
        names += ["own_event_count", *(f"own_{name}" for name in profile.weighting_names)]
        names += ["history_length", "history_distinct_share", "history_weight"]
        names += ["history_log_user_count", "history_log_events_per_user"]
        if profile.has_timestamps:
            names.append("history_log_idle_days")
        return names

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        data = matrices.data
        profile = self.profile
        is_positive = data.strength > 0
        weights = compute_distinct_weights(data.user, data.item)

        def compute_means(mask: Array, values: Array) -> Array:
            return compute_smoothed_means(
                data.item[mask], values[mask], weights[mask], data.item_count
            )

        events_per_user = (matrices.item_event_counts + 1) / (matrices.item_degrees + 1)
        features = [np.log1p(matrices.item_degrees), np.log(events_per_user)]
        if profile.has_order:
            ages = _compute_relative_ages(data)
            features.append(compute_means(is_positive, ages))
            features += [compute_means(is_positive, ages < size) for size in _RECENT_FRACTIONS]
        for event_type in range(1, profile.type_count):
            features.append(compute_means(is_positive, data.type == event_type))
        if profile.rating_scale:
            is_rated = ~np.isnan(data.rating)
            features.append(compute_means(is_rated, data.rating / profile.rating_scale) - 0.5)
        if profile.has_negative_feedback:
            features.append(compute_means(data.strength != 0, data.strength < 0))
        self.tables[stored_names.ITEM_FEATURES] = np.array(features, dtype=np.float32)
        identity = item_tables.build_identity_matrix(data.item_count)
        self.store_matrix(stored_names.IDENTITY_MATRIX, identity)

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        item_features = self.tables[stored_names.ITEM_FEATURES]
        offsets, items, weights = context.weighted_items
        own_features = kernels.compute_candidate_sums(
            context.build_weighted_items([context.is_positive, *weights]),
            self.get_matrix(stored_names.IDENTITY_MATRIX),
            item_features.shape[1],
            candidates,
        )[:-2]

        terms = [context.is_positive, context.is_last_positive, weights[0]]
        terms += list(weights[0] * item_features[:2, items])
        if self.profile.has_timestamps:
            terms.append(np.log1p(context.age_days) * (context.events.age == 0))
        totals = np.add.reduceat(np.array(terms, np.float32), offsets[:-1], axis=1)
        totals[3:5] /= np.maximum(totals[2], 1e-6)  # Weighted means of the two item features.
        totals[1] /= np.maximum(totals[0], 1)  # The share of distinct items.
        history_features = totals[..., None].repeat(candidates.shape[1], axis=2)
        return np.concatenate(
            [item_features.take(candidates, axis=1), own_features, history_features]
        )


def _compute_relative_ages(data: Dataset) -> Array:
    """Return the share of the log that is newer than each event. Equal times have equal ages."""
    elapsed = np.cumsum(compute_influence_weights(data.user, data.item))
    last_tied = np.searchsorted(data.time, data.time, side="right") - 1
    elapsed = np.where(data.time == NO_TIME, elapsed, elapsed[last_tied])
    ages: Array = 1 - elapsed / elapsed[-1]
    return ages

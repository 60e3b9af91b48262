"""The frequency and recency of a user's events with the candidate, and its repurchase interval."""

import numpy as np
from numpy.typing import ArrayLike

from domain.arrays import Array, IntArray
from domain.repeat_stats import RepeatStats
from domain.timestamps import MICROSECONDS_PER_DAY
from models import stored_names
from models.baselines.popular import compute_popularity
from models.cost import FitCost
from models.ops import item_tables, kernels
from models.two_stage.signals.base import Signal, TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext

_HALF_LIFE_DAYS = np.array([[160], [40], [10]], np.float32)
_HALF_LIFE_VISITS = np.array([[1], [6]], np.float32)  # A visit is the events of one timestamp.
_POPULARITY_DECAY_DAYS = (2, 14, 90)


class Repurchase(Signal):
    name = "habits"
    fit_cost = FitCost(0.01, per_million_events=1)
    request_microseconds = 35
    prior_weight = 1.0

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        return profile.has_repeats

    @property
    def feature_names(self) -> list[str]:
        day_scales = [f"{days:g}_days" for days in _HALF_LIFE_DAYS.flat]
        visit_scales = [f"{visits:g}_visits" for visits in _HALF_LIFE_VISITS.flat]
        return [
            *(f"event_count_{scale}" for scale in day_scales),
            *(f"visit_share_{scale}" for scale in day_scales + visit_scales),
            *("days_since_last", "visits_since_last"),
            *("interval_fraction", "user_interval", "earliness"),
            *("log_interval_mean", "log_interval_std", "repeat_rate"),
            *(f"log_popularity_{days}_days" for days in _POPULARITY_DECAY_DAYS),
            *(f"visit_count_{scale}" for scale in day_scales),
        ]

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        item_count = matrices.data.item_count
        stats = RepeatStats.from_dataset(matrices.data)
        features = [
            *stats.compute_interval_stats(item_count),
            stats.compute_item_rates(item_count, prior_weight=10),
        ]
        for days in _POPULARITY_DECAY_DAYS:
            decay_time = days * MICROSECONDS_PER_DAY
            popularity = compute_popularity(matrices.actor_positives, item_count, decay_time)
            features.append(np.log(0.05 + popularity) + 3)
        self.tables[stored_names.ITEM_FEATURES] = np.array(features, np.float32)
        identity = item_tables.build_identity_matrix(item_count)
        self.store_matrix(stored_names.IDENTITY_MATRIX, identity)

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        events = context.events
        item_table = self.tables[stored_names.ITEM_FEATURES]
        age_days = context.age_days.astype(np.float32)
        is_visit_end = events.time_group_ends == np.arange(1, len(age_days) + 1)
        visit_indices = np.cumsum(is_visit_end) - is_visit_end
        last_visit_indices = visit_indices[events.offsets[1:] - 1][events.row]
        age_visits = (last_visit_indices - visit_indices).astype(np.float32)
        decay = np.exp2(np.vstack([-age_days / _HALF_LIFE_DAYS, -age_visits / _HALF_LIFE_VISITS]))
        weights = [
            *(decay * context.is_positive),
            context.is_positive,
            context.is_last_positive * age_days,
            context.is_last_positive * age_visits,
            context.is_positive * age_days,
        ]
        sums = kernels.compute_candidate_sums(
            context.build_weighted_items(weights),
            self.get_matrix(stored_names.IDENTITY_MATRIX),
            item_table.shape[1],
            candidates,
        )
        decayed_counts = sums[: len(decay)]
        event_counts, days_since_last, visits_since_last, total_age_days = sums[len(decay) : -2]
        visit_counts = np.add.reduceat(decay * is_visit_end, events.offsets[:-1], axis=1)[..., None]

        item_features = item_table.take(candidates, axis=1)
        log_interval_means, log_interval_stds = item_features[:2]
        # The user's own interval, assuming evenly spaced events, with the item's as a prior.
        span_days = 2 * (total_age_days / np.maximum(event_counts, 1) - days_since_last)
        gap_counts = np.maximum(event_counts - 1, 0)
        intervals = (span_days + np.expm1(log_interval_means)) / (gap_counts + 1)
        lateness = (np.log1p(days_since_last) - log_interval_means) / log_interval_stds
        timing = np.array([days_since_last / (intervals + 1), intervals, np.clip(-lateness, 0, 6)])
        features: list[ArrayLike] = [
            decayed_counts[: len(_HALF_LIFE_DAYS)],
            decayed_counts / (visit_counts + 0.5),
            [days_since_last, visits_since_last],
            timing * (event_counts > 0),
            item_features,
            visit_counts[: len(_HALF_LIFE_DAYS)].repeat(candidates.shape[1], axis=2),
        ]
        return np.concatenate(features, dtype=np.float32)

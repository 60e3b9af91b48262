"""The period after a purchase in which an item with a long, regular interval is not bought again.

The ranker cannot learn this, because the item is bought anyway within its weeks-long label window.
"""

from dataclasses import replace

import numpy as np

from domain.arrays import BoolArray, IntArray
from domain.dataset import Dataset
from domain.influence import find_quorum_maximum
from domain.repeat_stats import RepeatStats
from models import stored_names
from models.base.serializable import Serializable
from models.two_stage.signals.context import HistoryContext

_STANDARD_DEVIATIONS = 3.5  # Below the mean log interval, where repurchases are very rare.
_MAX_INTERVAL_FRACTION = 0.25
_MIN_DAYS_UNTIL_DUE = 10  # An item that is due sooner may be bought at the next visit.
_ROUNDING_MARGIN = 0.999


class RepurchaseCooldown(Serializable):
    def fit_tables(self, data: Dataset) -> None:
        """Fit on the highest-weighted event type that several actors use, so as to omit views."""
        type_weights = data.strength / data.confidence
        min_weight = find_quorum_maximum(type_weights, data.user) * _ROUNDING_MARGIN
        purchases = replace(data, strength=(type_weights >= min_weight) & (data.strength > 0))
        stats = RepeatStats.from_dataset(purchases)
        log_means, log_stds = stats.compute_interval_stats(data.item_count)
        interval_days = np.expm1(log_means)
        limits = [
            np.expm1(log_means - _STANDARD_DEVIATIONS * log_stds),
            _MAX_INTERVAL_FRACTION * interval_days,
            interval_days - _MIN_DAYS_UNTIL_DUE,
        ]
        self.tables["days"] = np.min(limits, axis=0).astype(np.float32)
        self.tables[stored_names.MIN_PURCHASE_WEIGHT] = min_weight

    def get_cooldown_mask(self, context: HistoryContext, candidates: IntArray) -> BoolArray:
        """Return which `candidates` [B, C] their history purchased within the item's cooldown."""
        events = context.events
        min_weight = self.tables[stored_names.MIN_PURCHASE_WEIGHT]
        is_recent_purchase = context.age_days < self.tables["days"][events.item]
        is_recent_purchase &= events.strength >= min_weight * events.confidence
        if not is_recent_purchase.any():
            return np.zeros(candidates.shape, bool)
        return events.select_events(is_recent_purchase).contains_items(candidates)

"""Estimates of training time, and the plan that fits in a budget.

Times are estimated from the size of the log and never measured, so that a busy machine makes the
same choices as an idle one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from domain.dataset import Dataset
from models.cost import FitCost
from models.registry import MODELS
from models.two_stage.registry import SIGNALS, find_signals
from models.two_stage.signals.base import MAX_HISTORY_LENGTH
from models.two_stage.signals.context import DataProfile

_SECONDS_PER_LIST = 7e-4  # To build one ranking example, and to train two rankers on it.
_MIN_LIST_COUNT = 2_000
_MAX_USER_LIST_COUNT = 60_000
_MAX_SESSION_LIST_COUNT = 80_000
_MAX_FOLD_COUNT = 6
_MIN_LISTS_FOR_SIGNIFICANCE = 1_000  # On fewer, an expensive signal's gain is rarely significant.


class DatasetSize(NamedTuple):
    event_count: int
    item_count: int
    history_count: int
    pair_count: int  # Pairs of events within a history.

    @classmethod
    def from_dataset(cls, data: Dataset, *, is_session_based: bool = False) -> DatasetSize:
        """Return the size of the positive feedback in `data`."""
        histories = data.session if is_session_based else data.user
        lengths = np.bincount(histories[data.strength > 0])
        return cls(
            event_count=int(lengths.sum()),
            item_count=data.item_count,
            history_count=len(lengths),
            pair_count=int(np.square(lengths.clip(max=MAX_HISTORY_LENGTH)).sum()),
        )

    def estimate_seconds(self, cost: FitCost) -> float:
        return (
            cost.fixed
            + cost.per_million_events * self.event_count / 1e6
            + cost.per_million_items * self.item_count / 1e6
            + cost.per_million_histories * self.history_count / 1e6
            + cost.per_billion_pairs * self.pair_count / 1e9
        )


def compute_default_budget(data: Dataset) -> float:
    """Return the default budget in seconds: 40 for 100,000 events, and 125 for a million."""
    return math.sqrt(len(data)) / 8


def compute_max_epochs(model: str, data: Dataset, budget: float | None) -> int:
    """Return the epochs of `model` that fit in `budget` twice: for validation, and on all data."""
    entry = MODELS[model]
    assert entry.epoch_cost, f"the registry entry of {model} needs an epoch_cost to be in auto"
    size = DatasetSize.from_dataset(data)._replace(event_count=len(data))
    epoch_seconds = size.estimate_seconds(entry.epoch_cost)
    budget = budget or compute_default_budget(data)
    return max(entry.min_epochs, int(budget / (2 * epoch_seconds)))


@dataclass
class BudgetPlan:
    """The work of one training run. Each signal is fitted on every fold, and once on all data."""

    size: DatasetSize
    seconds: float
    max_list_count: int  # Ranking examples in each fold.
    fold_count: int
    signals: list[str]  # Those to fit on the first fold, where they are selected.

    @classmethod
    def from_dataset(
        cls, data: Dataset, profile: DataProfile, list_count: int, budget: float | None
    ) -> BudgetPlan:
        """Plan for `budget` seconds, given that one fold can supply `list_count` examples.

        The core signals are always included. Without a `budget`, so are the standard signals.
        """
        size = DatasetSize.from_dataset(data, is_session_based=profile.is_session_based)
        plan = cls(
            size,
            seconds=budget or compute_default_budget(data),
            max_list_count=list_count,
            fold_count=1,
            signals=find_signals(profile, "core"),
        )
        list_limit = _MAX_SESSION_LIST_COUNT if profile.is_session_based else _MAX_USER_LIST_COUNT
        if budget:  # The ranker gets at most half of the time that the core signals leave.
            ranker_seconds = (budget - 2 * plan.estimate_fit_seconds(plan.signals)) / 2
            budget_limit = max(int(ranker_seconds / _SECONDS_PER_LIST), _MIN_LIST_COUNT)
            list_limit = min(list_limit, budget_limit)
        plan.max_list_count = min(list_count, list_limit)

        standard_signals = find_signals(profile, "standard")
        if not budget:
            required_seconds = plan.estimate_total_seconds(plan.signals + standard_signals, 1)
            plan.seconds = max(plan.seconds, required_seconds)
        for name in standard_signals:
            if plan.estimate_total_seconds([*plan.signals, name], 1) <= plan.seconds:
                plan.signals.append(name)
        if list_count:
            plan.fold_count = min(_MAX_FOLD_COUNT, list_limit // plan.max_list_count)
        plan.fold_count = plan.compute_max_fold_count(plan.signals)
        if budget or list_count >= _MIN_LISTS_FOR_SIGNIFICANCE:
            plan._add_expensive_signals(find_signals(profile, "expensive"))
        return plan

    def _add_expensive_signals(self, names: list[str]) -> None:
        """Add those of `names` whose cost on a single fold fits in the unallocated time."""
        remaining_seconds = self.seconds - self.estimate_total_seconds(
            self.signals, self.fold_count
        )
        for name in names:
            seconds = self.estimate_total_seconds([name], 1) - self.estimate_total_seconds([], 1)
            if seconds <= remaining_seconds:
                self.signals.append(name)
                remaining_seconds -= seconds

    def estimate_fit_seconds(self, names: Iterable[str]) -> float:
        """Return the time to fit each of the signals in `names` once."""
        return sum(self.size.estimate_seconds(SIGNALS[name].fit_cost) for name in names)

    def estimate_total_seconds(self, names: list[str], fold_count: int) -> float:
        """Return the time of a run with the signals in `names` and `fold_count` folds."""
        # `_SECONDS_PER_LIST` includes the features of the other tiers.
        expensive_signals = [SIGNALS[name] for name in names if SIGNALS[name].tier == "expensive"]
        encoding_seconds = sum(signal.request_microseconds for signal in expensive_signals) / 1e6
        list_seconds = fold_count * self.max_list_count * (_SECONDS_PER_LIST + encoding_seconds)
        return (fold_count + 1) * self.estimate_fit_seconds(names) + list_seconds

    def compute_max_fold_count(self, selected_names: list[str]) -> int:
        """Return the fold count, at least 1, that fits if only `selected_names` are refitted."""
        dropped_names = [name for name in self.signals if name not in selected_names]
        available_seconds = self.seconds - self.estimate_fit_seconds(dropped_names)
        for fold_count in range(self.fold_count, 1, -1):
            if self.estimate_total_seconds(selected_names, fold_count) <= available_seconds:
                return fold_count
        return 1

    def compute_minimum_gain(self, name: str) -> float:
        """Return the relative DCG gain that the signal `name` needs in order to be selected.

        That is 1% for using the whole budget, plus 1% for each millisecond added to a request.
        """
        budget_fraction = 2 * self.estimate_fit_seconds([name]) / self.seconds
        return 0.01 * (budget_fraction + SIGNALS[name].request_microseconds / 1000)

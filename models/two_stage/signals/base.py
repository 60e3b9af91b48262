"""The `Signal` interface, and the matrices on which signals are fitted."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from scipy.sparse import csr_array

from domain.arrays import Array, IntArray, encode_pairs
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import (
    compute_distinct_weights,
    compute_influence_weights,
    find_session_actors,
    get_distinct_mask,
    select_session_positives,
)
from domain.ties import shuffle_ties
from models.base.scorer import GradientModel
from models.base.serializable import Serializable
from models.cost import FitCost
from models.ops import graph, item_tables, kernels
from models.ops.kernels import Ragged
from models.ops.sparse import Csr
from models.two_stage.signals.context import DataProfile, HistoryContext

# core: in every model. standard: tried by default, and kept unless it is significantly too weak.
# expensive: tried on the remaining budget, and kept only if its gain is significant.
Tier = Literal["core", "standard", "expensive"]

MAX_HISTORY_LENGTH = 1000  # The number of pairs within a history is quadratic in its length.
_MAX_TRANSITION_DISTANCE = 8
_MAX_TRANSITION_COUNT = 20_000_000  # In a large log, the maximum distance shrinks to respect this.


class TrainingMatrices:
    """A training log, and the matrices derived from it that several signals share."""

    def __init__(self, data: Dataset, profile: DataProfile) -> None:
        self.data = data
        self.profile = profile
        if profile.is_session_based:
            self.positives = select_session_positives(data)
            self._actors = find_session_actors(data)[self.positives.row]
        else:
            self.positives = shuffle_ties(data).group_by_user().select_positives()
            self._actors = self.positives.row
        latest_positives = self.positives.select_latest(MAX_HISTORY_LENGTH)
        self.user_items = graph.build_binary_matrix(latest_positives, data.item_count)
        self.item_users = self.user_items.T.tocsr()
        self.user_degrees = graph.compute_degrees(self.user_items)
        self.item_degrees = graph.compute_degrees(self.item_users)

    @cached_property
    def actor_positives(self) -> Histories:
        """The positive events, with one history for each actor."""
        if self.profile.is_session_based:
            return self.data.group_by_user().select_positives()
        return self.positives

    @cached_property
    def item_event_counts(self) -> Array:
        """Each item's positive events, with each actor's repeats included up to their limit."""
        weights = compute_influence_weights(self._actors, self.positives.item)
        return np.bincount(self.positives.item, weights, self.data.item_count)

    @cached_property
    def transitions(self) -> Csr:
        """How many actors went from one item to another, summed over distances at 1 / distance."""
        items = self.positives.item
        shape = (self.data.item_count, self.data.item_count)
        is_repeated = compute_distinct_weights(self._actors, items) < 1
        max_distance = np.clip(
            _MAX_TRANSITION_COUNT // (1 + len(items)), 2, _MAX_TRANSITION_DISTANCE
        )
        total: Csr = csr_array(shape, dtype=np.float32)
        for distance in range(1, max_distance + 1):
            starts = np.flatnonzero(self.positives.age >= distance)
            starts = starts[items[starts] != items[starts + distance]]
            pairs = encode_pairs(items[starts], items[starts + distance])
            may_repeat = is_repeated[starts] & is_repeated[starts + distance]
            starts = starts[get_distinct_mask(self._actors[starts], pairs, may_repeat)]
            weights = np.full(len(starts), 1 / distance, np.float32)
            total = total + csr_array((weights, (items[starts], items[starts + distance])), shape)
        return total


class Signal(Serializable, ABC):
    """A group of named ranker features, and the tables from which they are computed.

    Training calls `fit_tables`, fits `gradient_model` if there is one, then calls
    `finalise_tables`. Only `tables` and the weights of submodules are stored.
    """

    name: ClassVar[str]  # Public, and part of the stored arrays' names.
    fit_cost: ClassVar[FitCost]
    request_microseconds: ClassVar[int]  # The estimated latency that it adds to a request.
    tier: ClassVar[Tier] = "standard"
    prior_weight: ClassVar[float] = 0.0  # The ranker's initial weight for its first feature.

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        self.profile = profile

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        """Return whether a log with `profile` has the data that this signal needs."""
        return True

    @property
    @abstractmethod
    def feature_names(self) -> list[str]:
        """The names of its F features. Stored rankers depend on their number and order."""

    @abstractmethod
    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        """Compute `tables` from `matrices`, or initialise `gradient_model`."""

    @property
    def gradient_model(self) -> GradientModel | None:
        """The model that the training loop must fit after `fit_tables`, if any."""
        return None

    def finalise_tables(self) -> None:
        """Compute the tables that depend on the fitted `gradient_model`."""

    @abstractmethod
    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        """Return float32 features [F, B, C]. Each must be independent of the other `candidates`."""

    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        """Apply the encoded `attributes` of `items`, as in `Scorer.update_items`."""

    def store_matrix(self, name: str, matrix: Csr) -> None:
        keys = (f"{name}_{part}" for part in item_tables.RAGGED_PARTS)
        self.tables |= zip(keys, item_tables.to_ragged(matrix), strict=True)

    def get_matrix(self, name: str) -> Ragged:
        keys = (f"{name}_{part}" for part in item_tables.RAGGED_PARTS)
        offsets, columns, values = map(self.tables.__getitem__, keys)
        return offsets, columns, values


class TableSignal(Signal):
    """Aggregates, for each candidate, the rows of a history's items in an item-to-item table."""

    @property
    def feature_names(self) -> list[str]:
        sums = [f"sum_{weighting}" for weighting in self.profile.weighting_names]
        return [*sums, "max_term", "term_count"]

    @abstractmethod
    def fit_matrix(self, matrices: TrainingMatrices, rng: np.random.Generator) -> Csr:
        """Return the item-to-item table [M, M]."""

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        self.store_matrix("table", self.fit_matrix(matrices, rng))

    @cached_property
    def table(self) -> Ragged:
        return self.get_matrix("table")

    @property
    def item_count(self) -> int:
        return len(self.table[0]) - 1

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        return kernels.compute_candidate_sums(
            context.weighted_items, self.table, self.item_count, candidates
        )

"""Signals from co-occurrence counts: item neighbours, transitions and user neighbours."""

from functools import cached_property

import numpy as np

from domain.arrays import Array, IntArray, compute_offsets
from models import stored_names
from models.cost import FitCost
from models.ops import kernels
from models.ops.item_tables import (
    NO_INDICES,
    compute_row_capacities,
    multiply_top_k,
    prune_rows,
    scale_matrix,
)
from models.ops.kernels import Ragged
from models.ops.sparse import Csr
from models.two_stage.signals.base import Signal, TableSignal, TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext

_ITEM_NEIGHBOUR_COUNT = 100
_TRANSITIONS_PER_ITEM = 64
_USER_NEIGHBOUR_COUNT = 100
_MAX_HISTORY_COUNT = 500_000  # `UserKNN` searches only the newest histories.
# These bound the cost that a popular item, or a long history, adds to a request.
_MAX_USERS_PER_ITEM = 200
_MAX_ITEMS_PER_USER = 200


class RandomWalkKNN(TableSignal):
    """The probability that a random walk from an item, through one user, ends at the candidate."""

    name = "neighbours"
    fit_cost = FitCost(0.01, per_million_events=0.2, per_million_items=5, per_billion_pairs=1.5)
    request_microseconds = 15

    def fit_matrix(self, matrices: TrainingMatrices, rng: np.random.Generator) -> Csr:
        first_step = scale_matrix(
            matrices.item_users, 1 / matrices.item_degrees, 1 / matrices.user_degrees
        )
        capacities = compute_row_capacities(matrices.item_degrees, _ITEM_NEIGHBOUR_COUNT)
        return multiply_top_k(first_step, matrices.user_items, capacities)


class Transitions(TableSignal):
    """The fraction of an item's positive events that the candidate closely followed."""

    name = "followers"
    fit_cost = FitCost(0.01, per_million_events=0.3)
    request_microseconds = 10

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        return profile.has_order

    def fit_matrix(self, matrices: TrainingMatrices, rng: np.random.Generator) -> Csr:
        rates = scale_matrix(matrices.transitions, 1 / (matrices.item_event_counts + 2))
        capacities = compute_row_capacities(matrices.item_degrees, _TRANSITIONS_PER_ITEM)
        return prune_rows(rates, capacities)


class UserKNN(Signal):
    """The positive feedback of the users, or sessions, that are most similar to the history."""

    name = "similar-histories"
    fit_cost = FitCost(0.01, per_million_events=0.3, per_million_histories=3)
    request_microseconds = 30

    @property
    def feature_names(self) -> list[str]:
        return ["sum", "max_term", "term_count"]

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        user_items = matrices.user_items[-_MAX_HISTORY_COUNT:]
        user_degrees = matrices.user_degrees[-_MAX_HISTORY_COUNT:]
        item_damping = matrices.item_degrees**-0.25
        first_user = len(matrices.user_degrees) - len(user_degrees)
        self.tables[stored_names.FIRST_USER] = np.array([first_user])
        # Sessions are indexed from oldest to newest, and recent ones are more predictive.
        recency = np.exp(np.linspace(-2 * self.profile.is_session_based, 0, len(user_degrees)))
        user_weights = user_degrees**-0.5 * recency
        self.store_matrix(
            stored_names.ITEM_USERS,
            prune_rows(
                scale_matrix(user_items.T.tocsr(), item_damping**2, user_weights),
                _MAX_USERS_PER_ITEM,
            ),
        )
        user_items = scale_matrix(user_items, user_degrees**-0.25, item_damping)
        self.store_matrix(stored_names.USER_ITEMS, prune_rows(user_items, _MAX_ITEMS_PER_USER))

    @cached_property
    def _matrices(self) -> tuple[Ragged, Ragged]:
        return self.get_matrix(stored_names.ITEM_USERS), self.get_matrix(stored_names.USER_ITEMS)

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        item_users, user_items = self._matrices
        item_count = len(item_users[0]) - 1
        user_count = len(user_items[0]) - 1
        users = context.events.user - self.tables[stored_names.FIRST_USER]
        is_indexed = (users >= 0) & (not self.profile.is_session_based)
        own_rows = compute_offsets(is_indexed), users[is_indexed]  # No user is their own neighbour.
        neighbours, similarities = kernels.compute_top_products(
            context.retrieval_query,
            item_users,
            user_count,
            _USER_NEIGHBOUR_COUNT,
            own_rows,
            NO_INDICES,
            NO_INDICES,
        )
        is_valid = neighbours >= 0
        weights = similarities / np.maximum(similarities.sum(1, keepdims=True), 1e-9)
        queries = compute_offsets(is_valid.sum(1)), neighbours[is_valid], weights[is_valid][None]
        return kernels.compute_candidate_sums(queries, user_items, item_count, candidates)

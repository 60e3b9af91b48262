"""A sparse form of EASE (Steck, 2019), whose item-to-item table also supplies the candidates.

Each item is regressed on its nearest neighbours only, so that correlated neighbours share one
weight. Transitions are added if events have an order, and a second hop extends rare items' rows.
"""

import numpy as np
import torch
from scipy.sparse import csr_array, vstack

from domain.arrays import Array, IntArray
from models.cost import FitCost
from models.ops import item_tables, kernels
from models.ops.item_tables import build_csr_matrix, multiply_top_k, prune_rows, scale_matrix
from models.ops.sparse import Csr
from models.two_stage.signals.base import TableSignal, TrainingMatrices

# The more users an item has, the more regression weights they can determine.
_MIN_NEIGHBOUR_COUNT = 80
_MAX_NEIGHBOUR_COUNT = 160
_RIDGE_PENALTY = 4.0
_SECOND_HOP_DEGREE = 20  # The second hop of an item with this many users has weight 0.5.
_MAX_EVENTS_PER_GRAM_MATRIX = 100_000  # Above this, it is estimated from a sample of the users.
_ITEM_BATCH_SIZE = 128


class SparseEASE(TableSignal):
    name = "links"
    tier = "core"
    fit_cost = FitCost(0.05, per_million_events=1, per_million_items=130, per_billion_pairs=20)
    request_microseconds = 35
    prior_weight = 1.0

    def fit_matrix(self, matrices: TrainingMatrices, rng: np.random.Generator) -> Csr:
        degrees = matrices.item_degrees
        neighbour_count = np.clip(2 * degrees.mean(), _MIN_NEIGHBOUR_COUNT, _MAX_NEIGHBOUR_COUNT)
        # Regression weights fill 5/8 of a row, rounded up; transitions and second hops the rest.
        capacities = item_tables.compute_row_capacities(degrees, int(neighbour_count) * 8 // 5)
        first_hop = _fit_regression(matrices, -(-capacities * 5 // 8), rng)
        if self.profile.has_order:
            symmetric = csr_array(matrices.transitions + matrices.transitions.T)
            weight = 1.0 if self.profile.is_session_based else 0.1
            rates = scale_matrix(symmetric, weight / (matrices.item_event_counts + 2))
            first_hop = prune_rows(first_hop + rates, capacities)
        normalised = scale_matrix(first_hop, 1 / np.maximum(abs(first_hop).sum(1), 1e-6))
        hop_weights = _SECOND_HOP_DEGREE / (_SECOND_HOP_DEGREE + degrees)
        second_hop = multiply_top_k(scale_matrix(first_hop, hop_weights), normalised, capacities)
        # The diagonal retrieves a history's own items, for requests that allow repeats.
        identity = item_tables.build_identity_matrix(matrices.data.item_count)
        return prune_rows(first_hop + second_hop, capacities) + identity


def _fit_regression(
    matrices: TrainingMatrices, neighbour_counts: IntArray, rng: np.random.Generator
) -> Csr:
    """Fit each item's ridge regression on interactions divided by both degrees' fourth roots."""
    item_damping = matrices.item_degrees**-0.25
    user_weights = matrices.user_degrees**-0.5
    similarity_damping = matrices.item_degrees**-0.4
    similarities = multiply_top_k(
        scale_matrix(matrices.item_users, column_factors=user_weights),
        scale_matrix(matrices.user_items, column_factors=similarity_damping),
        neighbour_counts,
    )
    permutation = rng.permutation(len(user_weights))  # Any prefix of it is a uniform sample.
    item_users = item_tables.to_ragged(matrices.user_items[permutation].T.tocsr())
    user_weights = user_weights[permutation]
    item_order = np.argsort(neighbour_counts, kind="stable")  # Batches then have similar widths.

    def solve_batch(indices: IntArray) -> Csr:
        items = item_order[indices]
        max_count = int(neighbour_counts[items].max())
        neighbours, cooccurrences = item_tables.pad_rows(similarities[items], max_count)
        cooccurrences /= similarity_damping[neighbours]
        neighbour_damping = item_damping[neighbours]
        event_counts = (matrices.item_degrees[neighbours] * (neighbours >= 0)).sum(1)
        sample_rates = np.minimum(1, _MAX_EVENTS_PER_GRAM_MATRIX / (1 + event_counts))
        user_limits = sample_rates.astype(float) * len(user_weights)
        gram = kernels.compute_gram_matrices(neighbours, item_users, user_weights, user_limits)
        gram *= (neighbour_damping / sample_rates[:, None])[:, :, None]
        gram *= neighbour_damping[:, None]
        penalty = _RIDGE_PENALTY * torch.eye(max_count)
        factor = torch.linalg.cholesky(torch.from_numpy(gram).add_(penalty))
        targets = torch.from_numpy(cooccurrences * neighbour_damping)[..., None]
        solution: Array = torch.cholesky_solve(targets, factor)[..., 0].numpy()
        weights = solution * item_damping[items, None] ** 2 / neighbour_damping
        return build_csr_matrix(neighbours, weights, len(item_order))

    batches = item_tables.map_row_batches(solve_batch, len(item_order), _ITEM_BATCH_SIZE)
    return csr_array(vstack(batches))[item_order.argsort()]

"""Basket co-occurrence: for each item, the items that share its baskets more often than chance."""

from dataclasses import replace

import numpy as np

from domain.arrays import Array, IntArray, encode_pairs
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import compute_distinct_weights, find_session_actors
from domain.ties import shuffle_ties
from models.base.serializable import Serializable
from models.ops import graph, item_tables, kernels
from models.ops.kernels import Ragged
from models.ops.sparse import Csr
from models.ops.topk import Exclusions, TopK, select_top_candidates

_MAX_BASKET_SIZE = 200  # the number of item pairs is quadratic in the size
_CANDIDATE_COUNT = 200  # per item
_NEIGHBOUR_COUNT = 64  # of the candidates, the number that is stored
_MAX_OWNER_ITEM_COUNT = 1000
_LARGEST_OWNER_DISCOUNT = 0.75  # of a pair's largest contribution, so that no one order ranks first


class BoughtTogether(Serializable):
    def fit_tables(self, data: Dataset) -> None:
        """Store the leverage P(b | a) - P(b) of the most associated item pairs in `data`.

        Each event type of an order or session is a separate basket. Its weight is the square of the
        type's weight, divided by the square root of its size. An actor's baskets with an item are
        averaged, so that the result counts distinct actors.
        """
        data = shuffle_ties(data)
        _, basket = np.unique(encode_pairs(data.basket, data.type), return_inverse=True)
        data = replace(data, session=basket)
        baskets = data.group_by_session().select_positives().select_latest(_MAX_BASKET_SIZE)
        basket_items = graph.build_binary_matrix(baskets, data.item_count)
        basket_sizes = graph.compute_degrees(basket_items)
        weights = np.bincount(baskets.row, baskets.strength**2, len(baskets))
        weights = weights / baskets.lengths.clip(min=1) / np.sqrt(basket_sizes)

        # An owner is one actor with one event type.
        basket_types = np.zeros(len(baskets), dtype=np.int64)
        basket_types[basket] = data.type
        owner_keys = encode_pairs(find_session_actors(data), basket_types)
        _, owners = np.unique(owner_keys, return_inverse=True)
        entry_owners = np.repeat(owners, np.diff(basket_items.indptr))
        entry_weights = compute_distinct_weights(entry_owners, basket_items.indices)
        averaged = graph.replace_values(basket_items, entry_weights)
        item_baskets = item_tables.scale_matrix(averaged.T.tocsr(), column_factors=weights)
        item_totals = item_baskets.sum(1).clip(min=1e-9)
        weights *= averaged.sum(1) / basket_sizes

        marginals = basket_items.T @ weights / max(weights.sum(), 1e-9)
        conditionals = item_tables.multiply_top_k(
            item_tables.scale_matrix(item_baskets, 1 / item_totals),
            basket_items,
            item_tables.compute_row_capacities(item_totals, _CANDIDATE_COUNT),
        )
        # An item that is in every basket has a leverage of zero with all others.
        leverage = item_tables.prune_rows(
            graph.replace_values(conditionals, conditionals.data - marginals[conditionals.indices]),
            item_tables.compute_row_capacities(item_totals, _NEIGHBOUR_COUNT),
        )

        basket_owners = item_tables.build_csr_matrix(
            owners[:, None], np.ones((len(owners), 1)), len(owners)
        )
        contributions = _find_largest_contributions(
            leverage,
            item_tables.scale_matrix(item_baskets @ basket_owners, 1 / item_totals),
            basket_owners.T @ basket_items,
        )
        fractions = np.minimum(contributions / (leverage.data + marginals[leverage.indices]), 1)
        discounted = leverage.data * (1 - _LARGEST_OWNER_DISCOUNT * fractions)
        table = item_tables.to_ragged(graph.replace_values(leverage, discounted))
        self.tables = dict(zip(item_tables.RAGGED_PARTS, table, strict=True))

    def prepend_items(
        self, fallback: TopK, anchors: Histories, exclusions: Exclusions, item_count: int
    ) -> TopK:
        """Return the items bought with `anchors`, scored from 1 to 0, and then `fallback` below 0.

        The result has the length of `fallback`, and omits `exclusions`.
        """
        offsets, columns, values = (self.tables[part] for part in item_tables.RAGGED_PARTS)
        table: Ragged = offsets, columns, values
        fallback_items, fallback_scores = fallback
        k = fallback_items.shape[1]
        queries = item_tables.build_mean_row_weights(table, anchors)
        items, scores = item_tables.retrieve_top_items(queries, table, item_count, k, exclusions)
        rows = np.arange(len(items))[:, None]
        is_duplicate = np.isin(encode_pairs(rows, fallback_items), encode_pairs(rows, items))
        return select_top_candidates(
            np.hstack([items, np.where(is_duplicate, -1, fallback_items)]),
            np.hstack([scores, (fallback_scores - 1).clip(max=0)]),
            k,
        )


def _find_largest_contributions(pairs: Csr, item_owners: Csr, owner_items: Csr) -> Array:
    """Return, for each entry (a, b) of `pairs`, the largest `item_owners[a]` of an owner of b."""
    owner_items = owner_items.tocsr()
    # The cost is quadratic in an owner's item count, so only their most frequent items are used.
    capacities = np.diff(owner_items.indptr).clip(1, _MAX_OWNER_ITEM_COUNT)
    owner_items = item_tables.prune_rows(owner_items, capacities)
    ones = np.ones(owner_items.nnz, np.float32)
    table = item_tables.to_ragged(graph.replace_values(owner_items, ones))

    def search_batch(items: IntArray) -> Array:
        neighbours, _ = item_tables.pad_rows(pairs[items], _NEIGHBOUR_COUNT)
        offsets, owners, weights = item_tables.to_ragged(item_owners[items])
        queries = offsets, owners.astype(np.int64), weights[None]
        _, maxima, _ = kernels.compute_candidate_sums(
            queries, table, pairs.shape[1], neighbours.clip(min=0)
        )
        contributions: Array = maxima[neighbours >= 0]
        return contributions

    return np.concatenate(item_tables.map_row_batches(search_batch, pairs.shape[0]))

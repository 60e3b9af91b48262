"""Sparse item-to-item tables that retain only the largest entries of each row."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, vstack

from domain.arrays import Array, IntArray, compute_offsets, concatenate_ranges, iterate_batches
from domain.histories import Histories
from models.ops import kernels
from models.ops.graph import replace_values
from models.ops.kernels import Ragged
from models.ops.sparse import Csr
from models.ops.topk import Exclusions, TopK

NO_INDICES = np.empty(0, dtype=np.int64)
RAGGED_PARTS = ("offsets", "columns", "values")

_NO_VALUES = np.empty(0, dtype=np.float32)
_EMPTY_TABLE = np.zeros(1, np.int64), np.empty(0, np.int32), _NO_VALUES
_ROW_BATCH_SIZE = 512
_MAX_ENTRY_COUNT = 12_000_000
_MIN_ROW_CAPACITY = 16


def map_row_batches[Result](
    function: Callable[[IntArray], Result], row_count: int, batch_size: int = _ROW_BATCH_SIZE
) -> list[Result]:
    """Map batches of row indices on torch's number of threads. The kernels release the GIL."""
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        return list(executor.map(function, iterate_batches(np.arange(row_count), batch_size)))


def to_ragged(matrix: Csr) -> Ragged:
    """Return the arrays of `matrix` in the data types for which the kernels are compiled."""
    columns = np.asarray(matrix.indices, np.int32)
    values = np.asarray(matrix.data, np.float32)
    return matrix.indptr.astype(np.int64), columns, values


def scale_matrix(
    matrix: Csr, row_factors: Array | float = 1.0, column_factors: Array | float = 1.0
) -> Csr:
    """Return diag(`row_factors`) @ `matrix` @ diag(`column_factors`) in single precision."""
    row_count, column_count = matrix.shape
    row_factors = np.broadcast_to(row_factors, row_count).astype(np.float32)
    column_factors = np.broadcast_to(column_factors, column_count).astype(np.float32)
    values = np.repeat(row_factors, np.diff(matrix.indptr))
    values *= matrix.data
    values *= column_factors[matrix.indices]
    return replace_values(matrix, values)


def compute_row_capacities(degrees: Array, max_capacity: int) -> IntArray:
    """Return the entry count of each item's row: `max_capacity`, within `_MAX_ENTRY_COUNT`.

    In a larger table, the items with the highest `degrees` keep `max_capacity`. The others, whose
    rows are estimated from few events, get fewer entries.
    """
    item_count = len(degrees)
    if max_capacity * item_count <= _MAX_ENTRY_COUNT:
        return np.full(item_count, max_capacity)
    reduced_capacity = max(_MAX_ENTRY_COUNT // 2 // item_count, _MIN_ROW_CAPACITY)
    capacities = np.full(item_count, min(max_capacity, reduced_capacity))
    top_items = np.argsort(-degrees, kind="stable")[: _MAX_ENTRY_COUNT // 2 // max_capacity]
    capacities[top_items] = max_capacity
    return capacities


def multiply_top_k(
    left: Csr, right: Csr, k: int | IntArray, *, include_diagonal: bool = False
) -> Csr:
    """Return the `k` largest positive entries of each row of `left @ right`."""
    offsets, left_columns, left_values = to_ragged(left)
    table = to_ragged(right)
    column_count = right.shape[1]
    capacities = np.broadcast_to(k, left.shape[0])

    def multiply_batch(rows: IntArray) -> Csr:
        entries = slice(offsets[rows[0]], offsets[rows[-1] + 1])
        queries = (
            offsets[rows[0] : rows[-1] + 2] - entries.start,
            left_columns[entries].astype(np.int64),
            left_values[entries],
        )
        excluded = np.arange(len(rows) + 1) * (not include_diagonal), rows
        max_capacity = capacities[rows].max()
        columns, values = kernels.compute_top_products(
            queries, table, column_count, max_capacity, excluded, NO_INDICES, NO_INDICES
        )
        columns[np.arange(max_capacity) >= capacities[rows, None]] = -1
        return build_csr_matrix(columns, values, column_count)

    return csr_array(vstack(map_row_batches(multiply_batch, left.shape[0])))


def retrieve_top_items(
    queries: Ragged,
    table: Ragged,
    item_count: int,
    k: int,
    exclusions: Exclusions,
    backfill: IntArray = NO_INDICES,
) -> TopK:
    """Return the top `k` of `queries @ table` outside `exclusions`, then `backfill`, then -1."""
    rows, items = exclusions.pairs
    offsets = compute_offsets(np.bincount(rows, minlength=len(queries[0]) - 1))
    excluded = offsets, items[rows.argsort()]
    return kernels.compute_top_products(
        queries, table, item_count, k, excluded, exclusions.unavailable_items, backfill
    )


def select_first_items(
    item_order: IntArray, query_count: int, k: int, exclusions: Exclusions
) -> IntArray:
    """Return each query's first `k` items outside `exclusions`. `item_order` lists every item."""
    queries = np.zeros(query_count + 1, np.int64), NO_INDICES, _NO_VALUES
    return retrieve_top_items(queries, _EMPTY_TABLE, len(item_order), k, exclusions, item_order)[0]


def pad_rows(matrix: Csr, row_length: int) -> tuple[IntArray, Array]:
    """Return the columns and values of `matrix` as [rows, row_length], padded with -1 and 0."""
    is_valid = np.arange(row_length) < np.diff(matrix.indptr)[:, None]
    columns = np.full(is_valid.shape, -1)
    values = np.zeros(is_valid.shape, np.float32)
    columns[is_valid] = matrix.indices
    values[is_valid] = matrix.data
    return columns, values


def build_csr_matrix(columns: IntArray, values: Array, column_count: int) -> Csr:
    """Return the matrix of the padded `columns` and `values`: the inverse of `pad_rows`."""
    is_valid = columns >= 0
    offsets = compute_offsets(is_valid.sum(1)).astype(np.int32)
    arrays = values[is_valid], columns[is_valid].astype(np.int32), offsets
    return csr_array(arrays, shape=(len(columns), column_count))


def build_identity_matrix(size: int) -> Csr:
    return build_csr_matrix(np.arange(size)[:, None], np.ones((size, 1), np.float32), size)


def prune_rows(matrix: Csr, k: int | IntArray) -> Csr:
    """Return the `k` largest positive entries of each row of `matrix`."""
    identity = build_identity_matrix(matrix.shape[0])
    return multiply_top_k(identity, matrix, k, include_diagonal=True)


class _RowEntries(NamedTuple):
    """The entries of the table rows of a batch's items."""

    event_weights: Array  # [events] 1 / (the row's maximum * the history's length).
    events: IntArray  # [entries] The event whose row has the entry.
    columns: IntArray  # [entries]
    values: Array  # [entries] Zero on the diagonal.


def _gather_row_entries(table: Ragged, histories: Histories) -> _RowEntries:
    offsets, columns, values = table
    items = histories.item
    entries = concatenate_ranges(offsets[items], offsets[items + 1])
    events = np.repeat(np.arange(len(items)), offsets[items + 1] - offsets[items])
    columns = columns[entries]
    values = values[entries] * (columns != items[events])
    row_maxima = np.full(len(items), 1e-9, np.float32)
    np.maximum.at(row_maxima, events, values)
    event_weights = 1 / (row_maxima * histories.lengths[histories.row])
    return _RowEntries(event_weights.astype(np.float32), events, columns, values)


def build_mean_row_weights(table: Ragged, histories: Histories) -> Ragged:
    """Return queries that average each history's rows of `table`, each scaled to a maximum of 1."""
    return histories.offsets, histories.item, _gather_row_entries(table, histories).event_weights


def compute_mean_rows(table: Ragged, histories: Histories) -> Array:
    """Return the averages of `build_mean_row_weights` as a dense matrix [B, M]."""
    entries = _gather_row_entries(table, histories)
    item_count = len(table[0]) - 1
    means = np.zeros((len(histories), item_count), np.float32)
    flat_indices = histories.row[entries.events] * item_count + entries.columns
    terms = entries.values * entries.event_weights[entries.events]
    np.add.at(means.reshape(-1), flat_indices, terms)
    return means

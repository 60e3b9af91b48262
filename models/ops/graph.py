"""The user-item graph: its sparse matrices, their normalisation, and random walks."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import block_array, csr_array

from domain.arrays import Array, IntArray, compute_offsets
from domain.histories import Histories
from models.ops.sparse import Csr


def build_binary_matrix(histories: Histories, column_count: int, first_column: int = 0) -> Csr:
    """Return one row for each of `histories`, with a 1 in column `first_column + item`."""
    ones = np.ones(len(histories.item), dtype=np.float32)
    coordinates = histories.row, histories.item + first_column
    matrix = csr_array((ones, coordinates), shape=(len(histories), column_count))
    matrix.data[:] = 1  # The constructor sums repeated items.
    return matrix


def build_adjacency_matrix(rows: Sequence[Array], column_count: int) -> Csr:
    """Return a binary matrix from `rows`, each of which lists its column indices."""
    offsets = compute_offsets(np.array([len(row) for row in rows]))
    ones = np.ones(offsets[-1], dtype=np.float32)
    return csr_array((ones, np.concatenate(rows), offsets), shape=(len(rows), column_count))


def build_bipartite_adjacency(interactions: Csr) -> Csr:
    """Return A = [[0, R], [R^T, 0]] for R = `interactions`: user nodes first, then item nodes."""
    blocks: list[list[Any]] = [[None, interactions], [interactions.T, None]]
    return csr_array(block_array(blocks))


def compute_degrees(matrix: Csr) -> Array:
    """Return the entry count of each row of `matrix`, with a minimum of 1."""
    return np.maximum(np.diff(matrix.indptr), 1).astype(np.float32)


def normalise_by_degrees(matrix: Csr, column_degrees: Array) -> Csr:
    """Divide each entry of a binary `matrix` by the square root of row degree * column degree."""
    row_degrees = np.repeat(compute_degrees(matrix), np.diff(matrix.indptr))
    return replace_values(matrix, (row_degrees * column_degrees[matrix.indices]) ** -0.5)


def build_transition_matrix(matrix: Csr) -> Csr:
    """Return P = D^-1 A for the binary matrix A = `matrix`."""
    return replace_values(matrix, np.repeat(1 / compute_degrees(matrix), np.diff(matrix.indptr)))


def iterate_rows(matrix: Csr) -> Iterator[tuple[Array, Array]]:
    """Yield the columns and the values of each row of `matrix`."""
    for start, stop in pairwise(matrix.indptr.tolist()):
        yield matrix.indices[start:stop], matrix.data[start:stop]


def find_largest_indices(values: Array, count: int) -> IntArray:
    """Return the indices of the `count` largest `values`, in arbitrary order."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.argpartition(values, -count)[-count:]


def advance_random_walk(distributions: Csr, transitions: Csr, beam_width: int) -> Csr:
    """Advance each row by one step, from its `beam_width` most probable nodes (0 for all)."""
    if beam_width:
        distributions = select_entries(
            distributions, lambda _row, _columns, values: find_largest_indices(values, beam_width)
        )
    return distributions @ transitions


def select_entries(matrix: Csr, selector: Callable[[int, Array, Array], IntArray]) -> Csr:
    """Retain, in each row of `matrix`, the entries at indices `selector(row, columns, values)`."""
    row_entries = [
        matrix.indptr[row] + selector(row, columns, values)
        for row, (columns, values) in enumerate(iterate_rows(matrix))
    ]
    entries = np.concatenate(row_entries)
    row_lengths = np.array([len(row) for row in row_entries])
    offsets = compute_offsets(row_lengths).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[entries], matrix.indices[entries], offsets), shape=matrix.shape)


def replace_values(matrix: Csr, values: Array) -> Csr:
    """Return a matrix that has `values` and shares the sparsity structure of `matrix`."""
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)

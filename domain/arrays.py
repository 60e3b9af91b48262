"""Array types, and index arithmetic for ragged batches."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


class ValueIndexer:
    """Assigns consecutive indices to values, in order of first occurrence."""

    def __init__(self, *initial_values: Hashable) -> None:
        self.indices: dict[Any, int] = defaultdict(count().__next__)
        self(initial_values)

    def __call__(self, values: Iterable[Hashable]) -> IntArray:
        return np.fromiter(map(self.indices.__getitem__, values), np.int64)


def compute_offsets(lengths: Array) -> IntArray:
    """Return the start of each concatenated segment of the given `lengths`, and the total."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: IntArray, stops: IntArray) -> IntArray:
    """Return the concatenation of `arange(start, stop)` for each pair of `starts` and `stops`."""
    offsets = compute_offsets(stops - starts)
    indices: IntArray = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)
    return indices


def encode_pairs(left: Array, right: Array) -> IntArray:
    """Pack the indices `left` and `right` into the high and low halves of sortable 64-bit keys."""
    keys: IntArray = (left.astype(np.int64) << 32) | right
    return keys


def get_first_occurrence_mask(*columns: Array) -> BoolArray:
    """Return a mask of the first row with each combination of values in `columns`."""
    order = np.lexsort(columns)
    is_changed = np.any([column[order[1:]] != column[order[:-1]] for column in columns], axis=0)
    is_first = np.ones(len(order), dtype=bool)
    is_first[order[1:]] = is_changed
    return is_first


def hash_integers(values: IntArray) -> IntArray:
    """Return a 64-bit hash of each of `values`. A sum of these hashes identifies a set."""
    hashes = values + 1
    for multiplier in (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35):
        hashes *= multiplier  # overflow is intended
        hashes ^= hashes >> 33
    return hashes


def iterate_batches(rows: IntArray, batch_size: int) -> Iterator[IntArray]:
    """Yield `rows` in slices of `batch_size`, which is raised to at least 1."""
    batch_size = max(batch_size, 1)
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))

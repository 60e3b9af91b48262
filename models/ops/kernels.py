"""Numba kernels for selected entries of sparse products, which torch and SciPy compute in full.

A ragged matrix is `(offsets, columns, values)`. Inner loops cast indices to unsigned integers,
which removes numba's check for negative indices. No kernel checks bounds.
"""

import threading
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from domain.arrays import Array, IntArray

Ragged = tuple[IntArray, Array, Array]

_EXCLUDED = np.float32(-1e30)
_UNTOUCHED = -(2**31)  # The bits of -0.0, which no sum equals, even if its terms cancel.
_PREFETCH_DISTANCE = 3  # In rows.
_BIN_SHIFT = 20  # The bits of a positive float above this many form 2,048 ascending bins.

# Each kernel is compiled on import for one signature, so that no request waits for the compiler.
_INTS = "int64[::1]"
_FLOATS = "float32[::1]"
_INT_MATRIX = "int64[:, ::1]"
_INT8_MATRIX = "int8[:, ::1]"
_TABLE = f"Tuple(({_INTS}, int32[::1], {_FLOATS}))"
_QUERIES = f"Tuple(({_INTS}, {_INTS}, {_FLOATS}))"
_WEIGHTED_QUERIES = f"Tuple(({_INTS}, {_INTS}, float32[:, ::1]))"


def _compile_kernel[F: Callable[..., Any]](*types: str) -> Callable[[F], F]:
    signature = f"({', '.join(types)})" if types else None
    jit = numba.njit(signature, cache=True, nogil=True, fastmath={"reassoc", "contract"})
    return cast(Callable[[F], F], jit)


@intrinsic
def _prefetch_address(_context: Any, address: Any) -> Any:
    """Prefetch the cache line at `address`. An invalid `address` is harmless."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), *map(int32, (0, 2, 1))])

    return numba.void(numba.uintp), generate_code


@_compile_kernel()
def _prefetch_rows(array: Array, start: int, stop: int) -> None:
    """Prefetch `array[start:stop]`. Rows are scattered, so cache misses would dominate the cost."""
    for offset in range(start * array.strides[0], stop * array.strides[0], 64):
        _prefetch_address(array.ctypes.data + np.uint64(offset))  # type: ignore[call-arg]


@_compile_kernel()
def _prefetch_table_rows(table_rows: IntArray, entry: int, table: Ragged) -> None:
    """Prefetch the offsets, then the entries, of the `table_rows` that follow `entry`."""
    offsets, columns, values = table
    if entry + 2 * _PREFETCH_DISTANCE < len(table_rows):
        row = table_rows[entry + 2 * _PREFETCH_DISTANCE]
        _prefetch_rows(offsets, row, row + 1)
    if entry + _PREFETCH_DISTANCE < len(table_rows):
        row = table_rows[entry + _PREFETCH_DISTANCE]
        _prefetch_rows(columns, offsets[row], offsets[row + 1])
        _prefetch_rows(values, offsets[row], offsets[row + 1])


class _Workspace(threading.local):
    """Buffers with one element per table column, which each kernel restores before it returns.

    In a large catalogue, initialising them for each call would cost more than the request.
    """

    totals = np.empty(0, np.float32)
    slots = np.empty(0, np.uint32)

    def reserve_columns(self, column_count: int) -> _Workspace:
        if len(self.totals) < column_count:
            self.totals = np.full(column_count, -0.0, np.float32)
            self.slots = np.zeros(column_count, np.uint32)
        return self


_workspace = _Workspace()


def compute_top_products(
    queries: Ragged,
    table: Ragged,
    column_count: int,
    k: int,
    excluded: tuple[IntArray, IntArray],
    unavailable: IntArray,
    backfill: IntArray,
) -> tuple[IntArray, Array]:
    """Return the columns and values of the `k` largest positive entries of `queries @ table`.

    Ties go to the lower column. `excluded` (offsets and columns) omits columns from single rows,
    and `unavailable` from all. A short row is completed from `backfill`, at value 0, then with -1.
    """
    totals = _workspace.reserve_columns(column_count).totals[:column_count]
    return _compute_top_products(queries, table, totals, k, excluded, unavailable, backfill)


@_compile_kernel(_QUERIES, _TABLE, _FLOATS, "int64", f"UniTuple({_INTS}, 2)", _INTS, _INTS)
def _compute_top_products(
    queries: Ragged,
    table: Ragged,
    totals: Array,
    k: int,
    excluded: tuple[IntArray, IntArray],
    unavailable: IntArray,
    backfill: IntArray,
) -> tuple[IntArray, Array]:
    offsets, table_rows, weights = queries
    table_offsets, columns, values = table
    excluded_offsets, excluded_columns = excluded
    top_columns = np.empty((len(offsets) - 1, k), np.int64)
    top_values = np.zeros(top_columns.shape, np.float32)
    column_count = len(totals)
    bits = totals.view(np.int32)
    histogram = np.zeros(2048, np.int32)
    touched = np.empty(column_count + 1, np.uint32)
    sort_keys = np.empty(column_count, np.int64)
    for column in unavailable:
        totals[column] = _EXCLUDED
    for row in range(len(top_columns)):
        row_exclusions = excluded_columns[excluded_offsets[row] : excluded_offsets[row + 1]]
        row_exclusions = row_exclusions[totals[row_exclusions] > _EXCLUDED / 2]
        for column in row_exclusions:
            totals[column] = _EXCLUDED
        touched_count = 0
        for entry in range(offsets[row], offsets[row + 1]):
            _prefetch_table_rows(table_rows, entry, table)
            weight = weights[entry]
            if weight == 0:
                continue
            start = table_offsets[table_rows[entry]]
            stop = table_offsets[table_rows[entry] + 1]
            for index in range(np.uint64(start), np.uint64(stop)):
                target = np.uint32(columns[index])
                touched[np.uint32(touched_count)] = target
                touched_count = min(touched_count + (bits[target] == _UNTOUCHED), column_count)
                totals[target] += weight * values[index]

        # A histogram gives a lower bound on the top k values, so that few need sorting.
        for target in touched[:touched_count]:
            histogram[np.uint32(max(bits[target], 0) >> _BIN_SHIFT)] += 1
        min_bin = len(histogram)
        cumulative_count = 0
        while cumulative_count < k and min_bin > 0:
            min_bin -= 1
            cumulative_count += histogram[min_bin]
        min_bits = max(min_bin << _BIN_SHIFT, 1)
        key_count = 0
        for target in touched[:touched_count]:
            sort_keys[key_count] = target - (np.int64(bits[target]) << 32)
            key_count += bits[target] >= min_bits
        sort_keys[:key_count].sort()

        result_count = min(key_count, k)
        for rank in range(result_count):
            top_columns[row, rank] = sort_keys[rank] & 0xFFFFFFFF
            top_values[row, rank] = totals[top_columns[row, rank]]
        for column in backfill:
            if result_count == k:
                break
            if totals[column] > _EXCLUDED / 2 and bits[column] < min_bits:
                top_columns[row, result_count] = column
                result_count += 1
        top_columns[row, result_count:] = -1
        for target in touched[:touched_count]:
            bits[target] = _UNTOUCHED
        for column in row_exclusions:
            bits[column] = _UNTOUCHED
        histogram[:] = 0
    for column in unavailable:
        bits[column] = _UNTOUCHED
    return top_columns, top_values


def compute_candidate_sums(
    queries: Ragged, table: Ragged, column_count: int, candidates: IntArray
) -> Array:
    """Return the entries of `queries @ table` at `candidates`, for W weightings of `queries`.

    The values of `queries` are [W, entries]. The result is [W + 2, B, C]: the W sums, then the
    largest term and the term count of the first sum.
    """
    slots = _workspace.reserve_columns(column_count).slots
    return _compute_candidate_sums(queries, table, slots, candidates)


@_compile_kernel(_WEIGHTED_QUERIES, _TABLE, "uint32[::1]", _INT_MATRIX)
def _compute_candidate_sums(
    queries: Ragged, table: Ragged, column_slots: Array, candidates: IntArray
) -> Array:
    offsets, table_rows, weights = queries
    table_offsets, columns, values = table
    row_count, candidate_count = candidates.shape
    weighting_count = len(weights)
    result = np.empty((weighting_count + 2, row_count, candidate_count), np.float32)
    # Candidates have slots from 1. Slot 0 stands for every other column.
    sums = np.empty((weighting_count + 2, candidate_count + 1), np.float32)
    hit_slots = np.empty(candidate_count + 1, np.uint32)
    hit_values = np.empty(candidate_count + 1, np.float32)
    for row in range(row_count):
        for candidate in range(candidate_count):
            column_slots[candidates[row, candidate]] = candidate + 1
        sums[:] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            start = table_offsets[table_rows[entry]]
            stop = table_offsets[table_rows[entry] + 1]
            _prefetch_table_rows(table_rows, entry, table)
            hit_count = np.uint64(0)
            for index in range(np.uint64(start), np.uint64(stop)):  # No branch to mispredict.
                slot = column_slots[np.uint32(columns[index])]
                hit_slots[hit_count] = slot
                hit_values[hit_count] = values[index]
                hit_count += np.uint64(slot > 0)
            for weighting in range(weighting_count):
                weight = weights[weighting, entry]
                if weight != 0:
                    for hit in range(hit_count):
                        sums[weighting, hit_slots[hit]] += weight * hit_values[hit]
            weight = weights[0, entry]
            if weight != 0:
                for hit in range(hit_count):
                    slot = hit_slots[hit]
                    term = weight * hit_values[hit]
                    sums[weighting_count, slot] = max(sums[weighting_count, slot], term)
                    sums[weighting_count + 1, slot] += 1
        for feature in range(weighting_count + 2):
            for candidate in range(candidate_count):
                slot = column_slots[np.uint64(candidates[row, candidate])]
                result[feature, row, candidate] = sums[feature, slot]
        for candidate in range(candidate_count):
            column_slots[candidates[row, candidate]] = 0
    return result


@_compile_kernel(_WEIGHTED_QUERIES, _INT8_MATRIX)
def compute_unit_sums(queries: Ragged, vectors: Array) -> Array:
    """Return `queries @ vectors` at unit length, for each of the W weightings: [B, W, d]."""
    offsets, items, weights = queries
    result = np.zeros((len(offsets) - 1, len(weights), vectors.shape[1]), np.float32)
    for row in range(len(result)):
        for entry in range(offsets[row], offsets[row + 1]):
            later_item = items[min(entry + _PREFETCH_DISTANCE, len(items) - 1)]
            _prefetch_rows(vectors, later_item, later_item + 1)
            item = np.uint64(items[entry])
            for weighting in range(len(weights)):
                weight = weights[weighting, entry]
                if weight != 0:
                    for axis in range(vectors.shape[1]):
                        result[row, weighting, axis] += weight * np.float32(vectors[item, axis])
        for weighting in range(len(weights)):
            total = result[row, weighting]
            squared_norm = np.float32(1e-12)
            for axis in range(len(total)):
                squared_norm += total[axis] * total[axis]
            for axis in range(len(total)):
                total[axis] *= 1 / np.sqrt(squared_norm)
    return result


@_compile_kernel("float32[:, :, ::1]", _INT8_MATRIX, _INT_MATRIX, _INT_MATRIX)
def compute_candidate_dot_products(
    queries: Array, vectors: Array, spans: IntArray, candidates: IntArray
) -> Array:
    """Return the dot products [S, B, C] of `queries` [B, W, d] with the vectors of `candidates`.

    Each of the S `spans` has an index into W, and the start and stop of the axes to include.
    """
    row_count, candidate_count = candidates.shape
    result = np.empty((len(spans), row_count, candidate_count), np.float32)
    for row in range(row_count):
        for candidate in range(candidate_count):
            later_item = candidates[row, min(candidate + _PREFETCH_DISTANCE, candidate_count - 1)]
            _prefetch_rows(vectors, later_item, later_item + 1)
            item = np.uint64(candidates[row, candidate])
            for span in range(len(spans)):
                weighting = np.uint64(spans[span, 0])
                total = np.float32(0)
                for axis in range(np.uint64(spans[span, 1]), np.uint64(spans[span, 2])):
                    total += queries[row, weighting, axis] * np.float32(vectors[item, axis])
                result[span, row, candidate] = total
    return result


@_compile_kernel(_INT_MATRIX, _TABLE, _FLOATS, "float64[::1]")
def compute_gram_matrices(
    groups: IntArray, item_users: Ragged, user_weights: Array, user_limits: Array
) -> Array:
    """Return, for each of `groups`, the weight of the users common to each item pair: [G, K, K].

    Only users with an index below the group's entry in `user_limits` count, and only the lower
    triangle is filled. A group has at most 256 items, and is padded with -1.
    """
    offsets, users, _ = item_users
    group_size = groups.shape[1]
    result = np.zeros((len(groups), group_size, group_size), np.float32)
    # The users of a group get slots from 1. Each slot lists the group's members that its user has.
    user_slots = np.zeros(len(user_weights), np.uint32)
    slot_users = np.empty(len(user_weights) + 1, np.uint32)
    member_counts = np.empty(len(slot_users), np.uint32)
    slot_members = np.empty((len(slot_users), group_size), np.uint8)
    for group in range(len(groups)):
        slot_count = 0
        for member in range(group_size):
            item = groups[group, member]
            if item < 0:
                break
            gram_row = result[group, member]
            for index in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
                user = np.uint32(users[index])
                if user >= user_limits[group]:
                    break
                if user_slots[user] == 0:
                    slot_count += 1
                    user_slots[user] = slot_count
                    slot_users[slot_count] = user
                    member_counts[slot_count] = 0
                slot = np.uint64(user_slots[user])
                weight = user_weights[user]
                member_count = np.uint64(member_counts[slot])
                slot_members[slot, member_count] = member
                member_counts[slot] = member_count + np.uint64(1)
                for earlier in range(member_count + np.uint64(1)):
                    gram_row[slot_members[slot, earlier]] += weight
        for user in slot_users[1 : slot_count + 1]:
            user_slots[user] = 0
    return result

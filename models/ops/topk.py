"""Exact top-k selection with deterministic ties, and the types that describe its inputs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from domain.arrays import Array, IntArray

ExcludedPairs = tuple[IntArray, IntArray]  # Query rows, and the item that each must not return.
TopK = tuple[IntArray, Array]  # Items and scores [B, k]. The score is -inf where no item is left.

COLUMN_BLOCK_SIZE = 32


class Exclusions(NamedTuple):
    pairs: ExcludedPairs
    unavailable_items: IntArray  # Excluded from every query.


def select_top_candidates(items: IntArray, scores: Array, k: int) -> TopK:
    """Return each row's `k` highest-scoring `items`, where -1 is padding. Ties keep their order."""
    scores = np.where(items < 0, -np.inf, scores)
    rows = np.arange(len(items))[:, None]
    order = (-scores).argsort(kind="stable")[:, :k]
    return items[rows, order], scores[rows, order]


def select_top_columns(scores: Tensor, k: int) -> Tensor:
    """Return the top columns [B, min(k, M)] of `scores` [B, M]. Ties go to the lower index."""
    row_count, column_count = scores.shape
    device = scores.device
    if column_count < 4 * k * COLUMN_BLOCK_SIZE:
        columns = torch.arange(column_count, device=device)
        return _select_by_key(scores, columns, min(k, column_count))
    # The top k columns are in the k blocks with the highest maxima, or in the partial last block.
    # Maxima are vectorised, which makes this several times faster than one wide `topk`.
    tail_start = column_count - column_count % COLUMN_BLOCK_SIZE
    maxima = scores[:, :tail_start].unflatten(1, (-1, COLUMN_BLOCK_SIZE)).amax(2)
    block_starts = torch.arange(0, tail_start, COLUMN_BLOCK_SIZE, device=device)
    top_starts = _select_by_key(maxima, block_starts, k)
    block_columns = top_starts[:, :, None] + torch.arange(COLUMN_BLOCK_SIZE, device=device)
    tail_columns = torch.arange(tail_start, column_count, device=device).expand(row_count, -1)
    columns = torch.cat([block_columns.flatten(1), tail_columns], dim=1)
    return _select_by_key(scores.gather(1, columns), columns, k)


def _select_by_key(scores: Tensor, columns: Tensor, k: int) -> Tensor:
    """Rank `columns` by a key of score bits and index, because `topk` orders ties arbitrarily."""
    bits = scores.view(torch.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # As integers, negative floats are reversed.
    keys = (ordered_bits.long() << 32) - columns
    return -keys.topk(k).values & 0xFFFFFFFF

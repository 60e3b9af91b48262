"""Ranking losses and negative sampling for the gradient models."""

import math
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from domain.arrays import IntArray
from models.ops.sparse import Csr

_QUERY_BLOCK_SIZE = 256  # Queries that share negatives, so one cache-sized product scores them.
_MAX_RESAMPLE_COUNT = 20  # A user who has nearly every item must not stall training.


def compute_bpr_loss(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    return softplus(negative_scores - positive_scores).mean()


def sample_unobserved_items(
    interactions: Csr, users: IntArray, rng: np.random.Generator
) -> IntArray:
    """Sample, for each of `users`, an item that is absent from their row of `interactions`."""
    items = np.empty_like(users)
    pending = np.arange(len(users))
    for _ in range(_MAX_RESAMPLE_COUNT):
        if not len(pending):
            break
        items[pending] = rng.integers(interactions.shape[1], size=len(pending))
        pending = pending[np.flatnonzero(interactions[users[pending], items[pending]])]
    return items


def sample_shared_negatives(
    item_count: int, negative_count: int, query_count: int, rng: np.random.Generator
) -> IntArray:
    """Return disjoint samples of `negative_count` items: one per query block, if items suffice."""
    negative_count = min(negative_count, item_count)
    sample_count = min(math.ceil(query_count / _QUERY_BLOCK_SIZE), item_count // negative_count)
    return rng.choice(item_count, sample_count * negative_count, replace=False)


def compute_log_partition(queries: Tensor, negatives: Tensor, negative_count: int) -> Tensor:
    """Return each query's logsumexp over its block's sample from `sample_shared_negatives`."""
    blocks = zip(queries.split(_QUERY_BLOCK_SIZE), cycle(negatives.split(negative_count)))
    return torch.cat([(block @ sample.T).logsumexp(1) for block, sample in blocks])


def compute_sampled_softmax_loss(positive_logits: Tensor, log_partition: Tensor) -> Tensor:
    """Return the cross-entropy of `positive_logits` against the negatives' `log_partition`."""
    return softplus(log_partition - positive_logits).mean()

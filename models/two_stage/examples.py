"""The ranker's training examples: lists of a history's positives and its sampled negatives."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domain.arrays import Array, BoolArray, IntArray, compute_offsets

# The strata of a list's negatives, in column order.
HEAD_NEGATIVE_COUNT = 20  # The first candidates in merged order.
TAIL_NEGATIVE_COUNT = 28  # A sample of the other candidates.
RANDOM_NEGATIVE_COUNT = 12  # A sample of the catalogue.

_EXAMPLE_FIELDS = (
    "negatives",
    "negative_sampling_weights",
    "positive_counts",
    "positives",
    "positive_sampling_weights",
    "loss_weights",
    "is_retrieved",
)


@dataclass(frozen=True)
class RankingExamples:
    """L lists with C negatives each and P positives in total, all described by F features."""

    negatives: Tensor  # [L, C, F]
    negative_sampling_weights: Tensor  # [L, C] The items that each represents; 0 for padding.
    positive_counts: IntArray  # [L]
    positives: Tensor  # [P, F]
    positive_sampling_weights: Tensor  # [P] The sampling weight of each one's stratum.
    loss_weights: Tensor  # [P]
    is_retrieved: BoolArray  # [P] Whether the positive was among the candidates.
    feature_signals: Array  # [F] The name of each feature's signal.
    prior_weights: Array  # [F] Each feature's initial weight in the ranker.

    @classmethod
    def from_batches(cls, batches: list[RankingExamples]) -> RankingExamples:
        fields: dict[str, Any] = {}
        for name in _EXAMPLE_FIELDS:
            values = [getattr(batch, name) for batch in batches]
            is_tensor = torch.is_tensor(values[0])
            fields[name] = torch.cat(values) if is_tensor else np.concatenate(values)
        return replace(batches[0], **fields)

    def __len__(self) -> int:
        return len(self.negatives)

    @cached_property
    def offsets(self) -> IntArray:
        """The index of each list's first positive, then P."""
        return compute_offsets(self.positive_counts)

    @cached_property
    def list_indices(self) -> IntArray:
        """The index of each positive's list."""
        return np.repeat(np.arange(len(self)), self.positive_counts)

    def drop_lists(self) -> RankingExamples:
        """Return examples with the same features and no lists."""
        return replace(self, **{name: getattr(self, name)[:0] for name in _EXAMPLE_FIELDS})

    def select_features(self, feature_mask: BoolArray) -> RankingExamples:
        if feature_mask.all():
            return self
        tensor_mask = torch.from_numpy(feature_mask)
        return replace(
            self,
            negatives=self.negatives[..., tensor_mask],
            positives=self.positives[..., tensor_mask],
            feature_signals=self.feature_signals[feature_mask],
            prior_weights=self.prior_weights[feature_mask],
        )

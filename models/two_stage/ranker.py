"""The ranker: a small neural network that maps a candidate's features to its score."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from domain.arrays import Array, BoolArray, IntArray, concatenate_ranges, iterate_batches
from models.base.scorer import Count, Dimension, LoopConfig, Trainable
from models.two_stage.examples import HEAD_NEGATIVE_COUNT, TAIL_NEGATIVE_COUNT, RankingExamples

_STANDARDISATION_LIST_COUNT = 1000
_SIGNAL_DROPOUT = 0.15  # The probability that a list masks the features of an optional signal.
_LIST_BATCH_SIZE = 256


class RankerConfig(LoopConfig, frozen=True):
    hidden_dim: Dimension = 64
    l2_penalty: NonNegativeFloat = 0.025  # At 1,000 lists. It decreases with the list count.
    epochs: Count = 12
    early_stopping_epochs: Count = 8
    batch_size: Count = 192
    min_steps: Count = 16
    learning_rate: PositiveFloat = 0.025


class _BatchScores(NamedTuple):
    negatives: Tensor  # [B, C]
    positives: Tensor  # [P]
    positive_rows: Tensor  # [P] Each positive's row in `negatives`.
    positive_indices: IntArray  # [P] Each positive's index in the examples.


class Ranker(Trainable):
    """A linear model, initialised with the prior weights, plus one residual hidden layer."""

    config: RankerConfig
    scales: Tensor  # [F]
    means: Tensor  # [F]
    stds: Tensor  # [F]

    def __init__(self, config: RankerConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("scales", "means", "stds"):
            self.register_buffer(name, torch.empty(0))
        self.linear_weights = nn.Parameter(torch.empty(0))  # [F]
        self.hidden_weights = nn.Parameter(torch.empty(0))  # [F, hidden_dim]
        self.hidden_bias = nn.Parameter(torch.zeros(config.hidden_dim))
        self.output_weights = nn.Parameter(torch.zeros(config.hidden_dim))

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores [n] of `features` [n, F]."""
        return self._compute_scores(self._standardise_features(features))

    def _standardise_features(self, features: Tensor) -> Tensor:
        """Standardise the signed logarithm of `features`, most of which are heavy-tailed sums."""
        logarithms = (features * self.scales).abs_().log1p_().copysign_(features)
        return logarithms.sub_(self.means).div_(self.stds)

    def _compute_scores(self, inputs: Tensor) -> Tensor:
        activations = torch.addmm(self.hidden_bias, inputs, self.hidden_weights).relu_()
        return torch.addmv(inputs @ self.linear_weights, activations, self.output_weights)

    # Training

    @torch.no_grad()
    def initialise_state(
        self, examples: RankingExamples, dropout_masks: Sequence[BoolArray] = ()
    ) -> None:
        """Prepare to train on `examples`. Each of `dropout_masks` marks one optional signal."""
        template = self.hidden_bias  # For its device and data type.
        feature_count = len(examples.prior_weights)
        self._examples = examples
        self._prior_weights = template.new_tensor(examples.prior_weights)
        masks = template.new_tensor(np.array(dropout_masks))
        self._dropout_masks = masks.view(len(dropout_masks), feature_count)

        stride = 1 + len(examples) // _STANDARDISATION_LIST_COUNT
        is_valid = examples.negative_sampling_weights[::stride] > 0
        sample = examples.negatives[::stride][is_valid].to(template)
        # A feature that is zero throughout the sample is disabled, unless it has a prior weight.
        scales = 2 * (sample != 0).sum(0) / sample.abs().sum(0)
        self.scales = scales.where(scales.isfinite(), self._prior_weights.sign())
        self.means = torch.zeros_like(scales)
        self.stds = torch.ones_like(scales)
        logarithms = self._standardise_features(sample)
        self.means = logarithms.mean(0).nan_to_num()
        variances = (logarithms - self.means).square().mean(0)
        self.stds = variances.sqrt().nan_to_num(1).clamp(min=0.05)

        self.linear_weights.data = self._prior_weights.clone()
        self.hidden_weights.data = template.new_empty(feature_count, self.config.hidden_dim)
        self.hidden_weights.normal_(std=0.5 * feature_count**-0.5)

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        return np.arange(len(self._examples))

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        """Return the sampled softmax loss of each positive against the negatives of its list.

        Adding the log of each sampling weight, the positive's included, corrects for the sampling.
        """
        data = self._examples
        draws = torch.rand(len(examples), len(self._dropout_masks)).to(self.hidden_bias)
        feature_masks = 1 - (draws < _SIGNAL_DROPOUT).float() @ self._dropout_masks
        scores = self._score_lists(data, examples, feature_masks)
        negative_weights = data.negative_sampling_weights[examples].to(draws)
        positive_weights = data.positive_sampling_weights[scores.positive_indices].to(draws)
        negative_logits = scores.negatives + negative_weights.log()
        positive_logits = scores.positives + positive_weights.log()
        log_partitions = negative_logits.clamp(min=-1e4).logsumexp(1)
        losses = softplus(log_partitions[scores.positive_rows] - positive_logits)
        linear_offsets = self.linear_weights - self._prior_weights
        penalised = (self.hidden_weights, self.output_weights, linear_offsets)
        squared_norm = sum(weights.square().sum() for weights in penalised)
        loss = losses @ data.loss_weights[scores.positive_indices].to(losses) / len(examples)
        return loss + self.config.l2_penalty * squared_norm * math.pow(1000 / len(data), 1.5)

    def _score_lists(
        self, examples: RankingExamples, list_indices: IntArray, feature_masks: Tensor
    ) -> _BatchScores:
        """Score the lists at `list_indices`, each with its row of `feature_masks` [B, F]."""
        template = self.hidden_bias
        offsets = examples.offsets
        positive_indices = concatenate_ranges(offsets[list_indices], offsets[list_indices + 1])
        rows = np.repeat(np.arange(len(list_indices)), examples.positive_counts[list_indices])
        positive_rows = torch.as_tensor(rows, device=template.device)
        negatives = examples.negatives.index_select(0, torch.from_numpy(list_indices))
        positives = examples.positives.index_select(0, torch.from_numpy(positive_indices))
        negatives = self._standardise_features(negatives.to(template)).mul_(feature_masks[:, None])
        positives = self._standardise_features(positives.to(template))
        return _BatchScores(
            negatives=self._compute_scores(negatives.flatten(0, 1)).view(len(list_indices), -1),
            positives=self._compute_scores(positives.mul_(feature_masks[positive_rows])),
            positive_rows=positive_rows,
            positive_indices=positive_indices,
        )

    def refresh_serving_state(self) -> None:
        del self._examples

    @torch.no_grad()
    def estimate_ranks(self, examples: RankingExamples, feature_mask: BoolArray) -> Array:
        """Estimate how many candidates outscore each positive, using only `feature_mask`."""
        ranks = []
        for list_indices in iterate_batches(np.arange(len(examples)), _LIST_BATCH_SIZE):
            feature_masks = self.hidden_bias.new_tensor(feature_mask).expand(len(list_indices), -1)
            scores = self._score_lists(examples, list_indices, feature_masks)
            weights = examples.negative_sampling_weights[list_indices].to(scores.negatives)
            is_higher = scores.negatives[scores.positive_rows] > scores.positives[:, None]
            higher_counts = is_higher * weights[scores.positive_rows]
            ranks.append(higher_counts[:, : HEAD_NEGATIVE_COUNT + TAIL_NEGATIVE_COUNT].sum(1))
        return torch.cat(ranks).cpu().numpy()

    @torch.no_grad()
    def disable_features(self, feature_mask: BoolArray) -> None:
        """Set the weights of the features in `feature_mask` to zero."""
        is_disabled = torch.as_tensor(feature_mask, device=self.hidden_bias.device)
        self.linear_weights[is_disabled] = 0
        self.hidden_weights[is_disabled] = 0

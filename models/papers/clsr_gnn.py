"""CLSR-GNN, a session graph network that drops noisy clicks and contrasts the two views.

Sessions stay ragged throughout, so no padding is computed and a batch's sessions cannot interact.
"""

from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus

from domain.arrays import IntArray, concatenate_ranges, encode_pairs
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import select_session_positives
from domain.ties import find_tie_ends, truncate_histories
from models.base import losses
from models.base.scorer import Count, Dimension, GradientModel, LoopConfig

_PAPER_BATCH_SIZE = 100  # the contrastive loss is summed over a batch of this size


class CLSRConfig(LoopConfig, frozen=True):
    embedding_dim: Dimension = 64
    propagation_steps: int = Field(1, ge=0, le=8, alias="steps")
    max_length: int = Field(20, ge=1, le=1000)  # the number of most recent clicks that are used
    denoising_threshold: float = Field(0.5, ge=0, lt=1, alias="threshold")  # lambda; 0 disables
    contrastive_weight: NonNegativeFloat = Field(0.001, alias="contrast")  # delta; 0 disables
    # Additions to the paper.
    use_position_bias: bool = Field(True, alias="positions")  # in attention, by a click's age
    normalise: bool = True
    temperature: PositiveFloat = 0.07
    dropout: float = Field(0.15, ge=0, lt=1)
    update_bias: float = 2.0  # added to the GRU's update gate, so a node starts close to its item
    negative_count: NonNegativeInt = 4096  # 0 selects the full softmax
    # The expected examples per session and epoch, at most. 0 is unlimited.
    max_session_examples: int = Field(16, ge=0, le=10**7, alias="session_cap")
    epochs: Count = 5
    early_stopping_epochs: Count = 3
    batch_size: Count = 1024
    min_steps: Count = 32
    learning_rate: PositiveFloat = 0.01


class SessionViews(NamedTuple):
    session: Tensor  # the vector that is scored against the items
    full: Tensor  # s_g
    denoised: Tensor  # s'_g


class CLSRGNN(GradientModel):
    config: CLSRConfig
    is_indexable = True

    paper_settings = MappingProxyType(
        {
            "width": 100,
            "max_length": 50,
            "threshold": 0.5,
            "contrast": 0.001,
            "positions": False,
            "normalise": False,
            "temperature": 1.0,
            "dropout": 0.0,
            "update_bias": 0.0,
            "negatives": 0,
            "session_cap": 0,
            "epochs": 500,
            "patience": 10,
            "batch_size": 100,
            "min_steps": 1,
            "learning_rate": 1e-3,
            "schedule": "step",
            "decay": 0.9,
            "weight_decay": 1e-5,
        }
    )

    def __init__(self, config: CLSRConfig) -> None:
        super().__init__(config)
        dim = config.embedding_dim
        self.items = nn.Parameter(torch.empty(0))  # V
        self.incoming = nn.Linear(dim, dim)
        self.outgoing = nn.Linear(dim, dim)
        self.update = nn.GRUCell(2 * dim, dim)
        self.attention_query = nn.Linear(dim, dim)  # W_1 and c
        self.attention_key = nn.Linear(dim, dim, bias=False)  # W_2
        self.attention = nn.Linear(dim, 1, bias=False)  # q
        self.position_bias = nn.Parameter(torch.zeros(config.max_length))
        self.gate = nn.Linear(2 * dim, 1, bias=False)  # W_g

    # The forward pass

    def forward(self, sessions: Histories) -> SessionViews:
        row = self.to_tensor(sessions.row)
        tie_ends = find_tie_ends(sessions)
        age = sessions.offsets[1:][sessions.row] - tie_ends  # equal for tied clicks
        clicks = self._propagate_messages(sessions, tie_ends)  # h_t
        newest = self.to_tensor(np.flatnonzero(age == 0))
        last_click = average_neighbours(clicks, row[newest], newest)[: len(sessions)]  # s_l
        hidden = self.attention_query(last_click).index_select(0, row) + self.attention_key(clicks)
        logits = self.attention(hidden.sigmoid()).squeeze(1)
        if self.config.use_position_bias:
            logits = logits + self.position_bias.index_select(0, self.to_tensor(age))
        weights = _compute_segment_softmax(logits, row, len(sessions))
        lengths = self.to_tensor(sessions.lengths)[row]
        denoised_weights = denoise_weights(weights, lengths, self.config.denoising_threshold)
        full = _sum_segments(weights[:, None] * clicks, row, len(sessions))
        denoised = _sum_segments(denoised_weights[:, None] * clicks, row, len(sessions))
        gate = self.gate(torch.cat([denoised, last_click], dim=1)).sigmoid()
        session = self._normalise_vectors(gate * denoised + (1 - gate) * last_click)
        return SessionViews(session, full, denoised)

    def _propagate_messages(self, sessions: Histories, tie_ends: IntArray) -> Tensor:
        """Return each click's node state after gated message passing within `sessions`."""
        _, first_clicks, click_nodes = np.unique(
            encode_pairs(sessions.row, sessions.item), return_index=True, return_inverse=True
        )
        # Each click has an edge to every click of the next tie, which usually has only one.
        source_clicks = np.flatnonzero(tie_ends < sessions.offsets[1:][sessions.row])
        starts = tie_ends[source_clicks]
        source = self.to_tensor(np.repeat(click_nodes[source_clicks], tie_ends[starts] - starts))
        target = self.to_tensor(click_nodes[concatenate_ranges(starts, tie_ends[starts])])
        states = self.items.index_select(0, self.to_tensor(sessions.item[first_clicks]))
        states = self._normalise_vectors(states)
        states = nn.functional.dropout(states, self.config.dropout, self.training)
        for _ in range(self.config.propagation_steps):
            incoming = self.incoming(average_neighbours(states, target, source))  # M_in H W_in + b
            outgoing = self.outgoing(average_neighbours(states, source, target))
            states = self.update(torch.cat([incoming, outgoing], dim=1), states)
        return states.index_select(0, self.to_tensor(click_nodes))

    def _normalise_vectors(self, vectors: Tensor) -> Tensor:
        return normalize(vectors) if self.config.normalise else vectors

    def encode_histories(self, histories: Histories) -> Tensor:
        return self.forward(truncate_histories(histories, self.config.max_length)).session

    # Training

    def estimate_training_bytes(self, data: Dataset) -> int:
        return 4 * data.item_count * self.config.embedding_dim * 5

    @torch.no_grad()
    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        self._sessions = select_session_positives(data)
        dim = self.config.embedding_dim
        self.items.data = self.items.new_empty(data.item_count, dim)
        for parameter in self.parameters():
            parameter.normal_(std=0.1)
        if self.config.normalise:  # random biases would dominate vectors of unit length
            for bias in (self.incoming.bias, self.outgoing.bias, self.attention_query.bias):
                bias.zero_()
            self.update.bias_ih.zero_()
            self.update.bias_hh.zero_()
        self.update.bias_hh[dim : 2 * dim] += self.config.update_bias

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        """Return every click after a session's first, subsampling long sessions with `rng`."""
        targets = self._sessions.find_noninitial_events()
        if not self.config.max_session_examples:
            return targets
        example_counts = self._sessions.lengths[self._sessions.row[targets]] - 1
        return targets[rng.random(len(targets)) * example_counts < self.config.max_session_examples]

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        config = self.config
        views = self.forward(self._sessions.select_prefixes(examples, config.max_length))
        queries = views.session / config.temperature
        targets = self._sessions.item[examples]
        if 0 < config.negative_count < len(self.items):
            loss = self._compute_sampled_loss(queries, targets, rng)
        else:
            logits = queries @ self._normalise_vectors(self.items).T
            loss = cross_entropy(logits, self.to_tensor(targets))
        return loss + config.contrastive_weight * self._compute_contrastive_loss(views, rng)

    def _compute_sampled_loss(
        self, queries: Tensor, targets: IntArray, rng: np.random.Generator
    ) -> Tensor:
        """Return the sampled softmax loss of `targets` for the session vectors `queries`."""
        negative_count = self.config.negative_count
        negatives = losses.sample_shared_negatives(
            len(self.items), negative_count, len(targets), rng
        )
        vectors = self.items.index_select(0, self.to_tensor(np.append(targets, negatives)))
        vectors = self._normalise_vectors(vectors)
        target_vectors, negative_vectors = vectors.split([len(targets), len(negatives)])
        log_partition = losses.compute_log_partition(queries, negative_vectors, negative_count)
        return losses.compute_sampled_softmax_loss((queries * target_vectors).sum(1), log_partition)

    def _compute_contrastive_loss(self, views: SessionViews, rng: np.random.Generator) -> Tensor:
        """Contrast each session's two `views`, with a shuffled view as the negative."""
        rows, columns = (self.to_tensor(rng.permutation(size)) for size in views.full.shape)
        shuffled = views.full.index_select(0, rows).index_select(1, columns)
        positive_scores = (views.full * views.denoised).sum(1)
        negative_scores = (shuffled * views.denoised).sum(1)
        return _PAPER_BATCH_SIZE * (softplus(-positive_scores) + softplus(negative_scores)).mean()

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        vectors = self._normalise_vectors(self.items)
        self.item_vectors = vectors.T.clone(memory_format=torch.contiguous_format)


def average_neighbours(states: Tensor, node: Tensor, neighbour: Tensor) -> Tensor:
    """Return M `states`, where M[a, b] is the fraction of `node` a's edges to `neighbour` b."""
    totals = _sum_segments(states.index_select(0, neighbour), node, len(states))
    return totals / torch.bincount(node, minlength=len(states)).clamp(min=1)[:, None]


def denoise_weights(weights: Tensor, session_lengths: Tensor, threshold: float) -> Tensor:
    """Zero the `weights` up to `threshold` times their session's mean. The largest remains."""
    return weights * (weights * session_lengths > threshold)


def _sum_segments(values: Tensor, segment: Tensor, segment_count: int) -> Tensor:
    return values.new_zeros(segment_count, *values.shape[1:]).index_add_(0, segment, values)


def _compute_segment_softmax(logits: Tensor, segment: Tensor, segment_count: int) -> Tensor:
    maxima = logits.new_full((segment_count,), -torch.inf)
    maxima.scatter_reduce_(0, segment, logits.detach(), "amax")
    exponentials = (logits - maxima[segment]).exp()
    totals = _sum_segments(exponentials, segment, segment_count)
    return exponentials / totals.index_select(0, segment)

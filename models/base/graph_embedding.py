"""The base of the models that embed the user-item graph: examples, losses and item vectors."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from domain.arrays import IntArray
from domain.dataset import Dataset
from domain.influence import sample_examples
from models.base import losses
from models.base.scorer import (
    Count,
    Dimension,
    GradientModel,
    LoopConfig,
    UnitInterval,
    estimate_optimizer_bytes,
)
from models.ops import graph
from models.ops.sparse import compute_singular_vectors

Loss = Literal["softmax", "bpr"]
# Random weights, the SVD of the interaction matrix R, or the SVD of R normalised by degrees.
Initialisation = Literal["xavier", "svd", "spectral"]


class GraphEmbeddingConfig(LoopConfig, frozen=True):
    embedding_dim: Dimension = 64
    initialisation: Initialisation = "spectral"
    normalise: bool = True
    popularity_exponent: UnitInterval = 0.05  # A score is multiplied by the item's degree to this.
    loss: Loss = "softmax"
    temperature: PositiveFloat | None = None  # By default, derived from the item count.
    negative_count: Count = 1024
    l2: NonNegativeFloat = 0.0
    max_steps: ClassVar = 80


class GraphEmbeddingModel(GradientModel):
    """Learns one embedding per node, users first, with positive feedback as its examples."""

    config: GraphEmbeddingConfig
    is_indexable = True
    temperature_scale: ClassVar[float] = 1.0  # Multiplies the default temperature.
    item_degrees: Tensor  # [M]

    def __init__(self, config: GraphEmbeddingConfig) -> None:
        super().__init__(config)
        self.weights = nn.Parameter(torch.empty(0))  # [nodes, d]
        self.register_buffer("item_degrees", torch.empty(0))

    @abstractmethod
    def forward(self, nodes: Tensor) -> Tensor:
        """Return the output embeddings of `nodes`."""

    @property
    def user_count(self) -> int:
        return len(self.weights) - len(self.item_degrees)

    def estimate_training_bytes(self, data: Dataset) -> int:
        """Count the optimizer's state, and a step's logit for each user and negative."""
        config = self.config
        batch_size = len(data) // config.compute_step_count(len(data))
        batch_user_count = min(data.user_count, batch_size) // 2  # Some users recur in a batch.
        logit_count = 0
        if config.loss == "softmax":
            logit_count = batch_user_count * min(config.negative_count, data.item_count)
        weight_count = (data.user_count + data.item_count) * config.embedding_dim
        return estimate_optimizer_bytes(weight_count) + 4 * logit_count

    def normalise_embeddings(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings) if self.config.normalise else embeddings

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        positives = data.group_by_user().select_positives()
        self.tables["fingerprints"] = positives.compute_fingerprints()
        self.interactions = graph.build_binary_matrix(positives, data.item_count)  # R
        self._positives = self.interactions.tocoo()
        self.item_degrees = self.to_tensor(graph.compute_degrees(self.interactions.T.tocsr()))
        self.weights.data = self._build_initial_weights()

    def _build_initial_weights(self) -> Tensor:
        config = self.config
        matrix = self.interactions
        weights = self.weights.new_empty(sum(matrix.shape), config.embedding_dim)
        if config.initialisation == "xavier":
            return nn.init.xavier_uniform_(weights)
        if config.initialisation == "spectral":
            matrix = graph.normalise_by_degrees(matrix, self.item_degrees.cpu().numpy())
        sparse_matrix = self.to_sparse_matrix(matrix)
        vectors = torch.cat(compute_singular_vectors(sparse_matrix, config.embedding_dim))
        if config.initialisation == "spectral":
            vectors = nn.functional.normalize(vectors)
        weights.normal_(std=1e-3)  # Noise fills the columns beyond the rank of R.
        weights[:, : vectors.shape[1]] += 0.1 * vectors / vectors.square().mean().sqrt()
        return weights

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        return sample_examples(self._positives.row, rng)

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        config = self.config
        item_count = len(self.item_degrees)
        users = self._positives.row[examples].astype(np.int64)
        items = self._positives.col[examples].astype(np.int64)
        distinct_users, user_rows = self.to_tensor(users).unique(return_inverse=True)
        if config.loss == "bpr":
            negatives = losses.sample_unobserved_items(self.interactions, users, rng)
        else:
            negatives = losses.sample_shared_negatives(
                item_count, config.negative_count, len(distinct_users), rng
            )
        item_nodes = self.to_tensor(np.append(items, negatives)) + self.user_count
        embeddings = self(torch.cat([distinct_users, item_nodes]))
        sizes = [len(distinct_users), len(items), len(negatives)]
        user_vectors, positive_vectors, negative_vectors = embeddings.split(sizes)
        if config.loss == "bpr":
            user_vectors = user_vectors.index_select(0, user_rows)
            loss = losses.compute_bpr_loss(
                (user_vectors * positive_vectors).sum(1), (user_vectors * negative_vectors).sum(1)
            )
        else:
            default_temperature = self.temperature_scale * _compute_default_temperature(item_count)
            user_vectors = user_vectors / (config.temperature or default_temperature)
            positive_logits = (user_vectors.index_select(0, user_rows) * positive_vectors).sum(1)
            log_partition = losses.compute_log_partition(
                user_vectors, negative_vectors, config.negative_count
            )
            loss = losses.compute_sampled_softmax_loss(
                positive_logits, log_partition.index_select(0, user_rows)
            )
        if config.l2:
            nodes = torch.cat([distinct_users[user_rows], item_nodes])
            loss += config.l2 * self.weights.index_select(0, nodes).square().sum() / len(examples)
        return loss

    def set_item_vectors(self, embeddings: Tensor) -> None:
        """Serve the item rows of `embeddings`, weighted by popularity, which a cosine ignores."""
        weights = (self.item_degrees / self.item_degrees.max()) ** self.config.popularity_exponent
        self.item_vectors = (embeddings[self.user_count :].T * weights).contiguous()


def _compute_default_temperature(item_count: int) -> float:
    """Return 0.2 at 1,250 items and 0.1 at 40,000, because more items need a sharper softmax."""
    return float(np.clip(0.1 * (40_000 / item_count) ** 0.2, 0.07, 0.25))

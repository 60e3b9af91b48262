"""BPR matrix factorisation (Rendle et al., 2009): a baseline with no graph."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from domain.histories import UNKNOWN_USER, Histories
from models.base.graph_embedding import GraphEmbeddingConfig, GraphEmbeddingModel, Loss
from models.base.scorer import Count, UnitInterval
from models.ops import graph


class BPRConfig(GraphEmbeddingConfig, frozen=True):
    normalise: bool = False
    popularity_exponent: UnitInterval = 0.0
    loss: Loss = "bpr"
    l2: NonNegativeFloat = 0.005
    epochs: Count = 60
    early_stopping_epochs: Count = 15
    batch_size: Count = 16384
    min_steps: Count = 8
    learning_rate: PositiveFloat = 0.02


class BPR(GraphEmbeddingModel):
    def forward(self, nodes: Tensor) -> Tensor:
        return self.normalise_embeddings(self.weights.index_select(0, nodes))

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        self.set_item_vectors(self.normalise_embeddings(self.weights))

    def encode_histories(self, histories: Histories) -> Tensor:
        """Return each user's trained row, plus the mean item row of a history that has changed."""
        is_trained = self.to_tensor(histories.user != UNKNOWN_USER)[:, None]
        encoded = self.weights[self.to_tensor(histories.user)] * is_trained
        changed_rows = histories.find_changed_rows(self.tables["fingerprints"])
        adjacency = graph.build_binary_matrix(
            histories.select_rows(changed_rows), len(self.weights), self.user_count
        )
        transitions = self.to_sparse_matrix(graph.build_transition_matrix(adjacency))
        encoded[self.to_tensor(changed_rows)] += transitions @ self.weights
        return self.normalise_embeddings(encoded)

"""Deep NGCF, a graph convolutional network that avoids over-smoothing over many layers.

E_0 = S W
Z_l = (1 - alpha) S E_{l-1} + alpha E_0                the initial residual
E_l = dropout(act(Z_l ((1 - beta) I + beta W_l)))      the identity mapping
F   = the mean of E_0 .. E_L
"""

from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import dropout, leaky_relu_

from domain.arrays import IntArray
from domain.dataset import Dataset
from domain.histories import UNKNOWN_USER, Histories
from models.base.graph_embedding import GraphEmbeddingConfig, GraphEmbeddingModel
from models.base.scorer import Count, Dimension, UnitInterval, estimate_optimizer_bytes
from models.ops import graph

LayerCount = Annotated[int, Field(ge=1, le=64)]
Activation = Literal["leaky_relu", "tanh", "none"]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "leaky_relu": lambda z: leaky_relu_(z, 0.2),
    "tanh": torch.tanh_,
    "none": lambda z: z,
}


class DeepNGCFConfig(GraphEmbeddingConfig, frozen=True):
    embedding_dim: Dimension = 112
    layer_count: LayerCount = Field(16, alias="layers")  # L
    residual_weight: UnitInterval = Field(0.4, alias="residual")  # alpha
    mapping_weight: UnitInterval = Field(0.01, alias="mapping")  # beta; 0 disables every W_l
    activation: Activation = "tanh"
    dropout: float = Field(0.0, ge=0, lt=1)
    smooth_input: bool = True  # E_0 = S W; otherwise E_0 = W
    negative_count: Count = 4096
    weight_decay: NonNegativeFloat = 3e-7
    epochs: Count = 18
    early_stopping_epochs: Count = 8
    batch_size: Count = 65536
    min_steps: Count = 8
    learning_rate: PositiveFloat = 0.12


class DeepNGCF(GraphEmbeddingModel):
    config: DeepNGCFConfig
    temperature_scale = 1.1  # deep propagation makes neighbours similar, so the softmax is softer
    item_layers: Tensor  # [M, L + 1, d] the items' messages: W, then E_0 .. E_{L-1}

    paper_settings = MappingProxyType(
        {
            "width": 64,
            "residual": 0.01,
            "activation": "leaky_relu",
            "dropout": 0.2,
            "start": "xavier",
            "normalise": False,
            "popularity": 0.0,
            "loss": "bpr",
            "l2": 1e-5,
            "weight_decay": 0.0,
            "epochs": 1000,
            "patience": 50,
            "batch_size": 1024,
            "min_steps": 1,
            "learning_rate": 1e-3,
            "schedule": "step",
        }
    )

    def __init__(self, config: DeepNGCFConfig) -> None:
        super().__init__(config)
        dim = config.embedding_dim
        self.layer_weights = nn.Parameter(torch.empty(config.layer_count, dim, dim))  # W_l
        for weight in self.layer_weights.data:
            nn.init.xavier_uniform_(weight)
        self.register_buffer("item_layers", torch.empty(0))

    def estimate_training_bytes(self, data: Dataset) -> int:
        """Add the activations of `data`'s nodes that each layer saves for the backward pass."""
        weight_count = (data.user_count + data.item_count) * self.config.embedding_dim
        activation_bytes = estimate_optimizer_bytes(weight_count) * self.config.layer_count // 2
        return super().estimate_training_bytes(data) + activation_bytes

    # The forward pass

    def forward(self, nodes: Tensor) -> Tensor:
        first_layer, *other_layers = self._iterate_graph_layers()
        total = sum(other_layers, first_layer).index_select(0, nodes)
        return self.normalise_embeddings(total / (1 + len(other_layers)))

    def _iterate_graph_layers(self) -> Iterator[Tensor]:
        """Yield E_0 .. E_L for all nodes."""
        first_layer = self._adjacency @ self.weights if self.config.smooth_input else self.weights
        return self._iterate_layers(first_layer, lambda _, layer: self._adjacency @ layer)

    def _iterate_layers(
        self, first_layer: Tensor, propagate: Callable[[int, Tensor], Tensor]
    ) -> Iterator[Tensor]:
        """Yield E_0 .. E_L for the nodes of `first_layer`. `propagate(l, E_l)` returns S E_l."""
        config = self.config
        identity = torch.eye(config.embedding_dim, device=first_layer.device)
        layer = first_layer
        yield layer
        for depth, weight in enumerate(self.layer_weights):
            z = propagate(depth, layer)
            if config.residual_weight:
                z = z.lerp(first_layer, config.residual_weight)
            if config.mapping_weight:
                z = z @ identity.lerp(weight, config.mapping_weight)
            layer = dropout(_ACTIVATIONS[config.activation](z), config.dropout, self.training)
            yield layer

    # Training

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        super().initialise_state(data, rng)
        adjacency = graph.build_bipartite_adjacency(self.interactions)
        normalised = graph.normalise_by_degrees(adjacency, graph.compute_degrees(adjacency))
        self._adjacency = self.to_sparse_matrix(normalised)  # S

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        loss = super().compute_loss(examples, rng)
        return loss + self.config.l2 * self.layer_weights.square().sum()

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        layers = list(self._iterate_graph_layers())
        messages = [layer[self.user_count :] for layer in (self.weights, *layers[:-1])]
        self.item_layers = torch.stack(messages, dim=1)
        self.set_item_vectors(self.normalise_embeddings(sum(layers[1:], layers[0]) / len(layers)))

    # Serving

    def encode_histories(self, histories: Histories) -> Tensor:
        """Run the layers for each of `histories` alone, over the items' stored messages."""
        user_items = graph.build_binary_matrix(histories, len(self.item_degrees))
        normalised = graph.normalise_by_degrees(user_items, self.item_degrees.cpu().numpy())
        messages = self.to_sparse_matrix(normalised) @ self.item_layers.flatten(1)
        first_layer, *propagated = messages.split(self.config.embedding_dim, dim=1)
        if not self.config.smooth_input:
            is_trained = self.to_tensor(histories.user != UNKNOWN_USER)[:, None]
            first_layer = self.weights[self.to_tensor(histories.user)] * is_trained
        layers = self._iterate_layers(first_layer, lambda depth, _: propagated[depth])
        return self.normalise_embeddings(torch.stack(list(layers)).mean(0))

"""DCCF, dual-channel graph collaborative filtering.

    F = X_local + X_global = 2X + N X,    N = (1/K) sum_k L_k + L_H

The local channel L_k links each node to its k-hop neighbours. The global channel L_H links it to
the nearest nodes in its k-means cluster, regardless of their distance in the graph.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from types import MappingProxyType
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from scipy.sparse import csr_array, vstack
from torch import Tensor, nn

from domain.arrays import Array, IntArray, iterate_batches
from domain.dataset import Dataset
from domain.histories import UNKNOWN_USER, Histories
from models import stored_names
from models.base.graph_embedding import GraphEmbeddingConfig, GraphEmbeddingModel
from models.base.scorer import Count
from models.ops import graph
from models.ops.kmeans import find_cluster_neighbours, find_nearest_centroids, fit_k_means
from models.ops.sparse import Csr

_WALK_BATCH_SIZE = 512


class DCCFConfig(GraphEmbeddingConfig, frozen=True):
    # The local channel. `selection` is the rule that derives Q_k from P^k.
    hop_count: int = Field(3, ge=1, le=8, alias="orders")  # K
    selection: Literal["top", "threshold", "relative"] = Field("top", alias="select")
    top_k: Count = Field(20, alias="top")
    threshold: float = Field(0.5, ge=0, lt=1)  # theta; if `relative`, times the row's maximum
    beam_width: NonNegativeInt = Field(100, alias="beam")  # 0 computes exact random walks
    # The global channel.
    use_global_channel: bool = Field(True, alias="global_channel")
    cluster_count: Count | None = Field(None, alias="clusters")  # 100, or more in a large graph
    neighbour_count: Count = Field(30, alias="neighbours")  # m
    recluster_interval: Count = Field(10, alias="recluster_every")  # epochs
    # The paper's ablations.
    use_linear_map: bool = Field(False, alias="linear_map")
    use_activation: bool = Field(False, alias="activation")
    # Training.
    user_scale: float = Field(0.3, gt=0, le=1)  # a lower scale gives the history more weight
    epochs: Count = 20
    early_stopping_epochs: Count = 5
    batch_size: Count = 32768
    min_steps: Count = 8
    learning_rate: PositiveFloat = 0.04


class DCCF(GraphEmbeddingModel):
    config: DCCFConfig
    user_vectors: Tensor  # [N, d] the users' rows of F
    cluster_features: Tensor  # [n, 2d] X_C at the last clustering

    paper_settings = MappingProxyType(
        {
            "width": 64,
            "select": "threshold",
            "beam": 0,
            "clusters": 100,
            "start": "svd",
            "user_scale": 1.0,
            "normalise": False,
            "popularity": 0.0,
            "loss": "bpr",
            "l2": 0.0,
            "epochs": 400,
            "patience": 20,
            "batch_size": 1024,
            "min_steps": 1,
            "learning_rate": 1e-3,
            "schedule": "step",
        }
    )

    def __init__(self, config: DCCFConfig) -> None:
        super().__init__(config)
        self.register_buffer("user_vectors", torch.empty(0))
        self.register_buffer("cluster_features", torch.empty(0))
        self.transform = nn.Sequential()
        if config.use_linear_map:
            dim = config.embedding_dim
            self.transform.append(nn.Linear(dim, dim, bias=False))
        if config.use_activation:
            self.transform.append(nn.LeakyReLU(0.2))

    # The forward pass

    def forward(self, nodes: Tensor) -> Tensor:
        x = self._compute_input_embeddings()
        inputs = x.index_select(0, nodes)
        return self._combine_channels(inputs, self._propagation.multiply_rows(nodes, x))

    def _compute_input_embeddings(self) -> Tensor:
        """Return X."""
        users, items = self.weights.split([self.user_count, len(self.weights) - self.user_count])
        return torch.cat([users * self.config.user_scale, items])

    def _combine_channels(self, inputs: Tensor, aggregated: Tensor) -> Tensor:
        """Return rows of F, from the same rows of X (`inputs`) and of N X (`aggregated`)."""
        channel_count = 1 + self.config.use_global_channel  # each includes the node's row of X
        return self.normalise_embeddings(channel_count * inputs + self.transform(aggregated))

    def _build_local_channel(self, adjacency: Csr, multi_hop: list[Csr]) -> Csr:
        """Return rows of (1/K) sum_k L_k, from rows of A (`adjacency`) and Q_k (`multi_hop`)."""
        pairs = zip([adjacency, *multi_hop], self.tables["degrees"], strict=True)
        first, *others = (graph.normalise_by_degrees(matrix, degrees) for matrix, degrees in pairs)
        return csr_array(sum(others, first) / self.config.hop_count)

    def _iterate_multi_hop_neighbours(self, adjacency: Csr, nodes: IntArray) -> Iterator[Csr]:
        """Yield the rows of Q_2 .. Q_K for `nodes`, whose rows of A are `adjacency`."""
        config = self.config
        adjacent_nodes = [columns for columns, _ in graph.iterate_rows(adjacency)]
        is_adjacent = np.zeros(adjacency.shape[1], dtype=bool)

        def select_neighbours(row: int, columns: Array, probabilities: Array) -> IntArray:
            if config.selection == "threshold":
                return np.flatnonzero(probabilities > config.threshold)
            is_adjacent[adjacent_nodes[row]] = True
            eligible = np.flatnonzero(~is_adjacent[columns] & (columns != nodes[row]))
            is_adjacent[adjacent_nodes[row]] = False
            if config.selection == "relative":
                threshold = config.threshold * probabilities[eligible].max(initial=0)
                return eligible[np.flatnonzero(probabilities[eligible] > threshold)]
            return eligible[graph.find_largest_indices(probabilities[eligible], config.top_k)]

        walks = graph.build_transition_matrix(adjacency)
        for _ in range(2, config.hop_count + 1):
            walks = graph.advance_random_walk(walks, self._transitions, config.beam_width)
            yield graph.select_entries(walks, select_neighbours)

    def _find_global_neighbours(self, nodes: IntArray, clusters: IntArray, features: Tensor) -> Csr:
        """Return the rows of H for `nodes`, given their `clusters` and clustering `features`."""
        return find_cluster_neighbours(
            self.cluster_features,
            self.tables[stored_names.NODE_CLUSTERS],
            nodes,
            clusters,
            features,
            self.config.neighbour_count,
        )

    @cached_property
    def _transitions(self) -> Csr:
        """The transition matrix P of the training graph."""
        probabilities = self.tables[stored_names.TRANSITION_PROBABILITIES]
        arrays = probabilities, self.tables["targets"], self.tables["offsets"]
        return csr_array(arrays, shape=(len(self.weights), len(self.weights)))

    # Training

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        super().initialise_state(data, rng)
        adjacency = graph.build_bipartite_adjacency(self.interactions)
        transitions = graph.build_transition_matrix(adjacency)
        self.tables |= {
            stored_names.TRANSITION_PROBABILITIES: transitions.data,
            "targets": transitions.indices,
            "offsets": transitions.indptr,
        }
        batches = (
            list(self._iterate_multi_hop_neighbours(adjacency[nodes], nodes))
            for nodes in iterate_batches(np.arange(adjacency.shape[0]), _WALK_BATCH_SIZE)
        )
        multi_hop = [csr_array(vstack(hop)) for hop in zip(*batches, strict=True)]
        degrees = [graph.compute_degrees(matrix) for matrix in (adjacency, *multi_hop)]
        self.tables["degrees"] = np.stack(degrees)
        normalised = graph.normalise_by_degrees(adjacency, degrees[0])
        self._adjacency = self.to_sparse_matrix(normalised)  # S
        self._local_channel = self._build_local_channel(adjacency, multi_hop)
        self._propagation = self.to_sparse_matrix(self._local_channel)  # N

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        if self.config.use_global_channel and epoch % self.config.recluster_interval == 0:
            self._cluster_nodes(rng)
        return super().start_epoch(epoch, rng)

    @torch.no_grad()
    def _cluster_nodes(self, rng: np.random.Generator) -> None:
        x = self._compute_input_embeddings()
        node_count = len(x)
        self.cluster_features = torch.cat([x, self._adjacency @ x], dim=1)
        # With a fixed number of clusters, the search within them would be quadratic.
        cluster_count = min(
            self.config.cluster_count or max(100, math.isqrt(node_count) // 3),
            1 + node_count // self.config.neighbour_count,
            node_count,
        )
        centroids, clusters = fit_k_means(self.cluster_features.cpu().numpy(), cluster_count, rng)
        self.tables |= {"centroids": centroids, stored_names.NODE_CLUSTERS: clusters}
        nodes = np.arange(node_count)
        neighbours = self._find_global_neighbours(nodes, clusters, self.cluster_features)
        degrees = graph.compute_degrees(neighbours)
        self.tables[stored_names.CLUSTER_DEGREES] = degrees
        global_channel = graph.normalise_by_degrees(neighbours, degrees)
        self._propagation = self.to_sparse_matrix(self._local_channel + global_channel)

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        embeddings = self(self.to_tensor(np.arange(len(self.weights))))
        self.user_vectors = embeddings[: self.user_count]
        self.set_item_vectors(embeddings)

    # Serving

    def encode_histories(self, histories: Histories) -> Tensor:
        """Fold in the changed `histories`. For the others, that would give the stored row."""
        encoded = self.user_vectors[self.to_tensor(histories.user)]
        changed_rows = histories.find_changed_rows(self.tables["fingerprints"])
        for rows in iterate_batches(changed_rows, _WALK_BATCH_SIZE):
            encoded[self.to_tensor(rows)] = self.fold_in(histories.select_rows(rows))
        return encoded

    def fold_in(self, histories: Histories) -> Tensor:
        """Rebuild the rows of N for `histories`. An unknown user has no row of X and no cluster."""
        adjacency = graph.build_binary_matrix(histories, len(self.weights), self.user_count)
        multi_hop = list(self._iterate_multi_hop_neighbours(adjacency, histories.user))
        aggregated = self._aggregate_embeddings(self._build_local_channel(adjacency, multi_hop))
        known_rows = np.flatnonzero(histories.user != UNKNOWN_USER)
        users = histories.user[known_rows]
        inputs = torch.zeros_like(aggregated)
        user_inputs = self.weights[self.to_tensor(users)] * self.config.user_scale
        inputs[self.to_tensor(known_rows)] = user_inputs
        if self.config.use_global_channel and len(known_rows):
            global_channel = self._build_global_channel(adjacency[known_rows], users)
            aggregated[self.to_tensor(known_rows)] += self._aggregate_embeddings(global_channel)
        return self._combine_channels(inputs, aggregated)

    def _build_global_channel(self, adjacency: Csr, users: IntArray) -> Csr:
        """Return rows of L_H for trained `users`, reclustered by their current `adjacency`."""
        dim = self.config.embedding_dim
        normalised = graph.normalise_by_degrees(adjacency, self.tables["degrees"][0])
        smoothed = self.to_sparse_matrix(normalised) @ self.cluster_features
        inputs = self.cluster_features[self.to_tensor(users), :dim]
        features = torch.cat([inputs, smoothed[:, :dim]], dim=1)
        clusters = find_nearest_centroids(features.cpu().numpy(), self.tables["centroids"])
        neighbours = self._find_global_neighbours(users, clusters, features)
        return graph.normalise_by_degrees(neighbours, self.tables[stored_names.CLUSTER_DEGREES])

    def _aggregate_embeddings(self, rows: Csr) -> Tensor:
        """Return `rows @ X`. `user_scale` is applied to `rows` in-place, to avoid copying X."""
        rows.data[rows.indices < self.user_count] *= self.config.user_scale
        return self.to_sparse_matrix(rows) @ self.weights

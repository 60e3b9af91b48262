"""TWD-GNN: three-way decisions combined with a graph auto-encoder of ratings.

    h_u = ReLU(||_r D_u^-1 R_r W_r)              items are encoded in the same way
    z_u = h_u W + ReLU(x_u W_1 + b) W_2
    p(r | u, i) = softmax_r(z_u E_r z_i)         E_r is a combination of shared basis matrices

The partition (`three_way`) finds the deferred ratings, for which the network needs attributes.
"""

from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout

from domain.arrays import Array, BoolArray, IntArray, iterate_batches
from domain.attribute_encoder import AttributeEncoder
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import sample_examples
from models import stored_names
from models.base.attribute_layer import AttributeEmbedding
from models.base.rating_predictor import DEFER, RatingPredictor, Ratings
from models.base.scorer import (
    Count,
    Dimension,
    GradientModel,
    LoopConfig,
    UnitInterval,
    estimate_optimizer_bytes,
    pad_columns,
)
from models.papers import three_way

_MAX_LEVEL_COUNT = 11
_MAX_GENRE_COUNT = 32
_MAX_COLD_START_DEGREE = 16
_GENRE_ATTRIBUTES = ("genres", "genre", "categories", "category")
_PAIR_BATCH_SIZE = 2**16


class TWDConfig(LoopConfig, three_way.ThreeWayConfig, frozen=True):
    embedding_dim: Dimension = 32  # of z
    hidden_dim: Dimension = 16  # of each rating level's part of h
    attribute_dim: Dimension = Field(8, alias="attribute_width")
    basis_count: int = Field(2, ge=1, le=16, alias="bases")
    genre_attribute: str | None = Field(None, alias="genres")  # by default, genre or category
    mode: Literal["gate", "literal", "off", "neighbours"] = "gate"
    decision_source: Literal["network", "neighbours"] = Field("network", alias="decide_by")
    node_dropout: float = Field(0.3, ge=0, lt=1)
    # Additions to the paper.
    dropout: float = Field(0.3, ge=0, lt=1)  # on h
    # The fraction of nodes that a step trains without most ratings, or without attributes.
    cold_start_rate: UnitInterval = Field(0.1, alias="newcomers")
    # Added to D, so that a few ratings have less effect than many.
    degree_shrinkage: NonNegativeFloat = Field(5.0, alias="shrink")
    # Whether a step's target ratings are removed from the graph that predicts them.
    mask_targets: bool = Field(True, alias="hide_targets")
    # Whether W_r is added to the W of the next lower rating.
    use_ordinal_weights: bool = Field(True, alias="ordinal")
    epochs: Count = 120
    early_stopping_epochs: Count = 30
    batch_size: Count = 10**7  # every step encodes the whole graph, so the step count is fixed
    min_steps: Count = 8
    learning_rate: PositiveFloat = 0.01


class _Edges(NamedTuple):
    user: IntArray
    item: IntArray
    level: IntArray

    def select_edges(self, selection: IntArray | BoolArray) -> _Edges:
        return _Edges(self.user[selection], self.item[selection], self.level[selection])


class NodeEncoder(nn.Module):
    """The weights that encode either the users or the items."""

    def __init__(self, config: TWDConfig) -> None:
        super().__init__()
        self.config = config
        self.messages = nn.Parameter(torch.empty(0))  # [senders, R, hidden_dim] W_r
        self.dense = nn.Parameter(torch.empty(0))  # [R hidden_dim, embedding_dim] W
        self.attribute_embedding = AttributeEmbedding(config.attribute_dim)  # W_1 and b
        self.attribute_projection = nn.Linear(config.attribute_dim, config.embedding_dim)  # W_2

    def initialise_weights(
        self, sender_count: int, level_count: int, encoder: AttributeEncoder, attributes: IntArray
    ) -> None:
        config = self.config
        self.attribute_embedding.initialise_weights(encoder, attributes, std=0.1)
        messages = self.messages.new_empty(sender_count, level_count, config.hidden_dim)
        self.messages.data = messages.uniform_(-0.05, 0.05)
        dense = self.messages.new_empty(level_count * config.hidden_dim, config.embedding_dim)
        self.dense.data = nn.init.xavier_uniform_(dense)

    def encode_attributes(self, attributes: Tensor, gate: Tensor | float = 1.0) -> Tensor:
        """Return ReLU(x W_1 + b) W_2 for `attributes`, with the activations scaled by `gate`."""
        if self.training:  # simulate nodes that have no attributes
            is_kept = torch.rand(len(attributes), 1) >= self.config.cold_start_rate
            attributes = attributes * is_kept.to(attributes)
        activations = self.attribute_embedding(attributes).relu()
        encoded: Tensor = self.attribute_projection(activations * gate)
        return encoded


class TWDGNN(RatingPredictor, GradientModel):
    config: TWDConfig
    uses_attributes = True
    item_graph_embeddings: Tensor  # [d, M] h_i W

    paper_settings = MappingProxyType(
        {
            "width": 75,
            "hidden": 100,
            "bases": 2,
            "mode": "literal",
            "decide_by": "neighbours",
            "node_dropout": 0.6,
            "dropout": 0.0,
            "newcomers": 0.0,
            "shrink": 0.0,
            "hide_targets": False,
            "ordinal": False,
            "epochs": 1000,
            "patience": 50,
            "min_steps": 1,
            "learning_rate": 0.01,
            "schedule": "step",
        }
    )

    def __init__(self, config: TWDConfig) -> None:
        super().__init__(config)
        self.users = NodeEncoder(config)
        self.items = NodeEncoder(config)
        dim = config.embedding_dim
        self.bases = nn.Parameter(torch.empty(dim, config.basis_count * dim))
        self.basis_weights = nn.Parameter(torch.empty(0))  # [basis_count, R]
        self.register_buffer("item_graph_embeddings", torch.empty(0))

    # The network

    def _aggregate_messages(
        self,
        encoder: NodeEncoder,
        node_count: int,
        node: IntArray,
        sender: IntArray,
        level: IntArray,
    ) -> Tensor:
        """Return h W [node_count, d], from edges of a rating `level` from `sender` to `node`."""
        config = self.config
        sender_count, level_count, _ = encoder.messages.shape
        weights = np.ones(len(node))
        if self.training:
            degrees = np.bincount(node, minlength=node_count)[node]
            # Simulate cold start: some nodes receive only a few of their ratings.
            cold_start_degrees = _MAX_COLD_START_DEGREE * _sample_uniform(node_count) ** 2
            is_cold_start = _sample_uniform(node_count) < config.cold_start_rate
            max_degrees = np.where(is_cold_start, cold_start_degrees, np.inf)[node]
            is_kept = _sample_uniform(len(node)) * degrees < max_degrees
            node = node[is_kept]
            sender = sender[is_kept]
            level = level[is_kept]
            weights = dropout(torch.ones(sender_count), config.node_dropout).numpy()[sender]
        weights /= np.bincount(node, minlength=node_count)[node] + config.degree_shrinkage
        coordinates = node * level_count + level, sender * level_count + level
        shape = node_count * level_count, sender_count * level_count
        adjacency = csr_array((weights.astype(np.float32), coordinates), shape)
        messages = encoder.messages.cumsum(1) if config.use_ordinal_weights else encoder.messages
        h = (self.to_sparse_matrix(adjacency) @ messages.flatten(0, 1)).view(node_count, -1).relu()
        return dropout(h, config.dropout, self.training) @ encoder.dense

    def _compute_logits(
        self, z_users: Tensor, z_items: Tensor, user: IntArray, item: IntArray
    ) -> Tensor:
        """Return z_u E_r z_i [pairs, R] for each pair of the rows `user` and `item`."""
        projections = (z_users @ self.bases).index_select(0, self.to_tensor(user))
        projections = projections.view(len(user), -1, self.config.embedding_dim)
        z_item = z_items.index_select(0, self.to_tensor(item))
        return (projections * z_item[:, None]).sum(2) @ self.basis_weights

    def _quantise_ratings(self, ratings: Array) -> IntArray:
        """Return the index of the nearest rating level for each of `ratings`."""
        levels = self.tables["levels"]
        return np.searchsorted((levels[1:] + levels[:-1]) / 2, ratings)

    # The partition

    def _partition_ratings(
        self, ratings: Histories, genre_probabilities: Array
    ) -> tuple[Histories, Tensor]:
        """Return the `ratings` that the network receives, and each user's attribute gate [B, 1]."""
        mode = self.config.mode
        is_deferred = self._compute_regions(genre_probabilities, ratings) == DEFER
        deferred_counts = np.bincount(ratings.row, is_deferred, len(ratings))
        fractions = np.where(ratings.lengths, deferred_counts / np.maximum(ratings.lengths, 1), 1)
        gate = {"gate": fractions, "off": np.ones_like(fractions)}.get(mode, fractions > 0)
        inputs = ratings.select_events(is_deferred) if mode == "literal" else ratings
        return inputs, self.to_tensor(gate.astype(np.float32))[:, None]

    def _compute_regions(self, genre_probabilities: Array, pairs: Histories) -> IntArray:
        """Return the neighbours' decision for each of the (user, item) `pairs`."""
        genres = self.tables["genres"]
        probabilities = three_way.compute_pair_probabilities(genre_probabilities, genres, pairs)
        return self.config.select_decisions(probabilities)

    def _compute_genre_probabilities(self, ratings: Histories) -> Array:
        """Return p [B, G]. A user whose `ratings` are unchanged gets their stored row."""
        probabilities: Array = self.tables[stored_names.GENRE_PROBABILITIES][ratings.user]
        probabilities[ratings.lengths == 0] = np.nan
        changed_rows = _fold_ratings_into_items(ratings).find_changed_rows(
            self.tables["fingerprints"]
        )
        changed_rows = changed_rows[ratings.lengths[changed_rows] > 0]
        changed = ratings.select_rows(changed_rows)
        probabilities[changed_rows] = self._neighbour_index.compute_genre_probabilities(changed)
        return probabilities

    @cached_property
    def _neighbour_index(self) -> three_way.NeighbourIndex:
        return three_way.NeighbourIndex(self.config, self.tables)

    def _build_genre_mask(self, attributes: IntArray) -> BoolArray:
        """Return the genres [items, G] in `attributes`. The last is for items in no other."""
        has_genre = (attributes[:, :, None] == self.tables[stored_names.GENRE_INDICES]).any(1)
        return np.column_stack([has_genre, ~has_genre.any(1)])

    # Training

    def estimate_training_bytes(self, data: Dataset) -> int:
        level_count = len(_compute_rating_levels(data.rating))
        message_count = (data.user_count + data.item_count) * level_count
        return estimate_optimizer_bytes(message_count * self.config.hidden_dim)

    @torch.no_grad()
    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        config = self.config
        ratings = data.group_by_user().select_ratings()
        levels = _compute_rating_levels(ratings.rating)
        self.tables["levels"] = levels
        self.tables[stored_names.GENRE_INDICES] = _find_genre_indices(
            data.item_attribute_encoder, config.genre_attribute
        )
        self.tables["genres"] = self._build_genre_mask(data.item_attributes)
        self.store_rating_scale(ratings.rating, levels, data.rating_scale)
        self.tables |= three_way.NeighbourIndex.build_tables(config, self.tables, ratings)
        genre_probabilities = self._neighbour_index.compute_genre_probabilities(ratings)
        self.tables[stored_names.GENRE_PROBABILITIES] = genre_probabilities
        self.tables["fingerprints"] = _fold_ratings_into_items(ratings).compute_fingerprints()
        inputs, self._gate = self._partition_ratings(ratings, genre_probabilities)
        edges = _Edges(inputs.row, inputs.item, self._quantise_ratings(inputs.rating))
        # Sorted edges spare each step from sorting its sparse matrices.
        self._edges = edges.select_edges(np.lexsort((edges.item, edges.user)))
        self._user_attributes = self.to_tensor(data.user_attributes)
        self._item_attributes = self.to_tensor(data.item_attributes)

        self.users.initialise_weights(
            data.item_count, len(levels), data.user_attribute_encoder, data.user_attributes
        )
        self.items.initialise_weights(
            data.user_count, len(levels), data.item_attribute_encoder, data.item_attributes
        )
        for basis in self.bases.split(config.embedding_dim, dim=1):
            basis.copy_(nn.init.orthogonal_(torch.empty_like(basis)))
        basis_weights = self.basis_weights.new_empty(config.basis_count, len(levels))
        self.basis_weights.data = basis_weights.uniform_(-1, 1)

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        if self.config.mode == "neighbours":
            return np.arange(0)
        return sample_examples(self._edges.user, rng)

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        is_input = np.ones(len(self._edges.user), dtype=bool)
        is_input[examples] = not self.config.mask_targets
        user, item, level = self._edges.select_edges(is_input)
        user_count = len(self._user_attributes)
        item_count = len(self._item_attributes)
        z_users = self._aggregate_messages(self.users, user_count, user, item, level)
        z_items = self._aggregate_messages(self.items, item_count, item, user, level)
        z_users = z_users + self.users.encode_attributes(self._user_attributes, self._gate)
        z_items = z_items + self.items.encode_attributes(self._item_attributes)
        targets = self._edges.select_edges(examples)
        logits = self._compute_logits(z_users, z_items, targets.user, targets.item)
        return cross_entropy(logits, self.to_tensor(targets.level))

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        user, item, level = self._edges
        item_count = len(self._item_attributes)
        graph_embeddings = self._aggregate_messages(self.items, item_count, item, user, level)
        self.item_graph_embeddings = graph_embeddings.T.contiguous()
        attribute_embeddings = self.items.encode_attributes(self._item_attributes).T
        self.item_vectors = self.item_graph_embeddings + attribute_embeddings

    # Serving

    @torch.no_grad()
    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        zeros = self.bases.new_zeros(self.config.embedding_dim)
        self.item_graph_embeddings = pad_columns(self.item_graph_embeddings, items, zeros)
        self.item_vectors = pad_columns(self.item_vectors, items, zeros)
        columns = self.to_tensor(items)
        attribute_embeddings = self.items.encode_attributes(self.to_tensor(attributes)).T
        self.item_vectors[:, columns] = (
            self.item_graph_embeddings[:, columns] + attribute_embeddings
        )
        if new_item_count := self.item_vectors.shape[1] - len(self.tables["genres"]):
            self.tables["genres"] = np.pad(self.tables["genres"], ((0, new_item_count), (0, 0)))
        self.tables["genres"][items] = self._build_genre_mask(attributes)

    def encode_histories(self, histories: Histories) -> Tensor:
        return self._encode_users(histories, self._compute_genre_probabilities(histories))

    def _encode_users(self, ratings: Histories, genre_probabilities: Array) -> Tensor:
        inputs, gate = self._partition_ratings(ratings, genre_probabilities)
        inputs = inputs.select_events(inputs.item < len(self.users.messages))  # new items lack W_r
        level = self._quantise_ratings(inputs.rating)
        z = self._aggregate_messages(self.users, len(inputs), inputs.row, inputs.item, level)
        return z + self.users.encode_attributes(self.to_tensor(ratings.user_attributes), gate)

    def predict_ratings(self, histories: Histories, targets: Histories) -> Ratings:
        config = self.config
        levels = self.tables["levels"]
        genre_probabilities = self._compute_genre_probabilities(histories)
        z_users = self._encode_users(histories, genre_probabilities)
        z_items = self.item_vectors.T
        probabilities = np.empty((len(targets.item), len(levels)))
        for pairs in iterate_batches(np.arange(len(probabilities)), _PAIR_BATCH_SIZE):
            logits = self._compute_logits(z_users, z_items, targets.row[pairs], targets.item[pairs])
            probabilities[pairs] = logits.softmax(1).cpu().numpy()
        values = probabilities @ levels
        regions = self._compute_regions(genre_probabilities, targets)
        if config.mode in ("literal", "neighbours"):
            means = self._neighbour_index.compute_neighbour_means(histories, targets)
            user_means = self.compute_mean_ratings(histories)[targets.row]
            means = np.where(np.isnan(means), user_means, means)
            values = np.where((regions == DEFER) & (config.mode == "literal"), values, means)
        if len(levels) == 1:  # constant ratings carry no information
            return Ratings(values, np.full(len(values), DEFER))
        if config.decision_source == "neighbours" or config.mode == "neighbours":
            return Ratings(values, regions)
        positive_probabilities = probabilities @ (levels >= self.positive_threshold)
        return Ratings(values, config.select_decisions(positive_probabilities))


def _sample_uniform(count: int) -> Array:
    return torch.rand(count).numpy()


def _fold_ratings_into_items(ratings: Histories) -> Histories:
    """Combine each item and rating in `ratings`, so that fingerprints detect a changed rating."""
    rating_codes = np.round(ratings.rating * 10).astype(np.int64) % 1009
    return replace(ratings, item=ratings.item * 1009 + rating_codes)


def _compute_rating_levels(ratings: Array) -> Array:
    """Return the distinct `ratings`, or evenly spaced quantiles if there are too many."""
    if len(levels := np.unique(ratings)) <= _MAX_LEVEL_COUNT:
        return levels
    quantiles = (np.arange(_MAX_LEVEL_COUNT) + 0.5) / _MAX_LEVEL_COUNT
    return np.unique(np.quantile(ratings, quantiles, method="nearest"))


def _find_genre_indices(encoder: AttributeEncoder, attribute: str | None) -> IntArray:
    """Return `encoder`'s indices of the values of `attribute`, or of a default genre attribute."""
    names = _GENRE_ATTRIBUTES if attribute is None else [attribute]
    indices: list[int] = next(filter(None, map(encoder.get_value_indices, names)), [])
    return np.array(indices[:_MAX_GENRE_COUNT], dtype=np.int64)

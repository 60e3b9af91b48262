"""A-CoupledCF: a network over the couplings of user and item attributes, and over their ids.

    a = sigmoid(W v + b) * v,  v = softplus(Linear(x))     attention, for users and for items
    h = ReLU(Conv(C)),  C[p, q] = g(a_u[p], a_i[q])        the coupled attributes
    z = ReLU(Linear(p_u * q_i))                            DeepCF, on the id embeddings
    y = sigmoid(w (h || z) + b)

The vector of a user or an item is its id embedding, concatenated with its a.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, softplus

from domain.arrays import IntArray, iterate_batches
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import sample_examples
from models.base import losses
from models.base.attribute_layer import AttributeEmbedding
from models.base.scorer import (
    Count,
    Dimension,
    GradientModel,
    LoopConfig,
    estimate_optimizer_bytes,
    pad_columns,
)
from models.ops import graph
from models.ops.sparse import compute_singular_vectors

COUPLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "circuit": lambda a, b: (a * (1 + a * a).rsqrt()) * (b * (1 + b * b).rsqrt()),
    "harmonic": lambda a, b: 2 * a * b / (a * a + b * b + 1e-8),
    "product": torch.mul,
}

_ATTRIBUTE_DIM = 8  # C is 8 by 8
_FILTER_COUNT = 8
_PAIR_BATCH_SIZE = 2**14
_FOLD_IN_POSITIVE_COUNT = 256  # the most recent ones
_FOLD_IN_NEGATIVE_COUNT = 256
_FOLD_IN_STEP_COUNT = 4


class ACoupledConfig(LoopConfig, frozen=True):
    embedding_dim: Dimension = 64
    hidden_dim: Dimension = 32  # of z
    coupling: Literal["circuit", "harmonic", "product"] = "circuit"  # g
    # CoupledCF's architecture: two convolutions, and a hidden layer before the output.
    use_coupledcf_layers: bool = Field(False, alias="larger")
    # The paper's ablations.
    use_attributes: bool = Field(True, alias="attributes")
    use_attention: bool = Field(True, alias="attention")
    use_deep_cf: bool = Field(True, alias="deep_cf")
    # Training.
    use_svd_initialisation: bool = Field(True, alias="factorised_start")
    negatives_per_positive: int = Field(4, ge=1, le=100, alias="negatives_per_like")
    id_dropout: float = Field(0.04, ge=0, lt=1)  # simulates cold start, to train the attributes
    dropout: float = Field(0.05, ge=0, lt=1)  # on p
    l2_penalty: NonNegativeFloat = 1.2  # divided by the number of positives
    drift_penalty: NonNegativeFloat = Field(0.1, alias="anchor")
    epochs: Count = 13
    early_stopping_epochs: Count = 6
    batch_size: Count = 2048
    min_steps: Count = 32
    learning_rate: PositiveFloat = 0.01


class _ItemProfiles(NamedTuple):
    """The item vectors, with their attribute parts deduplicated into profiles."""

    id_embeddings: Tensor
    profiles: Tensor
    profile_index: Tensor  # [M]


class CouplingTower(nn.Module):
    """The id embeddings and attribute layers of either the users or the items."""

    def __init__(self, config: ACoupledConfig) -> None:
        super().__init__()
        self.ids = nn.Parameter(torch.empty(0))
        self.attribute_embedding = AttributeEmbedding(_ATTRIBUTE_DIM)
        self.attention = nn.Linear(_ATTRIBUTE_DIM, _ATTRIBUTE_DIM) if config.use_attention else None

    def encode_attributes(self, attributes: Tensor) -> Tensor:
        """Return a for the encoded `attributes`."""
        v = softplus(self.attribute_embedding(attributes))
        return self.attention(v).sigmoid() * v if self.attention else v

    def forward(self, rows: Tensor, attributes: Tensor) -> Tensor:
        """Return the vectors of `rows`. Row `len(ids) + i` is row i with the mean id embedding."""
        indices = rows % len(self.ids)
        ids = self.ids.index_select(0, indices).where((rows == indices)[:, None], self.ids.mean(0))
        return torch.cat([ids, self.encode_attributes(attributes[indices])], dim=1)


class _Convolutions(nn.Module):
    """Maps C to its input to the output layer. With one convolution, that is the scalar w h."""

    def __init__(self, use_coupledcf_layers: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, _FILTER_COUNT, 3, bias=False)
        self.bias = nn.Parameter(torch.zeros(_FILTER_COUNT))
        self.second = None
        self.out = nn.Linear(_FILTER_COUNT * (_ATTRIBUTE_DIM - 2) ** 2, 1, bias=False)
        if use_coupledcf_layers:
            self.second = nn.Sequential(
                nn.BatchNorm2d(_FILTER_COUNT),
                nn.ReLU(),
                nn.Conv2d(_FILTER_COUNT, _FILTER_COUNT, 3),
                nn.BatchNorm2d(_FILTER_COUNT),
                nn.ReLU(),
                nn.Flatten(),
            )
            self.out = nn.Linear(_FILTER_COUNT * (_ATTRIBUTE_DIM - 4) ** 2 + _ATTRIBUTE_DIM**2, 16)

    def forward(self, couplings: Tensor) -> Tensor:
        """Apply the convolutions to `couplings` [pairs, 64], the flattened matrices C."""
        # A convolution is linear. On inputs this small, it is faster as a matrix product.
        identity = torch.eye(_ATTRIBUTE_DIM**2, device=couplings.device)
        matrix = self.first(identity.view(-1, 1, _ATTRIBUTE_DIM, _ATTRIBUTE_DIM)).flatten(1)
        output_size = _ATTRIBUTE_DIM - 2
        h = torch.addmm(self.bias.repeat_interleave(output_size**2), couplings, matrix)
        if self.second is None:
            return (h.relu_() @ self.out.weight[0])[:, None]
        h = self.second(h.view(len(couplings), _FILTER_COUNT, output_size, output_size))
        return torch.relu(self.out(torch.cat([h, couplings], dim=1)))


class ACoupledCF(GradientModel):
    config: ACoupledConfig
    uses_attributes = True
    fold_in_negatives: Tensor  # a fixed sample of items
    mean_user: Tensor
    precision: Tensor  # the inverse covariance of the users' id embeddings

    paper_settings = MappingProxyType(
        {
            "width": 32,
            "factorised_start": False,
            "id_dropout": 0.0,
            "dropout": 0.0,
            "prior": 0.0,
            "anchor": 0.0,
            "epochs": 30,
            "patience": 5,
            "batch_size": 256,
            "min_steps": 1,
            "learning_rate": 1e-3,
            "schedule": "step",
        }
    )

    def __init__(self, config: ACoupledConfig) -> None:
        super().__init__(config)
        self.users = CouplingTower(config)
        self.items = CouplingTower(config)
        self.convolutions = _Convolutions(config.use_coupledcf_layers)
        self.deep_cf = nn.Linear(config.embedding_dim, config.hidden_dim)
        input_dim = config.hidden_dim + self.convolutions.out.out_features
        self.output: nn.Module = (
            nn.Sequential(nn.Linear(input_dim, 64), nn.ReLU(), nn.Linear(64, 1))
            if config.use_coupledcf_layers
            else nn.Linear(input_dim, 1)
        )
        for name in ("fold_in_negatives", "mean_user", "precision"):
            self.register_buffer(name, torch.empty(0))
        self._item_profiles: _ItemProfiles | None = None

    # The forward pass

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the logits [B, C] of the vectors `users` [B, 1, .] and `items` [B, C, .]."""
        p, a_user = self._split_vectors(users)
        q, a_item = self._split_vectors(items)
        p = dropout(p, self.config.dropout, self.training)
        return self._compute_logits(p, q, self._couple_attributes(a_user, a_item))

    def _couple_attributes(self, a_user: Tensor, a_item: Tensor) -> Tensor:
        if not self.config.use_attributes:
            pair_shape = torch.broadcast_shapes(a_user.shape, a_item.shape)[:-1]
            return a_user.new_zeros(*pair_shape, self.convolutions.out.out_features)
        couplings = COUPLINGS[self.config.coupling](a_user[..., :, None], a_item[..., None, :])
        h: Tensor = self.convolutions(couplings.reshape(-1, _ATTRIBUTE_DIM**2))
        return h.view(*couplings.shape[:2], -1)

    def _compute_logits(self, p: Tensor, q: Tensor, coupled: Tensor) -> Tensor:
        z = self.deep_cf(p * q).relu_()
        z = z if self.config.use_deep_cf else 0 * z
        logits: Tensor = self.output(torch.cat([coupled, z], dim=-1))
        return logits.squeeze(-1)

    def _split_vectors(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        ids, attributes = vectors.split([self.config.embedding_dim, _ATTRIBUTE_DIM], dim=-1)
        return ids, attributes

    # Training

    def estimate_training_bytes(self, data: Dataset) -> int:
        row_count = data.user_count + data.item_count
        return estimate_optimizer_bytes(row_count * self.config.embedding_dim)

    @torch.no_grad()
    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        positives = data.group_by_user().select_positives()
        self._interactions = graph.build_binary_matrix(positives, data.item_count)
        self._positives = self._interactions.tocoo()
        self._user_attributes = self.to_tensor(data.user_attributes)
        self._item_attributes = self.to_tensor(data.item_attributes)
        self.tables["fingerprints"] = positives.compute_fingerprints()
        negatives = rng.permutation(data.item_count)[:_FOLD_IN_NEGATIVE_COUNT]
        self.fold_in_negatives = self.to_tensor(negatives)
        self.users.attribute_embedding.initialise_weights(
            data.user_attribute_encoder, data.user_attributes, std=1
        )
        self.items.attribute_embedding.initialise_weights(
            data.item_attribute_encoder, data.item_attributes, std=1
        )
        dim = self.config.embedding_dim
        for tower, row_count in ((self.users, data.user_count), (self.items, data.item_count)):
            tower.ids.data = tower.ids.new_empty(row_count, dim).normal_(std=0.01)
        if self.config.use_svd_initialisation:
            self._initialise_from_svd()
        self._initial_deep_cf_weights = self._get_deep_cf_weights()

    def _initialise_from_svd(self) -> None:
        """Start as a matrix factorisation: ids are singular vectors, and z sums columns of p q."""
        config = self.config
        interactions = self.to_sparse_matrix(self._interactions)
        singular_vectors = compute_singular_vectors(interactions, config.embedding_dim)
        for tower, vectors in zip((self.users, self.items), singular_vectors, strict=True):
            tower.ids[:, : vectors.shape[1]] += vectors
        columns = torch.arange(config.embedding_dim)
        self.deep_cf.weight.mul_(0.1)[columns % config.hidden_dim, columns] += 1
        self.deep_cf.bias.fill_(1)
        if isinstance(self.output, nn.Linear):
            self.output.weight.fill_(1)
            self.output.bias.fill_(-config.hidden_dim - np.log(config.negatives_per_positive))

    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        return sample_examples(self._positives.row, rng)

    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        config = self.config
        users, positives = (index[examples].astype(np.int64) for index in self._positives.coords)
        negatives = losses.sample_unobserved_items(
            self._interactions, users.repeat(config.negatives_per_positive), rng
        )
        items = np.column_stack([positives, negatives.reshape(len(users), -1)])

        def encode_rows(tower: CouplingTower, attributes: Tensor, rows: IntArray) -> Tensor:
            rows = rows + len(attributes) * (rng.random(rows.shape) < config.id_dropout)
            distinct_rows, inverse = self.to_tensor(rows.ravel()).unique(return_inverse=True)
            vectors: Tensor = tower(distinct_rows, attributes).index_select(0, inverse)
            return vectors.view(*rows.shape, -1)

        user_vectors = encode_rows(self.users, self._user_attributes, users[:, None])
        item_vectors = encode_rows(self.items, self._item_attributes, items)
        logits = self(user_vectors, item_vectors)
        labels = torch.zeros_like(logits)
        labels[:, 0] = 1
        return binary_cross_entropy_with_logits(logits, labels) + self._compute_penalty()

    def _compute_penalty(self) -> Tensor:
        """Return L2 on the embeddings, and on DeepCF's drift, which could otherwise cancel it."""
        tables = (
            self.users.ids,
            self.items.ids,
            self.users.attribute_embedding.weight,
            self.items.attribute_embedding.weight,
        )
        squared_norm = sum(table.square().sum() for table in tables) / (2 * self._positives.nnz)
        drift = (self._get_deep_cf_weights() - self._initial_deep_cf_weights).square().sum()
        return self.config.l2_penalty * squared_norm + self.config.drift_penalty * drift

    def _get_deep_cf_weights(self) -> Tensor:
        output_weights = next(self.output.parameters())[:, -self.config.hidden_dim :]
        return torch.cat([self.deep_cf.weight.flatten(), output_weights.flatten()])

    @torch.no_grad()
    def refresh_serving_state(self) -> None:
        a_item = self.items.encode_attributes(self._item_attributes)
        self.item_vectors = torch.cat([self.items.ids.T, a_item.T])
        self.mean_user = self.users.ids.mean(0)
        covariance = self.users.ids.T.cov(correction=0).reshape(-1, self.config.embedding_dim)
        ridge = 0.05 * covariance.diagonal().mean() + 1e-6  # with few users, it is singular
        identity = torch.eye(len(covariance), device=covariance.device)
        self.precision = (covariance + ridge * identity).inverse()
        self._item_profiles = None

    # Serving

    @torch.no_grad()
    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        cold_start_vector = nn.functional.pad(self.items.ids.mean(0), (0, _ATTRIBUTE_DIM))
        self.item_vectors = pad_columns(self.item_vectors, items, cold_start_vector)
        a_item = self.items.encode_attributes(self.to_tensor(attributes))
        self.item_vectors[-_ATTRIBUTE_DIM:, self.to_tensor(items)] = a_item.T
        self._item_profiles = None
        self._item_norms = None

    def encode_histories(self, histories: Histories) -> Tensor:
        a_user = self.users.encode_attributes(self.to_tensor(histories.user_attributes))
        is_trained = self.to_tensor((histories.user >= 0) & (histories.lengths > 0))[:, None]
        p = self.users.ids[self.to_tensor(histories.user)].where(is_trained, self.mean_user)
        changed_rows = histories.find_changed_rows(self.tables["fingerprints"])
        changed_rows = changed_rows[histories.lengths[changed_rows] > 0]
        batch_size = _PAIR_BATCH_SIZE // (_FOLD_IN_POSITIVE_COUNT + _FOLD_IN_NEGATIVE_COUNT)
        for batch in iterate_batches(changed_rows, batch_size):
            rows = self.to_tensor(batch)
            p[rows] = self._fold_in(histories.select_rows(batch), p[rows], a_user[rows])
        return torch.cat([p, a_user], dim=1)

    def _fold_in(self, histories: Histories, initial_p: Tensor, a_user: Tensor) -> Tensor:
        """Fit only the id embeddings for `histories`, near `initial_p`, by Newton's method."""
        recent = histories.deduplicate_items().select_latest(_FOLD_IN_POSITIVE_COUNT)
        positives, is_positive = map(self.to_tensor, recent.to_padded_matrix())
        negatives = self.fold_in_negatives
        user_items = graph.build_binary_matrix(histories, self.item_vectors.shape[1])
        is_negative = self.to_tensor(user_items[:, negatives.cpu().numpy()].toarray() == 0)
        negative_totals = self.config.negatives_per_positive * is_positive.sum(1)
        negative_weights = negative_totals / is_negative.sum(1).clamp(min=1)
        weights = torch.cat([is_positive, is_negative * negative_weights[:, None]], dim=1)
        labels = nn.functional.pad(is_positive.float(), (0, len(negatives)))
        items = torch.cat([positives, negatives.expand(len(positives), -1)], dim=1)
        q, a_item = self._split_vectors(self.item_vectors.T[items])
        coupled = self._couple_attributes(a_user[:, None], a_item)
        p = initial_p
        for _ in range(_FOLD_IN_STEP_COUNT):
            y, jacobian = self._compute_jacobian(p, q, coupled)
            gradient = ((weights * (y - labels))[:, None] @ jacobian).squeeze(1)
            hessian = (jacobian * (weights * y * (1 - y))[..., None]).mT @ jacobian
            gradient += (p - initial_p) @ self.precision
            p = p - torch.linalg.solve(hessian + self.precision, gradient)
        return p

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _compute_jacobian(self, p: Tensor, q: Tensor, coupled: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's y, and the gradient of its logit with respect to `p`."""
        p = p[:, None].expand_as(q).clone().requires_grad_()
        logits = self._compute_logits(p, q.clone(), coupled)
        return logits.detach().sigmoid(), torch.autograd.grad(logits.sum(), p)[0]

    def compute_scores(self, encoded: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Return logits. Without `candidates`, each distinct attribute profile is coupled once."""
        scores = []
        if candidates is not None:
            batch_size = 1 + _PAIR_BATCH_SIZE // candidates.shape[1]
            batches = zip(encoded.split(batch_size), candidates.split(batch_size), strict=True)
            for users, items in batches:
                scores.append(self(users[:, None], self.item_vectors.T[items]))
            return torch.cat(scores)
        if self._item_profiles is None:
            self._item_profiles = self._build_item_profiles()
        q, profiles, profile_index = self._item_profiles
        for users in encoded.split(1 + _PAIR_BATCH_SIZE // len(q)):
            p, a_user = self._split_vectors(users[:, None])
            coupled = [
                self._couple_attributes(a_user, batch[None])
                for batch in profiles.split(_PAIR_BATCH_SIZE)
            ]
            scores.append(self._compute_logits(p, q, torch.cat(coupled, dim=1)[:, profile_index]))
        return torch.cat(scores)

    def _build_item_profiles(self) -> _ItemProfiles:
        q, a_item = self._split_vectors(self.item_vectors.T)
        # Rows sort fastest as raw bytes.
        rows = a_item.contiguous().cpu().numpy().view(f"V{4 * _ATTRIBUTE_DIM}").ravel()
        _, first_items, profile_index = np.unique(rows, return_index=True, return_inverse=True)
        return _ItemProfiles(
            id_embeddings=q.contiguous(),
            profiles=a_item[self.to_tensor(first_items)],
            profile_index=self.to_tensor(profile_index),
        )

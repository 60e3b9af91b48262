"""The interfaces of a model: `Scorer` for the engine, and `Trainable` for the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from domain.arrays import Array, IntArray
from domain.dataset import Dataset
from domain.histories import Histories
from models.base.ann_index import ItemIndex
from models.base.serializable import Serializable
from models.ops.sparse import Csr, SparseMatrix
from models.ops.topk import Exclusions, TopK, select_top_columns
from models.stored_names import get_setting_key

Count = Annotated[int, Field(ge=1, le=10**7)]
Dimension = Annotated[int, Field(ge=1, le=2048)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Config(
    BaseModel,
    frozen=True,
    extra="forbid",
    allow_inf_nan=False,
    alias_generator=get_setting_key,
    validate_by_name=True,
    serialize_by_alias=True,
):
    """A model's hyperparameters. Each field's alias is its `--set` and manifest key."""

    derived_fields: ClassVar[tuple[str, ...]] = ()  # Set by training, and stored with the others.

    @classmethod
    def get_setting_keys(cls) -> set[str]:
        """Return the keys that a user may pass to `--set`."""
        fields = cls.model_fields.items()
        return {field.alias or name for name, field in fields if name not in cls.derived_fields}


class LoopConfig(Config, frozen=True):
    """The hyperparameters of the shared training loop."""

    epochs: Count
    early_stopping_epochs: Count  # Epochs without a higher validation score before training stops.
    batch_size: Count
    min_steps: Count  # Batches shrink until an epoch has this many, so that small logs converge.
    learning_rate: PositiveFloat
    schedule: Literal["linear", "step"] = "linear"  # To zero, or by `decay` every third epoch.
    decay: float = Field(1.0, gt=0, le=1)
    weight_decay: NonNegativeFloat = 0.0
    max_steps: ClassVar[int] = 1000

    def compute_step_count(self, example_count: int) -> int:
        """Return the number of optimizer steps in an epoch of `example_count` examples.

        A step updates whole tables, so a step count proportional to the log would make training
        quadratic. `max_steps` therefore overrides `batch_size`, unless that was set explicitly.
        """
        step_count = math.ceil(example_count / self.batch_size)
        if "batch_size" not in self.model_fields_set:
            step_count = min(step_count, self.max_steps)
        return min(max(step_count, self.min_steps), example_count)


class Scorer(Serializable, ABC):
    """Scores items, by default as the dot product of a history's vector with each item's vector.

    The histories that it receives contain only known items, filtered by `select_events`. None is
    empty, unless the scorer uses attributes and the user has some.
    """

    is_personalised: ClassVar[bool] = True
    uses_attributes: ClassVar[bool] = False
    scores_all_items: ClassVar[bool] = True  # In `select_top_k`, unless there is an ANN index.
    is_indexable: ClassVar[bool] = False  # `compute_scores` is a dot product with fixed vectors.
    item_vectors: Tensor  # [d, M]: one column per item is the fastest layout to multiply.

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("item_vectors", torch.empty(0))
        self.index = ItemIndex()
        self._item_norms: Tensor | None = None  # A cache, which `update_items` must reset.

    @property
    def gradient_model(self) -> GradientModel | None:
        """The model that the training loop must fit after `initialise_state`, if any."""
        return None

    def estimate_training_bytes(self, data: Dataset) -> int:
        """Return a lower bound on the memory for training on `data`, or 0 if it is negligible."""
        return 0

    @abstractmethod
    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        """Compute from `data` the state that needs no gradient: counts, graphs, initial weights."""

    def select_events(self, histories: Histories) -> Histories:
        """Return the events of `histories` that the scorer uses."""
        return histories.select_positives()

    @abstractmethod
    def encode_histories(self, histories: Histories) -> Tensor:
        """Return one vector for each of `histories`: [B, d]."""

    def compute_scores(self, encoded: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Return the scores of `candidates` [B, C], or of all items if `candidates` is None."""
        if candidates is None:
            return encoded @ self.item_vectors
        return torch.einsum("bd,dbc->bc", encoded, self.item_vectors[:, candidates])

    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        """Apply the encoded `attributes` of `items`. An index past the last adds a new item."""

    def get_item_embeddings(self) -> Array | None:
        """Return the item vectors [M, d], or None if the model has none to export."""
        return self.item_vectors.T.cpu().numpy()

    def compute_similarity(self, anchors: Histories) -> Tensor:
        """Return the mean cosine of each row of `anchors` with every item: [B, M]."""
        vectors = nn.functional.normalize(self.item_vectors.T[self.to_tensor(anchors.item)])
        means = torch.segment_reduce(vectors, "mean", offsets=self.to_tensor(anchors.offsets))
        if self._item_norms is None:
            self._item_norms = self.item_vectors.square().sum(0).sqrt().clamp(min=1e-12)
        return (means @ self.item_vectors).div_(self._item_norms)

    @property
    def compares_all_items(self) -> bool:
        """Whether `find_similar_items` computes a similarity for every item."""
        return True

    def find_similar_items(
        self, anchors: Histories, k: int, exclusions: Exclusions, popularity: Tensor
    ) -> TopK:
        """Return the `k` items most similar to `anchors`. Those of zero `popularity` score -1."""
        if self.is_personalised:
            scores = self.compute_similarity(anchors)
        else:
            scores = popularity.repeat(len(anchors), 1)
        return self.select_top_scores(scores.masked_fill_(popularity == 0, -1), k, exclusions)

    @property
    def uses_index(self) -> bool:
        return self.index.is_usable and not self.item_vectors.is_cuda  # A GPU is faster without.

    def select_top_k(self, histories: Histories, k: int, exclusions: Exclusions) -> TopK:
        """Return the `k` highest-scoring items outside `exclusions` for each of `histories`."""
        encoded = self.encode_histories(histories)
        if not self.uses_index:
            return self.select_top_scores(self.compute_scores(encoded), k, exclusions)
        items, scores = self.index.search_items(encoded.numpy(), k, exclusions)
        excluded_rows, excluded_items = exclusions.pairs
        for row in np.flatnonzero(items[:, -1] < 0):  # The index found too few eligible items.
            row_items = excluded_items[excluded_rows == row]
            row_exclusions = exclusions._replace(pairs=(np.zeros_like(row_items), row_items))
            row_scores = self.compute_scores(encoded[[row]])
            items[[row]], scores[[row]] = self.select_top_scores(row_scores, k, row_exclusions)
        return items, scores

    def score_candidates(self, histories: Histories, candidates: IntArray) -> Array:
        """Return the scores [B, C] that `select_top_k` would give `candidates`."""
        encoded = self.encode_histories(histories)
        return self.compute_scores(encoded, self.to_tensor(candidates)).cpu().numpy()

    def select_top_scores(self, scores: Tensor, k: int, exclusions: Exclusions) -> TopK:
        """Return the top `k` items of each row of `scores`. Items in `exclusions` come last."""
        if len(exclusions.unavailable_items):
            scores.index_fill_(1, self.to_tensor(exclusions.unavailable_items), -torch.inf)
        excluded_rows, excluded_items = exclusions.pairs
        scores[self.to_tensor(excluded_rows), self.to_tensor(excluded_items)] = -torch.inf
        items = select_top_columns(scores, k)
        return items.cpu().numpy(), scores.gather(1, items).cpu().numpy()

    def to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.item_vectors.device)

    def to_sparse_matrix(self, matrix: Csr) -> SparseMatrix:
        return SparseMatrix(matrix, self.item_vectors.device)


class Trainable(nn.Module, ABC):
    """A module that the training loop fits by gradient descent."""

    config: LoopConfig

    @abstractmethod
    def start_epoch(self, epoch: int, rng: np.random.Generator) -> IntArray:
        """Return the indices of the examples of `epoch`, as `compute_loss` expects them."""

    @abstractmethod
    def compute_loss(self, examples: IntArray, rng: np.random.Generator) -> Tensor:
        """Return the mean loss of one batch of `examples`."""

    @abstractmethod
    def refresh_serving_state(self) -> None:
        """Recompute the state that serving reads from the current weights."""


class GradientModel(Scorer, Trainable):
    """A scorer that is fitted by the training loop."""

    config: LoopConfig
    paper_settings: ClassVar[Mapping[str, Any]]  # By `--set` key, for `--preset paper`.

    @property
    def gradient_model(self) -> GradientModel:
        return self


def estimate_optimizer_bytes(weight_count: int) -> int:
    """Return the bytes of the weights, their gradient, Adam's state and a step's temporaries."""
    return 4 * weight_count * 8


def pad_columns(matrix: Tensor, columns: IntArray, filler: Tensor) -> Tensor:
    """Return `matrix`, extended with copies of `filler` until it includes all of `columns`."""
    missing_count = int(columns.max(initial=-1)) + 1 - matrix.shape[1]
    if missing_count <= 0:
        return matrix
    return torch.cat([matrix, filler[:, None].expand(-1, missing_count)], 1)

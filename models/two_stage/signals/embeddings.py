"""Signals from item embeddings, and the truncated SVD of the interaction matrix."""

from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from domain.arrays import Array, IntArray
from models import stored_names
from models.cost import FitCost
from models.ops import kernels
from models.ops.item_tables import scale_matrix
from models.ops.sparse import SparseMatrix, compute_right_singular_vectors, extend_singular_vectors
from models.two_stage.signals.base import Signal, Tier, TrainingMatrices
from models.two_stage.signals.context import HistoryContext

Span = tuple[int, int, int]  # The index of a query vector, and the start and stop of its axes.

_BAND_EDGES = (0, 1 / 8, 1 / 4, 1 / 2, 1)  # As fractions of the rank.
_ROW_BATCH_SIZE = 2**16
_MAX_FACTORISED_ITEM_COUNT = 100_000  # The other items are folded in from their users.


class EmbeddingSignal(Signal):
    """Cosines of a candidate's vector with weighted sums of a history's item vectors."""

    def store_vectors(self, vectors: Tensor) -> None:
        """Store `vectors` [M, d] as int8, which keeps the table in the processor's cache."""
        batches = [_quantise_vectors(batch.float()) for batch in vectors.split(_ROW_BATCH_SIZE)]
        keys = ("vectors", "scales", stored_names.VECTOR_NORMS)
        for key, tensors in zip(keys, zip(*batches, strict=True), strict=True):
            self.tables[key] = torch.cat(tensors).contiguous().cpu().numpy()

    def compute_history_vectors(self, context: HistoryContext) -> Array:
        """Return the unit-length sum of each history's vectors, for each weighting: [B, W, d]."""
        offsets, items, weights = context.weighted_items
        queries = offsets, items, weights * self.tables["scales"][items]
        return kernels.compute_unit_sums(queries, self.tables["vectors"])

    def compute_cosine_features(
        self, queries: Array, spans: list[Span], candidates: IntArray
    ) -> Array:
        """Return one cosine with `queries` for each of `spans`, then the candidates' norms."""
        cosines = kernels.compute_candidate_dot_products(
            queries, self.tables["vectors"], np.array(spans), candidates
        )
        cosines *= self.tables["scales"][candidates]
        return np.concatenate([cosines, self.tables[stored_names.VECTOR_NORMS][candidates][None]])


def _quantise_vectors(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `vectors` as int8, the factors that give those unit length, and the original norms."""
    rounded = (vectors * (127 / vectors.abs().amax(1, keepdim=True).clamp(min=1e-9))).round()
    return rounded.to(torch.int8), 1 / rounded.norm(dim=1).clamp(min=1), vectors.norm(dim=1)


class TruncatedSVD(EmbeddingSignal):
    """Cosines in bands of the leading singular vectors, so the ranker learns a spectral filter."""

    name = "spectrum"
    tier: ClassVar[Tier] = "core"
    fit_cost = FitCost(0.05, per_million_events=1, per_million_items=50, per_million_histories=12)
    request_microseconds = 15
    prior_weight = 0.1
    damping: ClassVar[float] = 0.25  # Each interaction is divided by both degrees to this power.
    rank: ClassVar[int] = 256

    @property
    def feature_names(self) -> list[str]:
        bands = [f"cosine_band_{band}" for band in range(1, len(_BAND_EDGES))]
        cosines = [f"cosine_{weighting}" for weighting in self.profile.weighting_names[1:]]
        return [*bands, *cosines, "norm"]

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        damped = scale_matrix(
            matrices.user_items,
            matrices.user_degrees**-self.damping,
            matrices.item_degrees**-self.damping,
        )
        matrix = SparseMatrix(damped, torch.device("cpu"))
        submatrix = matrix
        if matrices.data.item_count > _MAX_FACTORISED_ITEM_COUNT:
            items_by_degree = np.argsort(-matrices.item_degrees, kind="stable")
            top_items = np.sort(items_by_degree[:_MAX_FACTORISED_ITEM_COUNT])
            submatrix = SparseMatrix(damped[:, top_items], matrix.device)
        rank = min(self.rank, 1 + min(damped.shape) // 4)
        vectors, values = compute_right_singular_vectors(
            submatrix, rank, oversampling=32, iteration_count=4
        )
        if submatrix is matrix:
            self.store_vectors(vectors * values.sqrt())
        else:
            scaled_vectors = vectors * values.clamp(min=1e-3) ** -1.5
            self.store_vectors(extend_singular_vectors(matrix, submatrix, scaled_vectors))

    @cached_property
    def _band_spans(self) -> list[Span]:
        edges = (round(fraction * self.tables["vectors"].shape[1]) for fraction in _BAND_EDGES)
        return [(0, start, stop) for start, stop in pairwise(edges)]

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        queries = self.compute_history_vectors(context)
        _, weighting_count, dimension = queries.shape
        full_spans = [(weighting, 0, dimension) for weighting in range(1, weighting_count)]
        return self.compute_cosine_features(queries, self._band_spans + full_spans, candidates)


class LongTailSVD(TruncatedSVD):
    """A truncated SVD with a higher rank and stronger damping, which resolves unpopular items."""

    name = "niches"
    tier = "standard"
    fit_cost = FitCost(0.05, per_million_events=2, per_million_items=100, per_million_histories=20)
    request_microseconds = 25
    damping = 0.5
    rank = 512

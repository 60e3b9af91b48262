"""The two-stage model: sources retrieve candidates, signals compute features, a ranker scores."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import ClassVar, Self, cast

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from domain.arrays import Array, IntArray
from domain.dataset import Dataset
from domain.histories import Histories
from domain.influence import compute_log_time
from models import stored_names
from models.base.scorer import Scorer
from models.baselines.popular import compute_popularity
from models.errors import TrainingSpecError
from models.ops import item_tables, kernels
from models.ops.topk import Exclusions, TopK, select_top_candidates
from models.two_stage.cooldown import RepurchaseCooldown
from models.two_stage.ranker import Ranker, RankerConfig
from models.two_stage.registry import SIGNALS, SOURCES, find_signals, find_sources
from models.two_stage.retrieval import ItemToItemSource, PopularitySource, merge_candidates
from models.two_stage.signals.base import Signal, TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext
from models.two_stage.signals.embeddings import TruncatedSVD
from models.two_stage.signals.sparse_ease import SparseEASE

_EMBEDDING_DIM = 128
_COOLDOWN_PENALTY = 20.0  # Subtracted from the score of an item in its repurchase cooldown.
_MAX_COMPARED_ITEM_COUNT = 100_000  # In a larger catalogue, similar items are retrieved first.
_SIMILARITY_CANDIDATE_COUNT = 1000


class TwoStageConfig(RankerConfig, frozen=True):
    candidate_count: int = Field(128, ge=64, le=1000)  # The items that the ranker scores.
    derived_fields: ClassVar = ("signals", "sources", "profile")
    signals: tuple[str, ...] = tuple(find_signals(DataProfile(), "core"))
    sources: tuple[str, ...] = Field((), exclude_if=operator.not_)  # Empty for the default ones.
    profile: DataProfile = DataProfile()

    @property
    def source_names(self) -> tuple[str, ...]:
        return self.sources or _get_default_sources(self.profile)

    def select_components(self, profile: DataProfile, signal_names: Sequence[str]) -> Self:
        """Return a copy for a log with `profile`, with `signal_names` and all usable sources."""
        sources = tuple(find_sources(profile, signal_names))
        total_quota = sum(SOURCES[name].quota for name in sources)
        if total_quota >= self.candidate_count:
            raise TrainingSpecError(
                f"setting pool: {self.candidate_count} must exceed {total_quota}, "
                "the total quota of the candidate sources"
            )
        if sources == _get_default_sources(profile):
            sources = ()
        changes = {"signals": tuple(signal_names), "sources": sources, "profile": profile}
        return self.model_copy(update=changes)


def _get_default_sources(profile: DataProfile) -> tuple[str, ...]:
    """Return the sources of a manifest that names none. Stored versions depend on the result."""
    if profile.has_repeats:
        return ItemToItemSource.name, PopularitySource.name
    return (ItemToItemSource.name,)


class TwoStageModel(Scorer):
    """Training calls `initialise_state`, then `fit_signals`, and fits `ranker` on other events.

    Its item vectors, for similar items and for export, are those of the truncated SVD.
    """

    config: TwoStageConfig
    scores_all_items = False

    def __init__(self, config: TwoStageConfig, ranker: Ranker | None = None) -> None:
        super().__init__(config)
        # Requests read the plain containers, which are faster. The modules are for serialisation.
        self.signals = {name: SIGNALS[name](config.profile) for name in config.signals}
        self.signal_modules = nn.ModuleDict(self.signals)
        self.sources = [SOURCES[name]() for name in config.source_names]
        self.source_modules = nn.ModuleDict({source.name: source for source in self.sources})
        self.ranker = ranker or Ranker(config)
        self.cooldown = RepurchaseCooldown() if config.profile.has_repeats else None

    @property
    def feature_names(self) -> list[str]:
        """The ranker's inputs in order, each as `signal.feature`."""
        return [
            f"{signal.name}.{feature_name}"
            for signal in self.signals.values()
            for feature_name in signal.feature_names
        ]

    @cached_property
    def popularity_order(self) -> IntArray:
        return self.tables[stored_names.POPULARITY_ORDER]

    @property
    def _sparse_ease(self) -> SparseEASE:
        return cast(SparseEASE, self.signals[SparseEASE.name])

    @property
    def _truncated_svd(self) -> TruncatedSVD:
        return cast(TruncatedSVD, self.signals[TruncatedSVD.name])

    # Training

    def estimate_training_bytes(self, data: Dataset) -> int:
        """Count each item's tables in the validation and final models, and the log's splits."""
        return 3000 * data.item_count + 150 * len(data)

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        self._matrices = TrainingMatrices(data, self.config.profile)
        popularity = compute_popularity(self._matrices.actor_positives, data.item_count)
        self.tables[stored_names.LOG_TIME] = np.array([compute_log_time(data.time, data.user)])
        self.tables[stored_names.POPULARITY_ORDER] = np.argsort(-popularity, kind="stable")
        for source in self.sources:
            source.fit_tables(self._matrices, rng)
        if self.cooldown:
            self.cooldown.fit_tables(data)

    def fit_signals(self, fitter: Callable[[TrainingMatrices], Iterable[Signal]]) -> None:
        """Replace the unfitted signals with those that `fitter` returns, perhaps from Ray nodes."""
        for signal in fitter(self._matrices):
            self.signals[signal.name] = signal
        self.signal_modules.update(self.signals)
        del self._matrices
        vectors = self._truncated_svd.tables["vectors"][:, :_EMBEDDING_DIM]
        self.item_vectors = nn.functional.normalize(self.to_tensor(vectors).float()).T.contiguous()

    # Retrieval and ranking

    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        for signal in self.signals.values():
            signal.update_items(items, attributes)
        for source in self.sources:
            source.update_items(items, attributes)

    def select_events(self, histories: Histories) -> Histories:
        """Return the positive feedback and, in histories that have some, the negative feedback."""
        mask = histories.get_positive_mask()
        if self.config.profile.has_negative_feedback:
            has_positives = np.bincount(histories.row, mask, len(histories)) > 0
            mask |= (histories.strength < 0) & has_positives[histories.row]
        return histories.select_events(mask)

    def build_context(self, histories: Histories) -> HistoryContext:
        log_time = self.tables[stored_names.LOG_TIME][0]
        return HistoryContext(histories, self.config.profile, log_time)

    def retrieve_candidates(
        self, context: HistoryContext, k: int, exclusions: Exclusions
    ) -> IntArray:
        """Return `k` items [B, k] from the candidate sources, in merged order, padded with -1."""
        candidate_count = self.config.candidate_count
        return merge_candidates(self.sources, context, k, candidate_count, exclusions, self)

    def compute_features(self, context: HistoryContext, candidates: IntArray) -> Array:
        """Return the features [F, B, C] of `candidates`, in the order of `feature_names`."""
        candidates = np.ascontiguousarray(candidates)
        return np.concatenate(
            [signal.compute_features(context, candidates) for signal in self.signals.values()]
        )

    def _rank_candidates(self, context: HistoryContext, candidates: IntArray) -> Array:
        features = self.to_tensor(self.compute_features(context, candidates))
        scores: Array = self.ranker(features.flatten(1).T).view(candidates.shape).cpu().numpy()
        if self.cooldown:
            scores[self.cooldown.get_cooldown_mask(context, candidates)] -= _COOLDOWN_PENALTY
        return scores

    def score_candidates(self, histories: Histories, candidates: IntArray) -> Array:
        return self._rank_candidates(self.build_context(histories), candidates)

    def select_top_k(self, histories: Histories, k: int, exclusions: Exclusions) -> TopK:
        """Rank the same candidates for every `k`. Further items follow in retrieval order."""
        context = self.build_context(histories)
        candidate_count = min(self.config.candidate_count, self.item_vectors.shape[1])
        retrieved = self.retrieve_candidates(context, max(k, candidate_count), exclusions)
        candidates = retrieved[:, :candidate_count]
        candidate_scores = self._rank_candidates(context, candidates.clip(min=0))
        items, scores = select_top_candidates(candidates, candidate_scores, k)
        if k <= candidate_count:
            return items, scores
        tail_items = retrieved[:, candidate_count:]
        tail_scores = scores[:, -1:] - np.arange(1, k - candidate_count + 1) / 1000
        tail_scores[tail_items < 0] = -np.inf
        return np.hstack([items, tail_items]), np.hstack([scores, tail_scores])

    # Similar items and embeddings

    def compute_similarity(self, anchors: Histories) -> Tensor:
        """Average the SVD cosine, for global structure, and the EASE weight, for local detail."""
        weights = item_tables.compute_mean_rows(self._sparse_ease.table, anchors)
        return super().compute_similarity(anchors).lerp_(self.to_tensor(weights), 0.5)

    @property
    def compares_all_items(self) -> bool:
        return self._sparse_ease.item_count <= _MAX_COMPARED_ITEM_COUNT

    def find_similar_items(
        self, anchors: Histories, k: int, exclusions: Exclusions, popularity: Tensor
    ) -> TopK:
        """In a large catalogue, compare only the items with the highest EASE weights."""
        if self.compares_all_items:
            return super().find_similar_items(anchors, k, exclusions, popularity)
        table = self._sparse_ease.table
        candidates, weights = item_tables.retrieve_top_items(
            item_tables.build_mean_row_weights(table, anchors),
            table,
            len(self.popularity_order),
            max(k, _SIMILARITY_CANDIDATE_COUNT),
            exclusions,
            self.popularity_order,
        )
        vectors = self._truncated_svd.tables["vectors"]
        scales = self._truncated_svd.tables["scales"]
        anchor_rows = anchors.offsets, anchors.item, scales[anchors.item][None]
        queries = kernels.compute_unit_sums(anchor_rows, vectors)
        full_span = np.array([[0, 0, vectors.shape[1]]])
        items = candidates.clip(min=0)
        (products,) = kernels.compute_candidate_dot_products(queries, vectors, full_span, items)
        has_positives = (popularity[self.to_tensor(items)] > 0).cpu().numpy()
        scores = np.where(has_positives, (products * scales[items] + weights) / 2, -1)
        return select_top_candidates(candidates, scores, k)

    def encode_histories(self, histories: Histories) -> Tensor:
        vectors = self._truncated_svd.compute_history_vectors(self.build_context(histories))
        return nn.functional.normalize(self.to_tensor(vectors[:, 0, :_EMBEDDING_DIM]))

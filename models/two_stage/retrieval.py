"""Retrieval: candidate sources, and the merge of their candidates without duplicates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, cast

import numpy as np

from domain.arrays import IntArray
from models.base.serializable import Serializable
from models.ops import item_tables
from models.ops.topk import Exclusions
from models.two_stage.signals.base import Signal, TableSignal, TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext
from models.two_stage.signals.sparse_ease import SparseEASE


class SharedState(Protocol):
    """The parts of the two-stage model that a candidate source may read."""

    @property
    def signals(self) -> Mapping[str, Signal]: ...

    @property
    def popularity_order(self) -> IntArray: ...


class CandidateSource(Serializable, ABC):
    """Retrieves candidates for the ranker. Only `tables` and submodules' weights are stored."""

    name: ClassVar[str]  # Stored in the manifest, and part of the stored arrays' names.
    quota: ClassVar[int] = 0  # Its number of candidates. The first source gets all that remain.
    # A source that is expensive to fit reads the tables of this signal, whose cost is budgeted.
    # It is used only by models that have the signal.
    signal_name: ClassVar[str | None] = None

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        """Return whether a model of a log with `profile` should use this source."""
        return True

    def fit_tables(self, matrices: TrainingMatrices, rng: np.random.Generator) -> None:
        """Compute the source's own `tables`, if it has any, from `matrices`."""

    @abstractmethod
    def retrieve_items(
        self, context: HistoryContext, k: int, exclusions: Exclusions, state: SharedState
    ) -> IntArray:
        """Return distinct items [B, k] outside `exclusions`, in rank order and padded with -1."""

    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        """Apply the encoded `attributes` of `items`, as in `Scorer.update_items`."""


class ItemToItemSource(CandidateSource):
    """The items with the highest sums in an item-to-item table, followed by popular items."""

    name = "item-to-item"
    signal_name: ClassVar[str] = SparseEASE.name

    def retrieve_items(
        self, context: HistoryContext, k: int, exclusions: Exclusions, state: SharedState
    ) -> IntArray:
        table = cast(TableSignal, state.signals[self.signal_name]).table
        backfill = state.popularity_order
        items, _ = item_tables.retrieve_top_items(
            context.retrieval_query, table, len(backfill), k, exclusions, backfill
        )
        return items


class PopularitySource(CandidateSource):
    """The most popular items. With repeats, a history's own items could fill all candidates."""

    name = "popularity"
    quota = 24

    @classmethod
    def is_applicable(cls, profile: DataProfile) -> bool:
        return profile.has_repeats

    def retrieve_items(
        self, context: HistoryContext, k: int, exclusions: Exclusions, state: SharedState
    ) -> IntArray:
        query_count = len(context.events.user)
        return item_tables.select_first_items(state.popularity_order, query_count, k, exclusions)


def merge_candidates(
    sources: Sequence[CandidateSource],
    context: HistoryContext,
    k: int,
    candidate_count: int,
    exclusions: Exclusions,
    state: SharedState,
) -> IntArray:
    """Return `k` distinct items [B, k] in merged order, padded with -1.

    The first `candidate_count` columns hold the first source's items, then each other source's
    quota. The first source also fills unused quotas and all later columns. The caller passes a
    smaller `k` only if the whole catalogue is smaller, in which case one source is enough.
    """
    primary_source, *other_sources = sources
    if not other_sources or k < candidate_count:
        return primary_source.retrieve_items(context, k, exclusions, state)

    quota_blocks = []
    for source in other_sources:
        items = source.retrieve_items(context, source.quota, exclusions, state)
        quota_blocks.append(items)
        exclusions = _exclude_items(exclusions, items)
    quota_items = np.concatenate(quota_blocks, axis=1)
    is_unused = quota_items < 0
    max_unused_count = int(is_unused.sum(1).max())
    primary_count = k - quota_items.shape[1] + max_unused_count
    primary_items = primary_source.retrieve_items(context, primary_count, exclusions, state)
    quota_start = candidate_count - quota_items.shape[1]
    blocks = [primary_items[:, :quota_start], quota_items, primary_items[:, quota_start:]]
    merged = np.concatenate(blocks, axis=1)
    if not max_unused_count:
        return merged
    is_gap = np.zeros(merged.shape, bool)
    is_gap[:, quota_start:candidate_count] = is_unused
    return np.take_along_axis(merged, is_gap.argsort(axis=1, kind="stable")[:, :k], axis=1)


def _exclude_items(exclusions: Exclusions, items: IntArray) -> Exclusions:
    """Return `exclusions`, with each row of `items` also excluded from its own query."""
    rows, columns = (items >= 0).nonzero()
    excluded_rows, excluded_items = exclusions.pairs
    pairs = (
        np.concatenate([excluded_rows, rows]),
        np.concatenate([excluded_items, items[rows, columns]]),
    )
    return Exclusions(pairs, exclusions.unavailable_items)

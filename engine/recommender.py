"""The entry point of serving, `evaluate`, the promotion check and the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from domain.arrays import IntArray
from domain.attribute_encoder import AttributeEncoder
from domain.histories import Histories
from domain.items import Item
from engine import routing
from engine.catalogue.catalogue import Catalogue
from engine.catalogue_view import CatalogueView
from engine.eligibility import ItemRules, bind_item_rules
from engine.pipeline import NO_ITEMS, Pipeline, RankedLists, SeenPolicy, SimilarityMode
from engine.queries import (
    Query,
    QueryKind,
    QueryResult,
    build_candidates,
    build_user_histories,
    get_candidate_scores,
)
from engine.top_n import build_top_n_lists
from models.base.rating_predictor import DECISIONS, Ratings

# Queries with equal keys are scored in one batch.
_BatchKey = tuple[CatalogueView, QueryKind, ItemRules, SeenPolicy, SimilarityMode]


class _IndexedBatch(NamedTuple):
    histories: Histories
    candidates: Histories | None

    def select_rows(self, rows: IntArray) -> _IndexedBatch:
        candidates = None if self.candidates is None else self.candidates.select_rows(rows)
        return _IndexedBatch(self.histories.select_rows(rows), candidates)


class Recommender:
    """A model version's `pipelines` by task, with routing and availability.

    `run_queries` takes item ids and applies each query's rules. The `*_indices` methods take
    arrays and create no object per event. Their item indices are those of `get_pipeline(kind)`,
    which a cold-start pipeline must extend, as it does when both were fitted on one data set.
    """

    def __init__(
        self,
        name: str | None,
        pipelines: Mapping[str, Pipeline],
        catalogue: Catalogue | None = None,
        *,
        is_baseline: bool = False,
    ) -> None:
        self.name = name
        self.pipelines = pipelines
        self.catalogue = Catalogue() if catalogue is None else catalogue
        self.is_baseline = is_baseline
        self.uses_user_attributes = any(len(model.user_encoder) for model in pipelines.values())
        self._has_catalogue = catalogue is not None
        self._popularity_baseline: Recommender | None = None
        if self._has_catalogue:
            if any(len(pipeline.item_encoder) for pipeline in pipelines.values()):
                self.update_items(self.catalogue.list_items())
            self._refresh_views()  # adds the pipelines' items, which cursors may refer to

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline) -> Self:
        """Return a recommender in which `pipeline` serves every kind and no item is unavailable."""
        return cls(None, {"recommend": pipeline})

    @property
    def popularity_baseline(self) -> Recommender:
        """The same recommender with each scorer replaced by its popularity model."""
        if self._popularity_baseline is None:
            pipelines: dict[str, Pipeline] = {
                task: replace(
                    pipeline,
                    scorer=pipeline.popularity_model,
                    item_encoder=AttributeEncoder(),
                    bought_together=None,
                )
                for task, pipeline in self.pipelines.items()
                if task in routing.LIST_TASKS
            }
            catalogue = self.catalogue if self._has_catalogue else None
            self._popularity_baseline = Recommender(
                self.name, pipelines, catalogue, is_baseline=True
            )
        return self._popularity_baseline

    def get_pipeline(self, kind: QueryKind) -> Pipeline:
        return self.pipelines[routing.resolve_task(kind, self.pipelines)]

    def get_view(self, kind: QueryKind) -> CatalogueView:
        return self._views[self.get_pipeline(kind)]

    def update_items(self, items: Sequence[Item]) -> None:
        """Pass `items` to the models that use attributes. The caller updates the catalogue."""
        for pipeline in set(self.pipelines.values()):
            if len(pipeline.item_encoder) and items:
                pipeline.update_items(items)
                self._popularity_baseline = None  # `pipeline` may have gained items

    def run_queries(self, queries: Sequence[Query]) -> list[QueryResult]:
        """Return a result for each of `queries`. The kind `predict` requires that pipeline."""
        self._refresh_views()
        batches: dict[_BatchKey, dict[int, Query]] = defaultdict(dict)
        reporting_views = []  # for each query, the view that determines its `unknown_items`
        for index, original in enumerate(queries):
            query, view = self._route_query(original)
            rules = bind_item_rules(query.rules, self.catalogue, query.anchor_events, query.now)
            batches[view, query.kind, rules, query.seen, query.mode][index] = query
            is_same_kind = query.kind == original.kind
            reporting_views.append(view if is_same_kind else self.get_view(original.kind))
        results: dict[int, QueryResult] = {}
        for (view, kind, rules, *_), batch in batches.items():
            batch_results = _run_batch(view, kind, rules, [*batch.values()])
            results.update(zip(batch, batch_results, strict=True))
        return [
            _add_unknown_items(results[index], query, reporting_views[index])
            for index, query in enumerate(queries)
        ]

    def route_query(self, query: Query) -> tuple[Query, CatalogueView]:
        """Return `query` as `run_queries` executes it, and the view that serves it."""
        self._refresh_views()
        return self._route_query(query)

    def recommend_indices(
        self, kind: QueryKind, histories: Histories, k: int, seen: SeenPolicy = "auto"
    ) -> RankedLists:
        """Return the top `k` available items for each of `histories`."""

        def recommend_batch(pipeline: Pipeline, batch: _IndexedBatch) -> RankedLists:
            seen_mask = pipeline.get_seen_mask(batch.histories, seen)
            unavailable_items = self._find_unavailable_items(pipeline)
            return pipeline.recommend_items(batch.histories, k, seen_mask, unavailable_items)

        return self._route_batch(kind, _IndexedBatch(histories, None), recommend_batch)

    def rank_indices(self, histories: Histories, candidates: Histories) -> RankedLists:
        """Sort each row of `candidates` for the same row of `histories`."""

        def rank_batch(pipeline: Pipeline, batch: _IndexedBatch) -> RankedLists:
            assert batch.candidates is not None
            return pipeline.rank_candidates(batch.histories, batch.candidates)

        return self._route_batch("rank", _IndexedBatch(histories, candidates), rank_batch)

    def predict_indices(self, histories: Histories, targets: Histories) -> Ratings:
        """Predict the ratings of each row of `targets` for the same row of `histories`."""
        return self.get_pipeline("predict").predict_ratings(histories, targets)

    @cached_property
    def _views(self) -> dict[Pipeline, CatalogueView]:
        """A view of each pipeline. Validation, which has no catalogue, never builds them."""
        pipelines = dict.fromkeys(self.pipelines.values())
        return {pipeline: CatalogueView(pipeline, self.catalogue) for pipeline in pipelines}

    def _refresh_views(self) -> None:
        for view in self._views.values():
            view.refresh_view()

    def _find_unavailable_items(self, pipeline: Pipeline) -> IntArray:
        if not self._has_catalogue:
            return NO_ITEMS
        self._refresh_views()
        return self._views[pipeline].get_eligibility(ItemRules()).excluded_items

    def _route_query(self, query: Query) -> tuple[Query, CatalogueView]:
        if query.kind == "session" and (query.history or query.attributes):
            query = routing.merge_user_history(
                query, self.get_view("session"), self.get_view("recommend")
            )
        view = self.get_view(query.kind)
        if routing.can_route_to_cold_start(self.pipelines, query.kind):
            cold_start_view = self._views[self.pipelines[routing.COLD_START_TASK]]
            if routing.is_cold_start_query(query, view, cold_start_view):
                return query, cold_start_view
        return query, view

    def _route_batch(
        self,
        kind: QueryKind,
        batch: _IndexedBatch,
        score_batch: Callable[[Pipeline, _IndexedBatch], RankedLists],
    ) -> RankedLists:
        """Call `score_batch` with each pipeline and the rows of `batch` that are routed to it."""
        pipeline = self.get_pipeline(kind)
        if not routing.can_route_to_cold_start(self.pipelines, kind):
            return score_batch(pipeline, batch)
        cold_start = self.pipelines[routing.COLD_START_TASK]
        is_cold = routing.get_cold_start_mask(
            batch.histories, batch.candidates, len(pipeline.item_ids), len(cold_start.item_ids)
        )
        routes = (pipeline, np.flatnonzero(~is_cold)), (cold_start, np.flatnonzero(is_cold))
        parts = [
            (rows, score_batch(model, batch.select_rows(rows)))
            for model, rows in routes
            if len(rows)
        ]
        return _merge_lists(parts, len(is_cold))


def _merge_lists(parts: list[tuple[IntArray, RankedLists]], row_count: int) -> RankedLists:
    """Scatter the lists of each of `parts` to its rows, padding the shorter lists."""
    shape = row_count, max((lists.items.shape[1] for _, lists in parts), default=0)
    merged = RankedLists(
        items=np.full(shape, -1),
        scores=np.full(shape, -np.inf, np.float32),
        is_personalised=np.zeros(row_count, bool),
    )
    for rows, lists in parts:
        list_length = lists.items.shape[1]
        merged.items[rows, :list_length] = lists.items
        merged.scores[rows, :list_length] = lists.scores
        merged.is_personalised[rows] = lists.is_personalised
    return merged


def _run_batch(
    view: CatalogueView, kind: QueryKind, rules: ItemRules, queries: list[Query]
) -> Iterable[QueryResult]:
    if kind == "rank":
        return _rank_candidates(view, queries)
    if kind == "predict":
        return _predict_ratings(view, queries)
    return build_top_n_lists(view, view.get_eligibility(rules), queries)


def _add_unknown_items(result: QueryResult, query: Query, view: CatalogueView) -> QueryResult:
    if not query.context_events:
        return result
    unknown_items = [item_id for item_id in query.item_ids if not view.has_item(item_id)]
    return result._replace(unknown_items=unknown_items)


def _rank_candidates(view: CatalogueView, queries: list[Query]) -> Iterator[QueryResult]:
    """Break ties by item index, which puts unknown items last, and then by item id."""
    item_id_lists = [query.item_ids for query in queries]
    candidates = build_candidates(view, item_id_lists)
    lists = view.pipeline.rank_candidates(build_user_histories(view, queries), candidates)
    scores = get_candidate_scores(lists, candidates)
    items, _ = candidates.to_padded_matrix()
    for row, item_ids in enumerate(item_id_lists):
        keys = sorted(zip((-scores[row]).tolist(), items[row].tolist(), item_ids, strict=False))
        ranked_items = [(item_id, -negated_score) for negated_score, _, item_id in keys]
        yield QueryResult(ranked_items, "model" if lists.is_personalised[row] else "popular")


def _predict_ratings(view: CatalogueView, queries: list[Query]) -> Iterator[QueryResult]:
    targets = build_candidates(view, [query.item_ids for query in queries])
    ratings = view.pipeline.predict_ratings(build_user_histories(view, queries), targets)
    for query, (start, stop) in zip(queries, pairwise(targets.offsets), strict=True):
        items = list(zip(query.item_ids, ratings.values[start:stop].tolist(), strict=True))
        decisions = [DECISIONS[decision] for decision in ratings.decisions[start:stop]]
        yield QueryResult(items, "model", decisions=decisions)

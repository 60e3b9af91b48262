"""Routing, which selects the pipeline for a query, and the fallback chain, which fills its list."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray, IntArray
from domain.feedback import ITEM_ID_INDEX
from domain.histories import Histories
from engine.catalogue_view import CatalogueView
from engine.pipeline import Pipeline
from engine.queries import Query, build_context_histories, build_user_histories
from engine.query_context import QueryContext, Ranking
from models.registry import Task

COLD_START_TASK: Task = "newcomers"
COLD_START_KINDS = ("recommend", "rank")  # the kinds of query that its pipeline can serve
LIST_TASKS: tuple[Task, ...] = ("recommend", "session")  # either can substitute for another task
MIN_TEXT_COSINE = 0.05


def resolve_task[Name: str](kind: Name, tasks: Container[str]) -> Name | Task:
    """Return the one of `tasks` whose pipeline serves `kind` by default.

    A session is a history too, so a missing task falls back to the first of `LIST_TASKS`.
    """
    if kind in tasks:
        return kind
    return "recommend" if "recommend" in tasks else "session"


def can_route_to_cold_start(pipelines: Mapping[str, Pipeline], kind: str) -> bool:
    """Return whether `pipelines` has a cold-start model that complements the default for `kind`."""
    return (
        COLD_START_TASK in pipelines
        and kind in COLD_START_KINDS
        and not pipelines[resolve_task(kind, pipelines)].scorer.uses_attributes
    )


def get_cold_start_mask(
    histories: Histories, candidates: Histories | None, item_count: int, cold_start_item_count: int
) -> BoolArray:
    """Return a mask [B] of the rows with a cold user, or with a cold item among `candidates`.

    The default pipeline knows the first `item_count` item indices, and the cold-start pipeline
    the first `cold_start_item_count`.
    """
    is_cold = _get_cold_user_mask(histories, histories.user_attributes, item_count)
    if candidates is not None:
        is_cold_item = (candidates.item >= item_count) & (candidates.item < cold_start_item_count)
        is_cold[candidates.row[is_cold_item]] = True
    return is_cold


def is_cold_start_query(query: Query, view: CatalogueView, cold_start_view: CatalogueView) -> bool:
    """Apply the rule of `get_cold_start_mask` to two views that may index items differently."""
    if query.kind == "rank" and any(
        cold_start_view.has_item(item_id) and not view.has_item(item_id)
        for item_id in query.item_ids
    ):
        return True
    if not query.attributes:
        return False
    attributes = cold_start_view.pipeline.user_encoder.encode_rows([query.attributes])
    if not attributes.any():  # avoids converting the history
        return False
    histories = build_user_histories(view, [query])
    return bool(_get_cold_user_mask(histories, attributes, len(view.pipeline.item_ids))[0])


def merge_user_history(
    query: Query, session_view: CatalogueView, user_view: CatalogueView
) -> Query:
    """Return the session `query` with its user's seen items excluded or, if the session has no
    known positive, as a `recommend` query for that user.
    """
    session = build_context_histories(session_view, [query])
    if not _count_known_positives(session, len(session_view.pipeline.item_ids))[0]:
        return query._replace(kind="recommend", history=[*query.history, *query.context_events])
    history = build_user_histories(user_view, [query])
    _, seen_items = user_view.pipeline.get_seen_mask(history, query.seen)
    earlier_items = np.setdiff1d(seen_items, user_view.get_item_indices(query.item_ids))
    event_indices = np.flatnonzero(np.isin(history.item, earlier_items)).tolist()
    item_ids = {query.history[index][ITEM_ID_INDEX] for index in event_indices}
    return query._replace(user_seen_items=[*item_ids])


def _get_cold_user_mask(histories: Histories, attributes: IntArray, item_count: int) -> BoolArray:
    """Return a mask [B] of the users who have encoded `attributes` and no known positive."""
    is_cold: BoolArray = attributes.any(1) & (_count_known_positives(histories, item_count) == 0)
    return is_cold


def _count_known_positives(histories: Histories, item_count: int) -> IntArray:
    return histories.select_events(histories.item < item_count).select_positives().lengths


ScoredRows = tuple[IntArray, Array]  # catalogue rows, best first; an infinite score means none


class FallbackSource(NamedTuple):
    reason: str  # reported with each of its items
    retrieve_rows: Callable[[QueryContext, Ranking], ScoredRows | None]  # None: not applicable
    is_personalised: bool


def _retrieve_model_rows(_context: QueryContext, ranking: Ranking) -> ScoredRows | None:
    return (ranking.rows, ranking.scores) if ranking.is_personalised else None


def _retrieve_text_matches(context: QueryContext, ranking: Ranking) -> ScoredRows | None:
    """Return the nearest rows by TF-IDF cosine, if the model can use none of the query's events."""
    query = context.query
    is_enabled = query.kind == "similar" or query.rules.new_share
    if ranking.is_personalised or not (is_enabled and context.view.pipeline.scorer.is_personalised):
        return None
    if not context.profile_rows:
        return None
    index = context.view.catalogue.tf_idf.full_index
    rows = index.rows
    cosines = np.mean([index.compute_cosines(row) for row in context.profile_rows], axis=0)
    matches = np.flatnonzero((cosines >= MIN_TEXT_COSINE) & (rows >= 0))
    matches = matches[context.get_servable_mask(rows[matches])]
    matches = matches[np.argsort(-cosines[matches], kind="stable")]
    return rows[matches], cosines[matches]


def _retrieve_popular_rows(_context: QueryContext, ranking: Ranking) -> ScoredRows | None:
    return None if ranking.is_personalised else (ranking.rows, ranking.scores)


def _retrieve_cold_rows(context: QueryContext, ranking: Ranking) -> ScoredRows | None:
    """Return the rows that the pipeline does not know, once `ranking` is exhausted."""
    if not ranking.is_exhausted:
        return None
    rows = context.view.index_map.cold_items
    rows = rows[context.get_servable_mask(rows)]
    return rows, np.full(len(rows), np.inf)


# A page is filled from these sources in order. The chain applies to every model.
FALLBACK_CHAIN = [
    FallbackSource("model", _retrieve_model_rows, is_personalised=True),
    FallbackSource("alike", _retrieve_text_matches, is_personalised=True),
    FallbackSource("popular", _retrieve_popular_rows, is_personalised=False),
    FallbackSource("new", _retrieve_cold_rows, is_personalised=False),
]

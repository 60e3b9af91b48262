"""Queries and results, which hold item ids, and their conversion to a pipeline's indices."""

from collections.abc import Sequence
from itertools import chain
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np

from domain.arrays import Array, ValueIndexer, compute_offsets
from domain.attributes import Attributes
from domain.feedback import ITEM_ID_INDEX, Feedback, interpret_histories
from domain.histories import NO_TIME, Histories
from engine.catalogue_view import CatalogueView
from engine.pipeline import RankedLists, SeenPolicy, SimilarityMode
from engine.rules.rules import Rules
from models.base.rating_predictor import Decision

QueryKind = Literal["recommend", "session", "similar", "rank", "predict"]

NO_USER_KEY = 0  # user keys start at 1
_EMPTY_FEEDBACK_COLUMNS = [()] * 7


class Query(NamedTuple):
    """A request for one list. With no user and no context events, it gets the popular items."""

    kind: QueryKind
    k: int = 0
    seen: SeenPolicy = "auto"
    exclude: Sequence[str] = ()
    user_key: int = NO_USER_KEY
    history: Sequence[Feedback] = ()  # the user's
    attributes: Attributes = MappingProxyType({})  # the user's
    # The session's events, the anchors of `similar`, or the candidates of `rank` and `predict`.
    context_events: Sequence[Feedback] = ()
    mode: SimilarityMode = "alike"
    rules: Rules = Rules()
    previous_page_items: Sequence[str] = ()
    now: float = 0.0  # Unix seconds, for the rules that refer to the current time
    user_seen_items: Sequence[str] = ()  # seen by a session's user before the session

    @property
    def item_ids(self) -> list[str]:
        """The distinct item ids of `context_events`."""
        return list(dict.fromkeys(event[ITEM_ID_INDEX] for event in self.context_events))

    @property
    def events(self) -> Sequence[Feedback]:
        """The events from which the list is computed."""
        return self.history if self.kind == "recommend" else self.context_events

    @property
    def anchor_events(self) -> Sequence[Feedback]:
        """The events whose items a rule's anchor variable refers to."""
        return self.context_events if self.kind == "similar" else self.events[-1:]


class RankedItem(NamedTuple):
    row: int  # in the catalogue
    score: float
    reason: str


class QueryResult(NamedTuple):
    items: list[tuple[str, float]]  # item ids with their scores or predicted ratings
    source: Literal["model", "popular"]
    unknown_items: Sequence[str] = ()
    decisions: Sequence[Decision] = ()
    reasons: Sequence[str] = ()  # one for each item; if empty, each item's reason is `source`


def build_user_histories(view: CatalogueView, queries: Sequence[Query]) -> Histories:
    """Return the `history` and `attributes` of each of `queries`, in the indices of `view`."""
    pipeline = view.pipeline
    events = [*chain.from_iterable([query.history for query in queries])]
    columns = zip(*events, strict=True) if events else _EMPTY_FEEDBACK_COLUMNS
    item_ids, types, ratings, quantities, timestamps, positions, values = columns
    indexer = ValueIndexer()
    combination_indices = indexer(zip(types, ratings, quantities, values, strict=True))
    combinations = indexer.indices
    type_indices = [pipeline.type_index.get(type_name, 0) for type_name, *_ in combinations]
    lengths = np.array([len(query.history) for query in queries])
    items = view.get_item_indices(item_ids)
    rows = np.arange(len(queries)).repeat(lengths)
    interpreted = interpret_histories(
        pipeline.interpretation, combinations, combination_indices, rows, items
    )
    return Histories(
        offsets=compute_offsets(lengths),
        item=items,
        strength=interpreted.strength,
        confidence=interpreted.confidence,
        rating=interpreted.rating,
        type=np.array(type_indices, np.int64)[combination_indices],
        time=np.array([NO_TIME if time is None else time for time in timestamps], np.int64),
        position=np.array([position or 0.0 for position in positions]),
        user=pipeline.get_user_indices(np.array([query.user_key for query in queries])),
        user_attributes=pipeline.user_encoder.encode_rows([query.attributes for query in queries]),
    )


def build_context_histories(view: CatalogueView, queries: Sequence[Query]) -> Histories:
    """Return the `context_events` of each of `queries`, as the history of an unknown user."""
    anonymous_queries = [Query(query.kind, history=query.context_events) for query in queries]
    return build_user_histories(view, anonymous_queries)


def build_histories(view: CatalogueView, queries: Sequence[Query]) -> Histories:
    """Return the `events` of `queries`, which must all have the same kind."""
    if queries[0].kind == "recommend":
        return build_user_histories(view, queries)
    return build_context_histories(view, queries)


def build_candidates(view: CatalogueView, item_id_lists: Sequence[Sequence[str]]) -> Histories:
    offsets = compute_offsets(np.array([len(item_ids) for item_ids in item_id_lists]))
    items = view.get_item_indices([*chain.from_iterable(item_id_lists)])
    return Histories.from_items(offsets, items)


def get_candidate_scores(lists: RankedLists, candidates: Histories) -> Array:
    """Return the scores of `lists` in the order of `candidates`. Padding has arbitrary scores."""
    items, is_present = candidates.to_padded_matrix()
    scores_by_item = np.take_along_axis(lists.scores, lists.items.argsort(1), 1)
    item_ranks = np.where(is_present, items, -1).argsort(1).argsort(1)
    return np.take_along_axis(scores_by_item, item_ranks, 1)

"""Explanations of why an item is in a list, or why it is not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from domain.feedback import ITEM_ID_INDEX
from domain.histories import UNKNOWN_USER
from engine.catalogue_view import CatalogueView
from engine.eligibility import ItemRules, bind_item_rules
from engine.queries import (
    Query,
    QueryResult,
    build_candidates,
    build_histories,
    build_user_histories,
    get_candidate_scores,
)
from engine.query_context import QueryContext
from engine.recommender import Recommender
from engine.top_n import get_query_seen_mask

_MAX_EVENT_COUNT = 1000
_MAX_ABLATED_ITEM_COUNT = 100  # the most recent in the history
_MAX_ATTRIBUTION_COUNT = 3
_MIN_RELATIVE_GAIN = 0.15  # of the largest gain; a smaller one is noise
_MAX_RANK = 1000

Attributions = list[tuple[str, float]]  # items of the history, each with its gain in score

REASON_DESCRIPTIONS = {
    "model": "the model ranks it here",
    "popular": "it is popular, and there is no usable history",
    "alike": "its attributes and text are similar to those of an item unknown to the model",
    "new": "no model knows it yet, so it takes a slot reserved for new items, or fills the list",
    "pinned": "the scenario pins it",
    "unknown": "neither the catalogue nor the model has it",
    "unavailable": "it is marked as not available",
    "blocked": "the scenario blocks it",
    "filtered": "it does not match the filter",
    "excluded": "`exclude` or the cursor names it, or one of its variants",
    "seen": "the user has seen it, or one of its variants",
    "variant": "another of its variants is shown",
    "diversified": "the list has enough items with one of its values",
    "outranked": "other items rank higher",
    "untrained": "no model knows it yet: it needs events, and then a training run",
}


class Explanation(NamedTuple):
    shown: bool
    reason: str  # a key of `REASON_DESCRIPTIONS`
    rank: int | None = None


def compute_attributions(
    recommender: Recommender, query: Query, item_ids: Sequence[str]
) -> list[Attributions]:
    """Return, for each of `item_ids`, the history items whose removal lowers its score most."""
    query, view = recommender.route_query(query)
    pipeline = view.pipeline
    events = query.events[-_MAX_EVENT_COUNT:]
    history = build_user_histories(view, [query._replace(history=events)])
    positives = pipeline.select_known_events(history).select_positives().deduplicate_items()
    ablated_items = positives.item[-_MAX_ABLATED_ITEM_COUNT:]
    can_attribute = query.kind != "similar" and pipeline.scorer.is_personalised
    if not (can_attribute and len(ablated_items) and item_ids):
        return [[] for _ in item_ids]

    # Row 0 keeps the whole history. Every row is folded in, since a trained user vector would not
    # be comparable with the others.
    anonymous_history = replace(history, user=np.array([UNKNOWN_USER]))
    copies = anonymous_history.select_rows(np.zeros(len(ablated_items) + 1, np.int64))
    ablations = copies.select_events(copies.item != np.append(-1, ablated_items)[copies.row])
    candidates = build_candidates(view, [item_ids] * len(ablations))
    lists = pipeline.rank_candidates(ablations, candidates)
    scores = get_candidate_scores(lists, candidates)
    # Without its only positive, a row is scored by popularity, which has another scale.
    gains = np.where(lists.is_personalised[1:, None], scores[0] - scores[1:], abs(scores[0]))
    gains[:, candidates.item[: len(item_ids)] >= len(pipeline.item_ids)] = 0
    gains[gains < _MIN_RELATIVE_GAIN * gains.max(0)] = 0

    event_item_ids = (event[ITEM_ID_INDEX] for event in events)
    id_by_index = dict(zip(history.item.tolist(), event_item_ids, strict=True))
    return [
        [
            (id_by_index[ablated_items[index]], float(item_gains[index]))
            for index in (-item_gains).argsort()[:_MAX_ATTRIBUTION_COUNT]
            if item_gains[index] > 0
        ]
        for item_gains in gains.T
    ]


def explain_item(recommender: Recommender, query: Query, item_id: str) -> Explanation:
    """Return whether the result of `query` contains `item_id`, and why."""
    routed_query, view = recommender.route_query(query)
    row = view.catalogue.row_by_item_id.get(item_id)
    if row is None or not (view.catalogue.is_listed[row] or view.has_item(item_id)):
        return Explanation(shown=False, reason="unknown")

    (page,) = recommender.run_queries([query])
    index = _find_product_index(view, page, row)
    if index is not None and page.items[index][0] == item_id:
        reason = page.reasons[index] if page.reasons else page.source
        return Explanation(shown=True, reason=reason, rank=index + 1)
    if exclusion := _get_exclusion_reason(view, routed_query, row, has_variant=index is not None):
        return Explanation(shown=False, reason=exclusion)

    uncapped_query = query._replace(k=_MAX_RANK, rules=query.rules._replace(diversity_caps=()))
    (uncapped,) = recommender.run_queries([uncapped_query])
    if (index := _find_product_index(view, uncapped, row)) is None:
        return Explanation(shown=False, reason="outranked")
    # The item was skipped if the page is short, or holds an item that ranks lower.
    higher_ids = {higher_id for higher_id, _ in uncapped.items[:index]}
    page_ids = {page_id for page_id, _ in page.items}
    was_skipped = len(page.items) < query.k or not page_ids <= higher_ids
    reason = "diversified" if was_skipped and query.rules.diversity_caps else "outranked"
    return Explanation(shown=False, reason=reason, rank=index + 1)


def _find_product_index(view: CatalogueView, result: QueryResult, row: int) -> int | None:
    """Return the index in `result` of the item at catalogue `row`, or of one of its variants."""
    product_numbers = view.catalogue.product_numbers
    products = product_numbers[view.get_rows([item_id for item_id, _ in result.items])].tolist()
    return products.index(product_numbers[row]) if product_numbers[row] in products else None


def _get_exclusion_reason(
    view: CatalogueView, query: Query, row: int, *, has_variant: bool
) -> str | None:
    """Return the first rule that excludes `row`. `has_variant` is true if the page has one."""
    item_id = view.catalogue.item_ids[row]
    product = view.catalogue.product_numbers[row]
    availability = view.get_eligibility(ItemRules())
    context = QueryContext(view, availability, query)
    _, seen_items = get_query_seen_mask(view, query, build_histories(view, [query]))
    seen_products = view.index_map.item_products[seen_items]
    if query.seen != "include":
        seen_products = np.append(seen_products, context.seen_cold_items)
    rules = bind_item_rules(query.rules, view.catalogue, query.anchor_events, query.now)
    conditions = {
        "unavailable": not availability.is_eligible[row],
        "blocked": item_id in rules.blocked_item_ids,
        "filtered": not view.get_eligibility(rules).is_eligible[row],
        "variant": has_variant,
        "excluded": product in context.get_products([*query.exclude, *query.previous_page_items]),
        "seen": product in seen_products,
        "untrained": not view.has_item(item_id),
    }
    return next((reason for reason, applies in conditions.items() if applies), None)

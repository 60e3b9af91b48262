"""Top-N lists: a pipeline ranks the eligible items, and the re-ranker applies the other rules."""

import math
from collections.abc import Sequence

import numpy as np

from domain.histories import Histories
from engine.catalogue_view import CatalogueView
from engine.eligibility import Eligibility
from engine.pipeline import RankedLists
from engine.queries import Query, QueryResult, build_candidates, build_histories
from engine.query_context import QueryContext, Ranking
from engine.reranking import Reranker
from models.ops.topk import ExcludedPairs

_MIN_DIVERSITY_DEPTH = 512
_DEPTH_GROWTH_FACTOR = 16


def build_top_n_lists(
    view: CatalogueView, eligibility: Eligibility, queries: Sequence[Query], depth: int = 0
) -> list[QueryResult]:
    """Return a result for each of `queries`, which must share their `kind`, `seen` and `mode`.

    The pipeline ranks `depth` items. A query whose page needs more is retried at a greater depth.
    """
    depth = depth or max(_compute_initial_depth(query, eligibility) for query in queries)
    lists, (excluded_rows, excluded_items) = _rank_items(view, eligibility, queries, depth)
    rows = eligibility.row_by_item_index[lists.items]
    item_counts = (lists.items >= 0).sum(1).tolist()
    has_variants_or_boosts = view.catalogue.group_id_by_row or eligibility.boost_factors is not None
    results: list[QueryResult | None] = []
    for index, (query, item_count) in enumerate(zip(queries, item_counts, strict=True)):
        is_personalised = bool(lists.is_personalised[index])
        k = query.k
        if (
            has_variants_or_boosts
            or item_count < k
            or _needs_reranking(view, query, is_personalised)
        ):
            ranking = Ranking(
                rows=rows[index, :item_count],
                scores=lists.scores[index, :item_count],
                is_personalised=is_personalised,
                is_exhausted=item_count < depth,
                excluded_items=excluded_items[excluded_rows == index],
            )
            results.append(_build_reranked_result(QueryContext(view, eligibility, query), ranking))
        else:
            item_ids = map(view.catalogue.item_ids.__getitem__, rows[index, :k].tolist())
            items = [*zip(item_ids, lists.scores[index, :k].tolist(), strict=True)]
            results.append(QueryResult(items, "model" if is_personalised else "popular"))
    retries = [query for query, result in zip(queries, results, strict=True) if result is None]
    depth *= _DEPTH_GROWTH_FACTOR
    retry_results = iter(build_top_n_lists(view, eligibility, retries, depth) if retries else ())
    return [result or next(retry_results) for result in results]


def get_query_seen_mask(view: CatalogueView, query: Query, histories: Histories) -> ExcludedPairs:
    """Return the pairs of `histories` that are excluded as seen, under the options of `query`."""
    seen = "exclude" if query.kind == "similar" else query.seen
    return view.pipeline.get_seen_mask(histories, seen)


def _compute_initial_depth(query: Query, eligibility: Eligibility) -> int:
    depth = max(4 * query.k, _MIN_DIVERSITY_DEPTH) if query.rules.diversity_caps else query.k
    return math.ceil(max(depth, query.k * min(eligibility.max_boost_factor, 10**6)))


def _needs_reranking(view: CatalogueView, query: Query, is_personalised: bool) -> bool:
    rules = query.rules
    has_new_items = rules.new_share and len(view.index_map.new_items)
    may_match_text = query.events and not is_personalised
    return bool(rules.diversity_caps or rules.pinned_item_ids or has_new_items or may_match_text)


def _rank_items(
    view: CatalogueView, eligibility: Eligibility, queries: Sequence[Query], depth: int
) -> tuple[RankedLists, ExcludedPairs]:
    """Return the pipeline's top `depth` items for `queries`, and the pairs that were excluded."""
    pipeline = view.pipeline
    first_query = queries[0]
    histories = build_histories(view, queries)
    pairs = get_query_seen_mask(view, first_query, histories)
    excluded_ids = [
        [*query.exclude, *query.previous_page_items, *query.user_seen_items] for query in queries
    ]
    if any(excluded_ids):
        seen_rows, seen_items = pairs
        excluded = pipeline.select_known_events(build_candidates(view, excluded_ids))
        pairs = np.append(seen_rows, excluded.row), np.append(seen_items, excluded.item)
    if first_query.kind == "similar":
        lists = pipeline.find_similar_items(
            histories, depth, pairs, eligibility.excluded_items, first_query.mode
        )
    else:
        lists = pipeline.recommend_items(histories, depth, pairs, eligibility.excluded_items)
    return lists, pairs


def _build_reranked_result(context: QueryContext, ranking: Ranking) -> QueryResult | None:
    reranker = Reranker(context, ranking)
    if (page := reranker.rerank_items()) is None:
        return None
    item_ids = context.view.catalogue.item_ids
    return QueryResult(
        items=[(item_ids[item.row], item.score) for item in page],
        source="model" if reranker.is_personalised else "popular",
        reasons=[item.reason for item in page],
    )

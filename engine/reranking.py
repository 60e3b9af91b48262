"""Re-ranking: pins, boosts, diversity caps, variant selection and slots for new items."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from domain.arrays import BoolArray, IntArray
from engine.catalogue.columns import Column
from engine.queries import RankedItem
from engine.query_context import QueryContext, Ranking
from engine.routing import FALLBACK_CHAIN, MIN_TEXT_COSINE

_FIRST_BATCH_SIZE = 64
_MAX_BATCH_SIZE = 2048


class _DiversityCounter(NamedTuple):
    column: Column
    max_count: int
    count_by_code: dict[int, int]  # of the page's items with each attribute value


class Reranker:
    """Builds one page from the fallback chain."""

    def __init__(self, context: QueryContext, ranking: Ranking) -> None:
        query = context.query
        self._context = context
        self._ranking = ranking
        self._query = query
        self._view = context.view
        self._catalogue = context.view.catalogue
        self._is_eligible = context.eligibility.is_eligible
        self.is_personalised = ranking.is_personalised  # a fallback source may set it
        anchor_ids = query.item_ids if query.kind == "similar" else ()
        self._used_products = context.get_products(
            [*query.exclude, *query.previous_page_items, *anchor_ids]
        )
        self._counters = [
            _DiversityCounter(self._catalogue.get_column(attribute), max_count, {})
            for attribute, max_count in query.rules.diversity_caps
        ]

    def rerank_items(self) -> list[RankedItem] | None:
        """Return the page, or None if the ranking is too short to determine it."""
        query = self._query
        index_map = self._view.index_map
        page = [
            RankedItem(row, np.inf, "pinned")
            for row in self._view.get_rows(query.rules.pinned_item_ids)
            if self._is_eligible[row] and self._try_add_row(row)
        ][: query.k]
        # Seen items are excluded only now, since a pinned item is served even if it was seen.
        self._used_products.update(index_map.item_products[self._ranking.excluded_items].tolist())
        self._used_products.update(self._context.get_products(query.user_seen_items))
        ranked_items = self._iterate_ranked_items()
        new_items = self._iterate_new_items()
        new_item_slots = self._find_new_item_slots() if len(index_map.new_items) else ()
        while len(page) < query.k:
            new_item = next(new_items, None) if len(page) in new_item_slots else None
            if item := new_item or next(ranked_items, None):
                page.append(item)
            elif self._ranking.is_exhausted:
                break
            else:
                return None
        return _clamp_scores(page)

    def _find_new_item_slots(self) -> set[int]:
        """Return the page indices reserved for new items: every tenth for a `new_share` of 0.1,
        or the last index of a first page whose share rounds up to one item.
        """
        k = self._query.k
        offset = len(self._query.previous_page_items)
        share = self._query.rules.new_share
        cumulative_counts = np.floor(np.arange(offset, offset + k + 1) * share + 1e-9)
        slots = set(np.flatnonzero(np.diff(cumulative_counts)).tolist())
        return slots or ({k - 1} if not offset and k * share >= 0.5 else set())

    def _iterate_ranked_items(self) -> Iterator[RankedItem]:
        """Yield the items of the fallback chain that the page accepts, in boosted order."""
        reasons = []
        segments = []
        for source in FALLBACK_CHAIN:
            segment = source.retrieve_rows(self._context, self._ranking)
            if segment is not None and len(segment[0]):
                reasons.append(source.reason)
                segments.append(segment)
                self.is_personalised |= source.is_personalised
        if not segments:
            return
        rows, scores = (
            map(np.concatenate, zip(*segments, strict=True)) if len(segments) > 1 else segments[0]
        )
        segment_stops = [*accumulate(len(segment_rows) for segment_rows, _ in segments)]
        order = self._sort_by_boosted_rank(rows)
        start = 0
        stop = _FIRST_BATCH_SIZE
        while len(batch := order[start:stop]):
            if start and self._counters:
                batch = batch[self._get_uncapped_mask(rows[batch])]
            for index, row in zip(batch.tolist(), rows[batch].tolist(), strict=True):
                if (variant_row := self._try_add_variant(row)) is not None:
                    reason = reasons[bisect_right(segment_stops, index)]
                    yield RankedItem(variant_row, scores.item(index), reason)
            start = stop
            stop = min(4 * stop, stop + _MAX_BATCH_SIZE)

    def _sort_by_boosted_rank(self, rows: IntArray) -> IntArray:
        """Return indices into `rows`, in ascending order of rank divided by boost factor."""
        eligibility = self._context.eligibility
        if eligibility.boost_factors is None:
            return np.arange(len(rows))
        boosted_ranks = np.arange(1, len(rows) + 1) / eligibility.boost_factors[rows]
        order: IntArray = boosted_ranks.argsort(kind="stable")
        if not self._ranking.is_exhausted:  # an item beyond `rows` could precede the later ones
            order = order[boosted_ranks[order] <= len(rows) / eligibility.max_boost_factor]
        return order

    def _iterate_new_items(self) -> Iterator[RankedItem]:
        """Yield the new items nearest to the recent positives or, with a filter, any that match."""
        context = self._context
        has_filter = bool(self._query.rules.filters)
        if not (has_filter or (self._ranking.is_personalised and context.profile_rows)):
            return
        rows = self._view.index_map.new_items
        profile_cosines = map(self._view.get_new_item_cosines, context.profile_rows)
        cosines = np.max([np.zeros(len(rows)), *profile_cosines], axis=0)
        order = np.argsort(-cosines, kind="stable")
        rows = rows[order[(cosines[order] >= MIN_TEXT_COSINE) | has_filter]]
        for row in rows[context.get_servable_mask(rows)].tolist():
            if self._try_add_row(row):
                yield RankedItem(row, np.inf, "new")

    def _try_add_row(self, row: int) -> bool:
        """Count `row` as served and return True, unless it is a duplicate or exceeds a cap."""
        for column, max_count, count_by_code in self._counters:
            for code in column.codes_by_row[row]:
                if count_by_code.get(code, 0) >= max_count:
                    return False
        if (product := self._catalogue.product_numbers.item(row)) in self._used_products:
            return False
        self._used_products.add(product)
        for column, _, count_by_code in self._counters:
            for code in column.codes_by_row[row]:
                count_by_code[code] = count_by_code.get(code, 0) + 1
        return True

    def _try_add_variant(self, row: int) -> int | None:
        """Add and return the user's preferred variant of `row`, else `row`, else another."""
        if row not in self._catalogue.group_id_by_row:
            return row if self._try_add_row(row) else None
        product = self._catalogue.product_numbers.item(row)
        other_rows = self._view.index_map.group_rows[product] if self._counters else ()
        for variant_row in (self._context.preferred_variants.get(product, row), row, *other_rows):
            if self._is_eligible[variant_row] and self._try_add_row(variant_row):
                return variant_row
        return None

    def _get_uncapped_mask(self, rows: IntArray) -> BoolArray:
        """Return a vectorised pre-filter of `rows`. `_try_add_row` may still reject a row."""
        is_uncapped = np.ones(len(rows), bool)
        for column, max_count, count_by_code in self._counters:
            codes = [code for code, count in count_by_code.items() if count >= max_count]
            capped_codes = np.array(codes, np.int64)
            is_uncapped &= ~np.isin(column.first_codes[rows], capped_codes, kind="table")
            is_varying = self._view.get_varying_product_mask(column)
            is_uncapped |= is_varying[self._catalogue.product_numbers[rows]]
        return is_uncapped


def _clamp_scores(page: list[RankedItem]) -> list[RankedItem]:
    """Make the scores of `page` non-increasing: a higher or missing one takes its neighbour's."""
    max_score = next((item.score for item in page if item.score < np.inf), 0.0)
    for index, (row, score, reason) in enumerate(page):
        if score > max_score:
            page[index] = RankedItem(row, max_score, reason)
        else:
            max_score = score
    return page

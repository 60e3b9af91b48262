"""A query in terms of catalogue rows, as the fallback chain and the re-ranker read it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray, IntArray
from domain.feedback import ITEM_ID_INDEX, NEUTRAL, Feedback, get_strength
from engine.catalogue_view import CatalogueView
from engine.eligibility import Eligibility
from engine.queries import Query

_MAX_PROFILE_ITEM_COUNT = 10  # the recent positives that other items' text is compared with
_MAX_VARIANT_EVENT_COUNT = 200  # the recent events that are searched for a preferred variant


class Ranking(NamedTuple):
    """A pipeline's list for one query, in descending order of score."""

    rows: IntArray
    scores: Array
    is_personalised: bool
    is_exhausted: bool  # a larger `k` would return no further item
    excluded_items: IntArray  # the pipeline's item indices that were masked for this query


class QueryContext:
    """Values derived from `query`, each computed on first use."""

    def __init__(self, view: CatalogueView, eligibility: Eligibility, query: Query) -> None:
        self.view = view
        self.eligibility = eligibility
        self.query = query

    @cached_property
    def profile_rows(self) -> list[int]:
        """The rows of the most recent positives that have attributes."""
        events = self.query.events[-3 * _MAX_PROFILE_ITEM_COUNT :]
        last_events = {event[ITEM_ID_INDEX]: event for event in events}
        rows = self._get_positive_rows([*last_events.values()])
        attributes = self.view.catalogue.attributes
        return [row for row in rows if attributes[row]][-_MAX_PROFILE_ITEM_COUNT:]

    @cached_property
    def preferred_variants(self) -> dict[int, int]:
        """The last eligible row with positive feedback, by product number."""
        rows = self._get_positive_rows(self.query.events[-_MAX_VARIANT_EVENT_COUNT:])
        products = self.view.catalogue.product_numbers
        return {products.item(row): row for row in rows if self.eligibility.is_eligible[row]}

    @cached_property
    def seen_cold_items(self) -> list[int]:
        """The numbers of the products that the user has seen and the pipeline does not know."""
        view = self.view
        item_ids = [
            event[ITEM_ID_INDEX]
            for event in chain(self.query.history, self.query.context_events)
            if not view.has_item(event[ITEM_ID_INDEX])
            and get_strength(view.pipeline.interpretation, event) != NEUTRAL
        ]
        return [*self.get_products(item_ids)]

    def get_products(self, item_ids: Sequence[str]) -> set[int]:
        """Return the product numbers of those `item_ids` that are in the catalogue."""
        if not item_ids:
            return set()
        return set(self.view.catalogue.product_numbers[self.view.get_rows(item_ids)].tolist())

    def get_servable_mask(self, rows: IntArray) -> BoolArray:
        """Return a mask of the `rows` that are eligible and not among `seen_cold_items`.

        A cold item has no repeat statistics, so `seen=auto` excludes it once it has been seen.
        """
        is_servable: BoolArray = self.eligibility.is_eligible[rows]
        if len(rows) and self.query.seen != "include":
            products = self.view.catalogue.product_numbers[rows]
            is_servable &= ~np.isin(products, self.seen_cold_items)
        return is_servable

    def _get_positive_rows(self, events: Sequence[Feedback]) -> list[int]:
        interpretation = self.view.pipeline.interpretation
        return self.view.get_rows(
            [event[ITEM_ID_INDEX] for event in events if get_strength(interpretation, event) > 0]
        )

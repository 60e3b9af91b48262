"""Availability, blocks, filters and boosts: the rules that do not depend on the user."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from domain.arrays import Array, BoolArray, IntArray
from domain.feedback import ITEM_ID_INDEX, Feedback
from engine.catalogue.catalogue import Catalogue
from engine.rules.filter_evaluator import bind_variables, evaluate_condition
from engine.rules.filter_parser import Anchor, Condition, Now
from engine.rules.rules import Boost, Rules, uses_variable


class ItemRules(NamedTuple):
    """Rules whose variables are bound. They are the cache key of an `Eligibility`."""

    filters: tuple[Condition, ...] = ()
    boosts: tuple[Boost, ...] = ()
    blocked_item_ids: tuple[str, ...] = ()


class Eligibility(NamedTuple):
    """The result of applying `ItemRules` to the catalogue, for one pipeline."""

    is_eligible: BoolArray  # [rows]
    boost_factors: Array | None  # [rows]; None without boosts
    max_boost_factor: float
    row_by_item_index: IntArray  # [pipeline items + 1] the row to serve, or -1; the last is -1
    excluded_items: IntArray  # the pipeline's item indices that have no eligible row


def bind_item_rules(
    rules: Rules, catalogue: Catalogue, anchor_events: Sequence[Feedback], now: float
) -> ItemRules:
    """Return `rules` with their variables bound to the items of `anchor_events` and to `now`."""
    filters = rules.filters
    boosts = rules.boosts
    if (filters or boosts) and (uses_variable(rules, Anchor) or uses_variable(rules, Now)):
        anchor_rows = find_rows(catalogue, [event[ITEM_ID_INDEX] for event in anchor_events])
        filters = tuple(
            bind_variables(condition, catalogue, anchor_rows, now) for condition in filters
        )
        boosts = tuple(
            Boost(bind_variables(condition, catalogue, anchor_rows, now), factor)
            for condition, factor in boosts
        )
    return ItemRules(filters, boosts, rules.blocked_item_ids)


def find_rows(catalogue: Catalogue, item_ids: Sequence[str]) -> list[int]:
    """Return the rows of those `item_ids` that are in `catalogue`."""
    return [row for row in map(catalogue.row_by_item_id.get, item_ids) if row is not None]


def compute_eligibility(
    catalogue: Catalogue, item_products: IntArray, variant_rows: IntArray, rules: ItemRules
) -> Eligibility:
    """Apply `rules` to `catalogue`. A product is eligible if any of its variants is.

    `item_products` maps a pipeline's item indices to product numbers. `variant_rows` holds the
    rows that belong to a group, in descending order of item id.
    """
    is_eligible = catalogue.is_available.copy()
    is_eligible[find_rows(catalogue, rules.blocked_item_ids)] = False
    for condition in rules.filters:
        is_eligible &= evaluate_condition(condition, catalogue)

    boost_factors = None
    max_boost_factor = 1.0
    if rules.boosts:
        boost_factors = np.ones(len(catalogue), np.float32)
        for condition, factor in rules.boosts:
            boost_factors[evaluate_condition(condition, catalogue)] *= factor
        max_boost_factor = float(boost_factors.max(initial=0, where=is_eligible))
        variant_rows = variant_rows[np.argsort(boost_factors[variant_rows], kind="stable")]

    row_by_product = np.full(len(catalogue.product_numbering.indices), -1)
    # The last assignment wins: the variant with the highest boost, and then the lowest id.
    for rows in (np.flatnonzero(is_eligible), variant_rows[is_eligible[variant_rows]]):
        row_by_product[catalogue.product_numbers[rows]] = rows
    item_rows = row_by_product[item_products]
    return Eligibility(
        is_eligible=is_eligible,
        boost_factors=boost_factors,
        max_boost_factor=max_boost_factor,
        row_by_item_index=np.append(item_rows, -1),
        excluded_items=np.flatnonzero(item_rows < 0),
    )

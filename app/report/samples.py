"""Selects example test cases for the report, with their items' display names."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from domain.items import Item, get_display_name, select_representatives
from training.backtest import Backtest

_SAMPLE_COUNT = 6
_MAX_HISTORY_LENGTH = 10


class Suggestion(NamedTuple):
    name: str
    is_hit: bool


class Sample(NamedTuple):
    group: str
    history: list[str]  # newest first
    omitted_count: int  # the history's older items, which are not shown
    suggestions: list[Suggestion]
    target_count: int


def get_product_names(items: Sequence[Item]) -> dict[str, str]:
    """Return the display name of each product in `items` whose attributes contain one."""
    return {
        product_id: name
        for product_id, item in select_representatives(items).items()
        if (name := get_display_name(item.attributes))
    }


def select_samples(backtest: Backtest, items: Sequence[Item]) -> list[Sample]:
    """Take cases from the groups round-robin. Their order is random, so there is no bias."""
    split = backtest.split
    names = {
        product_id: item.group_id for product_id, item in select_representatives(items).items()
    }
    names |= get_product_names(items)

    def get_name(item_index: int) -> str:
        product_id = split.item_ids[item_index]
        return names.get(product_id) or product_id

    def build_sample(group: str, row: int) -> Sample:
        case = split.cases.select_rows(np.array([row]))
        result = backtest.results["auto"]
        history = case.histories.select_positives().deduplicate_items().item[::-1]
        listed = zip(result.lists[row], result.is_hit[row].tolist(), strict=True)
        return Sample(
            group=group,
            history=[get_name(item) for item in history[:_MAX_HISTORY_LENGTH]],
            omitted_count=len(history[_MAX_HISTORY_LENGTH:]),
            suggestions=[
                Suggestion(get_name(item), is_hit) for item, is_hit in listed if item >= 0
            ],
            target_count=len(case.targets.item),
        )

    cases_by_group = [
        [(group, int(row)) for row in np.flatnonzero(is_member)[:_SAMPLE_COUNT]]
        for group, is_member in split.get_user_segments().items()
    ]
    interleaved_cases = filter(None, chain(*zip_longest(*cases_by_group)))
    return [build_sample(group, row) for group, row in islice(interleaved_cases, _SAMPLE_COUNT)]

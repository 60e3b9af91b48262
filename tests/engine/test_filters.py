"""The filter language, on fixed examples and against a reference implementation."""

import json
import operator
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.attributes import normalise_attribute_name
from domain.items import Item
from engine.catalogue.catalogue import Catalogue
from engine.rules.filter_evaluator import bind_variables, evaluate_condition
from engine.rules.filter_parser import FilterError, parse_filter

NOW = 1_740_000_000  # 2025-02-19T21:20:00Z
ITEMS = {
    "mug": {"Category": "Mugs", "price": 8, "tags": ["Red", "sale"], "added": "2025-02-18T12:00Z"},
    "cup": {"category": "cups", "price": "19.5", "tags": [], "added": "2025-02-01", "eco": True},
    "pot": {"category": 'tea "pots"', "price": 20.0, "added": NOW * 1000, "eco": "no"},
    "007": {"shoe size": "042", "order": 1},
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def build_items(attributes_by_id):
    return [
        Item(item_id, attributes=attributes) for item_id, attributes in attributes_by_id.items()
    ]


def build_catalogue(attributes_by_id):
    catalogue = Catalogue()
    catalogue.update_items(build_items(attributes_by_id))
    return catalogue


def filter_item_ids(catalogue, text, anchor_rows=()):
    condition = bind_variables(parse_filter(text), catalogue, anchor_rows, NOW)
    mask = evaluate_condition(condition, catalogue)
    return [catalogue.item_ids[row] for row in np.flatnonzero(mask)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('category in ["mugs", "cups"] and price < 20', "mug cup"),
        ("CATEGORY = 'MUGS' OR Price >= 20", "mug pot"),
        ('category == "tea \\"pots\\""', "pot"),
        ('category not in ("mugs", "cups")', "pot 007"),
        ('category != "mugs" and category is not missing', "cup pot"),
        ("price == null", "007"),
        ("tags is missing", "cup pot 007"),
        ('"red" in tags', "mug"),
        ('tags in ["sale", "x"]', "mug"),
        ("tags in []", ""),
        ("price > 10 or price < 9 and eco", "cup pot"),
        ("not not eco", "cup"),
        ("eco == false", "pot"),
        ("price == 20 or price == '8'", "mug pot"),
        ("age(added) < 48h", "mug pot"),
        ("added >= 1739000000", "mug pot"),
        ("added < 1739000000000", "cup"),
        ("added <= now - 2w", "cup"),
        ('added >= "2025-02-18"', "mug pot"),
        ("`shoe size` == 42 and shoe_size == '042' and shoe_size != '42'", "007"),
        ("order == 1 and item_id == '007'", "007"),
        ("category == anchor.category", "mug"),
        ("price <= anchor.price * 2.45", "mug cup"),
        ("eco == anchor.eco", ""),
    ],
)
def test_filter_selects_expected_items(text, expected):
    assert filter_item_ids(build_catalogue(ITEMS), text, anchor_rows=[0]) == expected.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("price <", "at position 8, found the end; expected a number"),
        ("category == mugs", "at position 13, found 'mugs'; expected a number, text in quotes"),
        ("price < 20 && eco", "at position 12, found '&& eco'"),
        ("(price < 20", "at position 12, found the end"),
        ('price < "cheap"', "at position 7, < needs a number"),
        ("age(added) < 48", "expected a duration such as 48h"),
        (" or ".join(["a"] * 51), "at most 50 comparisons"),
        ("(" * 4001, "at most 4,000 characters"),
    ],
)
def test_syntax_error_reports_position_and_expected_tokens(text, message):
    with pytest.raises(FilterError) as raised:
        parse_filter(text)
    assert message in str(raised.value)


TOKENS = "a b ( ) [ ] , and or not in is missing == != < >= 1 "
TOKENS += '-2.5 1e999 "x" \' ` true now - 4h age( anchor. *'


@seeded
@given(st.lists(st.sampled_from(TOKENS.split()), max_size=9).map(" ".join) | st.text())
def test_arbitrary_text_parses_or_raises_filter_error(text):
    with suppress(FilterError):
        assert set(filter_item_ids(build_catalogue(ITEMS), text, [0])) <= ITEMS.keys()


NUMBERS = st.integers(0, 4)
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "==": operator.eq}
CATALOGUES = st.dictionaries(
    st.sampled_from("pqrstu"),
    st.dictionaries(st.sampled_from("ab"), NUMBERS | st.lists(NUMBERS, max_size=3)),
)


class GeneratedFilter(NamedTuple):
    text: str
    predicate: Callable[[dict], bool]  # the reference implementation


def build_comparison(name, symbol, number):
    def compare_values(attributes):
        return any(OPERATORS[symbol](value, number) for value in np.ravel(attributes.get(name, [])))

    return GeneratedFilter(f"{name} {symbol} {number}", compare_values)


def join_filters(keyword, left, right):
    combine = all if keyword == "and" else any
    return GeneratedFilter(
        f"({left.text}) {keyword} ({right.text})",
        lambda attributes: combine([left.predicate(attributes), right.predicate(attributes)]),
    )


def negate_filter(operand):
    return GeneratedFilter(
        f"not ({operand.text})", lambda attributes: not operand.predicate(attributes)
    )


FILTERS = st.recursive(
    st.builds(build_comparison, st.sampled_from("ab"), st.sampled_from([*OPERATORS]), NUMBERS),
    lambda operands: (
        st.builds(join_filters, st.sampled_from(["and", "or"]), operands, operands)
        | operands.map(negate_filter)
    ),
    max_leaves=6,
)


@seeded
@given(FILTERS, CATALOGUES, CATALOGUES)
def test_filter_matches_reference_across_catalogue_updates(generated, initial_items, changes):
    def select_expected_ids(items):
        return [item_id for item_id, attributes in items.items() if generated.predicate(attributes)]

    catalogue = build_catalogue(initial_items)
    assert filter_item_ids(catalogue, generated.text) == select_expected_ids(initial_items)
    catalogue.update_items(build_items(changes))
    expected_ids = select_expected_ids(initial_items | changes)
    assert filter_item_ids(catalogue, generated.text) == expected_ids


def test_large_numbers_are_compared_in_numeric_order():
    catalogue = build_catalogue({"small": {"size": 9 * 10**13}, "large": {"size": 2 * 10**14}})
    assert filter_item_ids(catalogue, "size > 1e14") == ["large"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("age(published) < 2h", "recent current"),
        ("age(published) <= 3h", "old recent current"),
        ("age(published) <= 0s", "current"),
        ("age(published) > 2h", "old both"),
        ("published > now", "future both compact"),
        ('published >= "2025-02-21"', "future both compact"),
    ],
)
def test_future_date_has_no_age(text, expected):
    dates = {"old": NOW - 3 * 3600, "recent": NOW - 60, "current": NOW, "future": "2025-02-21"}
    dates |= {"both": ["2025-01-01", "2025-03-01"], "compact": 20250221}
    catalogue = build_catalogue({item_id: {"published": date} for item_id, date in dates.items()})
    assert filter_item_ids(catalogue, text) == expected.split()


@pytest.mark.parametrize("value", ["Déco", "tea 🍵", 'a\tb\n"c"', "back\\u00e9", "a/b"])
def test_filter_strings_accept_json_escapes(value):
    catalogue = build_catalogue({"match": {"category": value}, "other": {"category": "x"}})
    assert filter_item_ids(catalogue, f"category == {json.dumps(value)}") == ["match"]


def measure_memory_growth(build_item, filter_text):
    """Return the bytes that the last 20 of 24 rewrites of 200 items add to a catalogue."""
    catalogue = Catalogue()
    sizes = []
    tracemalloc.start()
    try:
        for revision in range(24):
            catalogue.update_items(
                [build_item(str(n), f"{revision:03}-{n:0200}") for n in range(200)]
            )
            assert filter_item_ids(catalogue, filter_text.format(f"{revision:03}-{7:0200}")) == [
                "7"
            ]
            normalise_attribute_name.cache_clear()  # bounded, and shared by all catalogues
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return max(sizes[4:]) - max(sizes[:4])


@pytest.mark.parametrize(
    ("build_item", "filter_text"),
    [
        (lambda item_id, text: Item(item_id, attributes={"stamp": text}), 'stamp == "{}"'),
        (lambda item_id, text: Item(item_id, attributes={text: True}), "`{}`"),
        (lambda item_id, text: Item(item_id, group_id=text), 'group_id == "{}"'),
    ],
    ids=["value", "name", "group"],
)
def test_rewritten_values_are_freed(build_item, filter_text):
    assert measure_memory_growth(build_item, filter_text) < 300_000

"""The business rules of a request: filters, boosts, diversity caps, blocked and pinned items."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from engine.rules.filter_parser import (
    Anchor,
    Comparison,
    Condition,
    FilterError,
    Now,
    iterate_comparisons,
    parse_filter,
)

_DEFAULT_BOOST_FACTOR = 2.0
_MAX_BOOST_FACTOR = 1000
_BOOST = re.compile(r"(?P<filter>.*)\^\s*(?P<factor>\d+(?:\.\d+)?|\.\d+)\s*", re.DOTALL)
_DIVERSITY_CAP = re.compile(r"(.*):\s*(\d{1,4})\s*", re.DOTALL)


class Boost(NamedTuple):
    condition: Condition
    factor: float  # divides the rank of a matching item


class DiversityCap(NamedTuple):
    attribute: str
    max_count: int  # of the items on a page that share a value of `attribute`


class Rules(NamedTuple):
    filters: tuple[Condition, ...] = ()
    boosts: tuple[Boost, ...] = ()
    diversity_caps: tuple[DiversityCap, ...] = ()
    blocked_item_ids: tuple[str, ...] = ()
    pinned_item_ids: tuple[str, ...] = ()
    new_share: float = 0.0  # the fraction of ranks that is reserved for cold-start items


@lru_cache(maxsize=1024)
def collect_attribute_names(rules: Rules) -> frozenset[str]:
    """Return the name of every attribute that `rules` reads."""
    names = {cap.attribute for cap in rules.diversity_caps}
    for comparison in _iterate_rule_comparisons(rules):
        names.add(comparison.name)
        names.update(value.name for value in comparison.values if isinstance(value, Anchor))
    return frozenset(names)


@lru_cache(maxsize=1024)
def uses_variable(rules: Rules, variable_type: type[Now] | type[Anchor]) -> bool:
    return any(
        isinstance(value, variable_type)
        for comparison in _iterate_rule_comparisons(rules)
        for value in comparison.values
    )


def _iterate_rule_comparisons(rules: Rules) -> Iterator[Comparison]:
    for condition in (*rules.filters, *(boost.condition for boost in rules.boosts)):
        yield from iterate_comparisons(condition)


def parse_boost(text: str) -> Boost:
    """Parse `FILTER` or `FILTER ^ FACTOR`."""
    if not (match := _BOOST.fullmatch(text)):
        return Boost(parse_filter(text), _DEFAULT_BOOST_FACTOR)
    factor = float(match["factor"])
    min_factor = 1 / _MAX_BOOST_FACTOR
    if not min_factor <= factor <= _MAX_BOOST_FACTOR:
        raise FilterError(f"expected a factor from {min_factor} to {_MAX_BOOST_FACTOR:,}")
    return Boost(parse_filter(match["filter"]), factor)


def parse_diversity_cap(text: str) -> DiversityCap:
    """Parse `ATTRIBUTE` or `ATTRIBUTE:MAX_COUNT`."""
    match = _DIVERSITY_CAP.fullmatch(text)
    name, max_count = match.groups() if match else (text, 1)
    if not name.strip() or int(max_count) < 1:
        raise FilterError("expected an attribute and a count of 1 or more, such as brand:2")
    return DiversityCap(name.strip(), int(max_count))

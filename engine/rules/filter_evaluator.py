"""Evaluation of filter conditions over the catalogue."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from domain.arrays import Array, BoolArray
from domain.attributes import parse_number, parse_seconds
from domain.timestamps import MAX_UNIX_SECONDS, MIN_UNIX_TIME, convert_to_seconds
from engine.catalogue.catalogue import Catalogue
from engine.catalogue.columns import NO_VALUE, Column, normalise_values
from engine.rules.filter_parser import Anchor, BoolOp, Comparison, Condition, Now, Operand

_INEQUALITIES: dict[str, Callable[..., Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_INTERVAL_STARTS = {"after": np.greater, "since": np.greater_equal}


def bind_variables(
    condition: Condition,
    catalogue: Catalogue,
    anchor_rows: Sequence[int],
    now: float,
    *,
    is_negated: bool = False,
) -> Condition:
    """Substitute `now` and the attributes of `anchor_rows` into `condition`.

    Equal bound conditions can share a cached result. If `anchor_rows` is empty, a comparison with
    the anchor excludes no item.
    """
    if isinstance(condition, BoolOp):
        is_negated ^= condition.operator == "not"
        operands = (
            bind_variables(operand, catalogue, anchor_rows, now, is_negated=is_negated)
            for operand in condition.operands
        )
        return BoolOp(condition.operator, tuple(operands))
    if not anchor_rows and any(isinstance(value, Anchor) for value in condition.values):
        return Comparison("item_id", "in" if is_negated else "present")  # a constant
    values: list[Operand] = []
    for value in condition.values:
        if isinstance(value, Now):
            values.append(Now(now + value.offset_seconds))
        elif isinstance(value, Anchor):
            values += _resolve_anchor(value, catalogue, anchor_rows)
        else:
            values.append(value)
    return condition._replace(values=tuple(dict.fromkeys(values)))


def _resolve_anchor(
    anchor: Anchor, catalogue: Catalogue, rows: Sequence[int]
) -> Iterator[str | float]:
    for value in catalogue.get_values(anchor.name, rows):
        for text in normalise_values(value):
            if anchor.factor is None:
                yield text
            elif (number := parse_number(text)) is not None:
                yield number * anchor.factor


def evaluate_condition(condition: Condition, catalogue: Catalogue) -> BoolArray:
    """Return a mask of the rows that satisfy `condition`, whose variables must be bound.

    A list satisfies a comparison if any of its elements does.
    """
    if isinstance(condition, Comparison):
        column = catalogue.get_column(condition.name)
        return column.match_rows(_match_codes(condition, column))
    masks = (evaluate_condition(operand, catalogue) for operand in condition.operands)
    if condition.operator == "not":
        return ~next(masks)
    return reduce(np.logical_and if condition.operator == "and" else np.logical_or, masks)


def _match_codes(comparison: Comparison, column: Column) -> BoolArray:
    """Return a mask of the codes of `column` whose values satisfy `comparison`."""
    _, operator, values = comparison
    mask = np.full(len(column.numbers), operator == "present")
    if operator == "in":
        strings = [value for value in values if isinstance(value, str)]
        numbers = [value for value in values if isinstance(value, float)]
        mask[[column.code_by_text.get(text, NO_VALUE) for text in normalise_values(strings)]] = True
        mask |= np.isin(column.numbers, numbers)
    elif operator in _INTERVAL_STARTS:
        bounds = [value.offset_seconds for value in values if isinstance(value, Now)]
        mask = _INTERVAL_STARTS[operator](column.times, bounds[0])
        mask &= column.times <= bounds[-1]
    elif operator in _INEQUALITIES:
        for bound in values:
            mask |= _compare_with_bound(column, _INEQUALITIES[operator], bound)
    mask[NO_VALUE] = False
    return mask


def _compare_with_bound(
    column: Column, compare: Callable[[Array, float], BoolArray], bound: Operand
) -> BoolArray:
    """Compare each code's value with `bound`, as times or as numbers."""
    if isinstance(bound, Now):
        return compare(column.times, bound.offset_seconds)
    number = bound if isinstance(bound, float) else parse_number(str(bound))
    if number is None:
        seconds = parse_seconds(str(bound))
        return compare(column.times, math.nan if seconds is None else seconds)
    # Against a date, or a number too large for Unix seconds, `bound` is a Unix time.
    seconds = convert_to_seconds(number)
    is_time = ~(column.numbers < MAX_UNIX_SECONDS) & (seconds >= MIN_UNIX_TIME)
    if number >= MAX_UNIX_SECONDS:  # two large numbers keep their numeric order
        is_time &= np.isnan(column.numbers)
    return np.where(is_time, compare(column.times, seconds), compare(column.numbers, number))

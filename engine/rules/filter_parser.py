"""The parser of the filter language, such as `category in ["mugs"] and price < 20`."""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from domain.attributes import parse_number, parse_seconds
from domain.timestamps import SECONDS_PER_DAY, SECONDS_PER_HOUR

MAX_FILTER_LENGTH = 4000
_MAX_COMPARISON_COUNT = 50
_MAX_FLOAT_DIGITS = 15
_SECONDS_PER_UNIT = {
    "s": 1,
    "m": 60,
    "h": SECONDS_PER_HOUR,
    "d": SECONDS_PER_DAY,
    "w": 7 * SECONDS_PER_DAY,
}
_AGE_OPERATORS = {"<": "after", "<=": "since", ">": "<", ">=": "<="}
_ESCAPE = re.compile(r"((?:\\u[0-9a-fA-F]{4})+|\\[bfnrt])|\\(.)", re.DOTALL)

_GRAMMAR = r"""
?disjunction: conjunction
     | conjunction (_OR conjunction)+      -> build_or
?conjunction: operand
     | operand (_AND operand)+             -> build_and
?operand: _NOT operand                     -> build_not
     | "(" disjunction ")"
     | NAME                                -> build_flag
     | NAME _EQUALS values                 -> build_in
     | NAME _IN values                     -> build_in
     | NAME (_DIFFERS | _NOT _IN) values   -> build_not_in
     | TEXT _IN NAME                       -> build_contains
     | NAME INEQUALITY value               -> build_inequality
     | NAME (_IS | _EQUALS) _MISSING       -> build_missing
     | NAME (_IS _NOT | _DIFFERS) _MISSING -> build_present
     | _AGE NAME ")" INEQUALITY DURATION   -> build_age
values: (value | "[" (value ("," value)*)? "]" | "(" value ("," value)* ")") -> build_values
value: TEXT                                -> build_text
     | NUMBER                              -> build_number
     | BOOLEAN                             -> build_boolean
     | _NOW (SIGN DURATION)?               -> build_now
     | _ANCHOR NAME ("*" NUMBER)?          -> build_anchor

_OR.2: /or\b/i
_AND.2: /and\b/i
_NOT.2: /not\b/i
_IN.2: /in\b/i
_IS.2: /is\b/i
_MISSING.2: /(missing|null)\b/i
_NOW.2: /now\b(\(\))?/i
_AGE.2: /age\s*\(/i
_ANCHOR.2: /anchor\./i
_EQUALS: /==?/
_DIFFERS: "!="
INEQUALITY: /[<>]=?/
SIGN: /[-+]/
BOOLEAN.2: /(true|false)\b/i
NAME: /[^\W\d]\w*|`[^`]+`/
TEXT: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'/s
NUMBER: /-?(\d+(\.\d+)?|\.\d+)(e[-+]?\d+)?(?![\w.])/i
DURATION: /\d+(\.\d+)?[smhdw]\b/
%ignore /\s+/
"""
_TOKEN_DESCRIPTIONS = {
    "NAME": "an attribute",
    "INEQUALITY": "a comparison",
    "NUMBER": "a number",
    "BOOLEAN": "text in quotes",  # TEXT can also start a condition, where it is no useful hint
    "DURATION": "a duration such as 48h",
    "_AND": "`and`, `or`",
    "_IN": "`in`",
    "_MISSING": "`missing`",
    "RPAR": "`)`",
    "RSQB": "`]`",
    "COMMA": "`,`",
}


class FilterError(ValueError):
    """A filter, a boost or a diversity cap is invalid."""


class Now(NamedTuple):
    offset_seconds: float  # from the request's time; after `bind_variables`, from the Unix epoch


class Anchor(NamedTuple):
    """An attribute of the query's anchor items, optionally multiplied by `factor`."""

    name: str
    factor: float | None


type Operand = str | float | Now | Anchor


class Comparison(NamedTuple):
    name: str
    # `in`, `present`, an inequality such as `<=`, or a time interval whose start is exclusive
    # (`after`) or inclusive (`since`).
    operator: str
    values: tuple[Operand, ...] = ()


class BoolOp(NamedTuple):
    operator: str  # `and`, `or` or `not`
    operands: tuple[Condition, ...]


Condition = Comparison | BoolOp


def iterate_comparisons(condition: Condition) -> Iterator[Comparison]:
    if isinstance(condition, Comparison):
        yield condition
    else:
        for operand in condition.operands:
            yield from iterate_comparisons(operand)


@lru_cache(maxsize=1024)
def parse_filter(text: str) -> Condition:
    """Parse `text`, or raise `FilterError` with the position of the first error."""
    if len(text) > MAX_FILTER_LENGTH:
        raise FilterError(f"expected at most {MAX_FILTER_LENGTH:,} characters")
    parser = _get_parser().parse_interactive(text)
    try:
        condition: Condition = parser.resume_parse()
    except UnexpectedInput as error:
        is_at_end = getattr(getattr(error, "token", None), "type", None) == "$END"
        offset = len(text) if is_at_end else error.pos_in_stream or 0
        found = repr(text[offset : offset + 20]) if text[offset:] else "the end"
        accepted_tokens = parser.choices()
        expected = ", ".join(
            description
            for token, description in _TOKEN_DESCRIPTIONS.items()
            if token in accepted_tokens
        )
        raise FilterError(f"at position {offset + 1}, found {found}; expected {expected}") from None
    return condition


@cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, start="disjunction", parser="lalr", transformer=_ConditionBuilder())


def _join_conditions(operator: str, operands: tuple[Condition, ...]) -> Condition:
    condition = BoolOp(operator, operands)
    if sum(1 for _ in iterate_comparisons(condition)) > _MAX_COMPARISON_COUNT:
        raise FilterError(
            f"expected at most {_MAX_COMPARISON_COUNT} comparisons; use `in` for a list of values"
        )
    return condition


@v_args(inline=True)
class _ConditionBuilder(Transformer[Token, Any]):
    """Has one method for each alias in `_GRAMMAR`."""

    def build_or(self, *operands: Condition) -> Condition:
        return _join_conditions("or", operands)

    def build_and(self, *operands: Condition) -> Condition:
        return _join_conditions("and", operands)

    def build_not(self, operand: Condition) -> Condition:
        if isinstance(operand, BoolOp) and operand.operator == "not":
            return operand.operands[0]
        return BoolOp("not", (operand,))

    def build_flag(self, name: Token) -> Condition:
        return self.build_in(name, tuple(self.build_boolean("true")))

    def build_in(self, name: Token, values: tuple[Operand, ...]) -> Condition:
        return Comparison(name.strip("`"), "in", values)

    def build_not_in(self, name: Token, values: tuple[Operand, ...]) -> Condition:
        return self.build_not(self.build_in(name, values))

    def build_contains(self, literal: Token, name: Token) -> Condition:
        return self.build_in(name, (self.build_text(literal),))

    def build_inequality(
        self, name: Token, operator: Token, value: Operand | list[str]
    ) -> Condition:
        is_unordered_text = (
            isinstance(value, str) and parse_number(value) is None and parse_seconds(value) is None
        )
        if is_unordered_text or isinstance(value, list):
            raise FilterError(
                f"at position {(operator.start_pos or 0) + 1}, {operator} needs a number, "
                'or a date such as "2025-03-01"'
            )
        return Comparison(name.strip("`"), str(operator), (value,))

    def build_present(self, name: Token) -> Condition:
        return Comparison(name.strip("`"), "present")

    def build_missing(self, name: Token) -> Condition:
        return self.build_not(self.build_present(name))

    def build_age(self, name: Token, operator: Token, duration: Token) -> Condition:
        """A future date has no age, so it satisfies neither `<` nor `>`."""
        upper_bound = (self.build_now(),) if operator.startswith("<") else ()
        bounds = (self.build_now("-", duration), *upper_bound)
        return Comparison(name.strip("`"), _AGE_OPERATORS[operator], bounds)

    def build_values(self, *values: Operand | list[str]) -> tuple[Operand, ...]:
        operands: list[Operand] = []
        for value in values:
            operands += value if isinstance(value, list) else [value]
        return tuple(operands)

    def build_text(self, literal: Token) -> str:
        """Decode JSON's escapes. A backslash before any other character is dropped."""
        return _ESCAPE.sub(lambda match: match[2] or json.loads(f'"{match[1]}"'), literal[1:-1])

    def build_number(self, literal: Token) -> str | float:
        """An integer that a float would round is an identifier, and is compared as text."""
        is_identifier = literal.isdecimal() and len(literal) > _MAX_FLOAT_DIGITS
        return str(literal) if is_identifier else float(literal)

    def build_boolean(self, literal: str) -> list[str]:
        """Return the spellings of the boolean `literal` in imported files."""
        return ["true", "yes", "1"] if literal.lower() == "true" else ["false", "no", "0"]

    def build_now(self, sign: str = "+", duration: str = "0s") -> Now:
        return Now(float(sign + duration[:-1]) * _SECONDS_PER_UNIT[duration[-1]])

    def build_anchor(self, name: Token, factor: Token | None = None) -> Anchor:
        return Anchor(name.strip("`"), None if factor is None else float(factor))

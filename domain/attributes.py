"""Attributes of items and users: their limits, names and values, over HTTP and in files."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import orjson
from pydantic import BeforeValidator, Field, PlainValidator, StrictBool, WithJsonSchema

from domain.events import Id, check_text
from domain.timestamps import MICROSECONDS_PER_SECOND, convert_to_seconds, parse_timestamp
from domain.validation import StrictModel

Attributes = Mapping[str, Any]  # each value is a string, a number, a boolean, or a list of them

MAX_ATTRIBUTE_COUNT = 500
MAX_ATTRIBUTE_BYTES = 2**20  # of all the attributes of one item or user, as JSON
_MAX_TEXT_LENGTH = 50_000
_MAX_LIST_LENGTH = 1000
_NUMBER = re.compile(r"-?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EXACT_DECIMAL = re.compile(r"-?\d{1,15}(\.\d+)?")


class AttributeLimitError(ValueError):
    """A change would make the stored attributes of an item or a user exceed a limit."""


@lru_cache(maxsize=4096)
def normalise_attribute_name(name: str) -> str:
    """Return `name` without case or punctuation, so that `Shoe Size` matches `shoe_size`."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def parse_number(text: str, *, decimal_only: bool = False) -> float | None:
    """Return the case-folded attribute value `text` as a number, or None if it is not one.

    `decimal_only` rejects exponents and integers of over 15 digits. They may be codes, such as the
    colour 123e45, and distinct codes can round to the same float.
    """
    pattern = _EXACT_DECIMAL if decimal_only else _NUMBER
    return float(text) if pattern.fullmatch(text) else None


def parse_seconds(text: str) -> float | None:
    """Return the attribute value `text` as seconds since 1970, or None if it is not a time."""
    if (number := parse_number(text)) is not None:
        return convert_to_seconds(number)
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return parse_timestamp(text) / MICROSECONDS_PER_SECOND
    return None


def check_accumulated_size(
    kind: str, entity_id: str, old_attributes: Attributes, new_attributes: Attributes
) -> None:
    """Raise `AttributeLimitError` if `new_attributes` exceed a limit and have grown.

    `old_attributes` that already exceed a limit may thus shrink. `kind` is "item" or "user".
    """
    if len(new_attributes) > max(MAX_ATTRIBUTE_COUNT, len(old_attributes)):
        excess = f"{len(new_attributes):,} attributes, and the limit is {MAX_ATTRIBUTE_COUNT}"
    else:
        byte_count = len(orjson.dumps(new_attributes))
        if byte_count <= MAX_ATTRIBUTE_BYTES or byte_count <= len(orjson.dumps(old_attributes)):
            return
        excess = f"{byte_count:,} bytes of attributes, and the limit is {MAX_ATTRIBUTE_BYTES:,}"
    raise AttributeLimitError(
        f"{kind} {entity_id!r} would have {excess}; set some to null to remove them"
    )


def check_attribute(value: object) -> object:
    """Return `value` if it is None, a valid scalar or a list of them; else raise `ValueError`."""
    if not isinstance(value, list):
        return None if value is None else _check_scalar(value)
    if len(value) > _MAX_LIST_LENGTH:
        raise ValueError(f"expected at most {_MAX_LIST_LENGTH:,} values")
    return [_check_scalar(element) for element in value]


def _check_scalar(value: object) -> object:
    if isinstance(value, str):
        if len(value) > _MAX_TEXT_LENGTH:
            raise ValueError(f"expected at most {_MAX_TEXT_LENGTH:,} characters")
        return check_text(value)
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("expected a number of at most 18 digits; send it as text")
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("expected text, a finite number, true, false, or a list of those")
    return value


def _check_attribute_count(attributes: object) -> object:
    """Count `attributes` first: pydantic applies `max_length` only after validating each one."""
    if isinstance(attributes, dict) and len(attributes) > MAX_ATTRIBUTE_COUNT:
        raise ValueError(f"expected at most {MAX_ATTRIBUTE_COUNT} attributes")
    return attributes


_SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}
_AttributeValue = Annotated[
    Any,
    PlainValidator(check_attribute),
    WithJsonSchema(
        {"anyOf": [_SCALAR_SCHEMA, {"type": "array", "items": _SCALAR_SCHEMA}, {"type": "null"}]}
    ),
]
_AttributeChanges = Annotated[
    dict[Id, _AttributeValue],
    BeforeValidator(_check_attribute_count),
    Field(
        default_factory=dict,
        max_length=MAX_ATTRIBUTE_COUNT,
        description="Merged with the stored attributes. A null value removes the attribute.",
    ),
]


class ItemChange(StrictModel):
    """An update to an item. An omitted field keeps its stored value."""

    item_id: Id
    available: StrictBool = Field(True, description="False excludes the item from every list.")
    group_id: Id | None = None
    attributes: _AttributeChanges


class UserChange(StrictModel):
    """An update to a user's attributes."""

    user_id: Id
    attributes: _AttributeChanges

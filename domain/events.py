"""The event schema and its validation, shared by the HTTP API and the file importer."""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from domain.timestamps import parse_timestamp
from domain.validation import StrictModel

MAX_ID_LENGTH = 256
MISSING_OWNER_MESSAGE = "an event needs a user_id or a session_id"
BASKET_PREFIX = "order:"  # of the session_id that an import assigns to an order with no owner
V1_IDENTITY_SIZE = 16  # bytes; a newer file_digest is shorter
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_id(value: object) -> str:
    """Return the string or integer `value` as an id, or raise `ValueError` if it is invalid."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str):
        raise ValueError("expected text or a whole number")
    if not 1 <= len(text) <= MAX_ID_LENGTH:
        raise ValueError(f"expected 1 to {MAX_ID_LENGTH} characters")
    if text.isprintable():
        return text
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("control characters are not allowed")
    return check_text(text)


def check_text(text: str) -> str:
    """Return `text`, or raise `UnicodeError` if it cannot be encoded as UTF-8."""
    if _SURROGATE.search(text):
        raise UnicodeError("expected UTF-8 text")
    return text


Id = Annotated[
    str,
    PlainValidator(check_id),
    WithJsonSchema({"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}),
]
_Timestamp = Annotated[
    int,
    PlainValidator(lambda value: parse_timestamp(str(value))),
    WithJsonSchema({"anyOf": [{"type": "string", "format": "date-time"}, {"type": "number"}]}),
]


class Event(StrictModel):
    """An interaction of a user or a session with an item."""

    user_id: Id | None = None
    item_id: Id
    type: Id | None = Field(None, description="Such as view, cart, purchase, dislike or return.")
    timestamp: _Timestamp | None = Field(
        None, description="RFC 3339, Unix time from 1973 on, or YYYYMMDD. Defaults to now."
    )
    rating: float | None = None
    quantity: float | None = Field(None, description="Negative for a return.")
    price: float | None = None
    value: float | None = Field(None, description="A count, such as plays or seconds watched.")
    session_id: Id | None = None
    order_id: Id | None = None
    event_id: Id | None = Field(None, description="An idempotency key, which makes retries safe.")
    request_id: Id | None = Field(None, description="The id of the list that led to the event.")

    @model_validator(mode="after")
    def _require_owner(self) -> Event:
        if self.user_id is None and self.session_id is None:
            raise ValueError(MISSING_OWNER_MESSAGE)
        return self


class EventRow(NamedTuple):
    """A validated event, ready to be inserted into the log."""

    user_id: str | None
    item_id: str
    type: str
    timestamp: int | None
    rating: float | None
    quantity: float | None
    price: float | None
    value: float | None
    session_id: str | None
    order_id: str | None
    event_id: str | None
    request_id: str | None
    position: float | None = None  # orders the events of a session that has no timestamps


@lru_cache(maxsize=1024)
def normalise_type_name(name: str) -> str:
    """Return the event type `name` in lower case, with underscores for spaces and hyphens."""
    return name.lower().replace(" ", "_").replace("-", "_")


def infer_event_type(
    type_name: str | None, order_id: str | None, rating: float | None, quantity: float | None
) -> str:
    """Normalise `type_name`, or infer it from `order_id`, `rating` and `quantity` if it is empty.

    An order's return or rating gets its own type, or it would be a duplicate of the purchase.
    """
    name = normalise_type_name(type_name or "")
    if quantity is not None and quantity < 0 and name in ("", "purchase"):
        return "return"
    if name:
        return name
    if (order_id or quantity) and not rating:
        return "purchase"
    return "view" if rating is None else "rating"


_EVENT_ID, _ORDER_ID, _ITEM_ID, _TYPE, _TIMESTAMP = map(
    EventRow._fields.index, ("event_id", "order_id", "item_id", "type", "timestamp")
)


def compute_v1_identity(row: tuple[Any, ...], table_digest: str | None = None) -> bytes:
    """Return the hash by which schema version 1 identified `row`, with the fields of `EventRow`.

    That version stored only this hash for an erased event, and for the source file of an untimed
    row, whose digest is `table_digest`.
    """
    parts: tuple[object, ...]
    if row[_EVENT_ID]:
        parts = ("event", row[_EVENT_ID])
    elif row[_ORDER_ID]:
        parts = ("order", row[_ORDER_ID], row[_ITEM_ID], row[_TYPE])
    else:
        parts = (table_digest, tuple(row)) if row[_TIMESTAMP] is None else tuple(row)
    return blake2b(orjson.dumps(parts), digest_size=V1_IDENTITY_SIZE).digest()

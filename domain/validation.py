"""The base model of every request body, and the text of validation errors."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, model_validator

_MAX_FIELD_COUNT = 50  # more than any subclass declares


class StrictModel(BaseModel, extra="forbid", allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, fields: object) -> object:
        """Reject too many `fields` early: an error for each of a million would take gigabytes."""
        if isinstance(fields, dict) and len(fields) > _MAX_FIELD_COUNT:
            raise ValueError(f"too many fields: expected only {', '.join(cls.model_fields)}")
        return fields


def get_error_message(error: Mapping[str, Any]) -> str:
    """Return the message of `error`, an entry of `ValidationError.errors()`, without its prefix."""
    message: str = error["msg"]
    return message.removeprefix("Value error, ")

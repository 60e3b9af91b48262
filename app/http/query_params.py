"""Parses and documents the URL parameters of the GET routes that receive the raw request."""

from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError

from app.errors import InvalidOptionError
from app.serving.options import ListOptions
from app.serving.requests import Options
from domain.events import MAX_ID_LENGTH, Id, check_id

_REPEATABLE_OPTIONS = ("filter", "boost", "diversify", "exclude")


class ParsedQuery(NamedTuple):
    options: Options
    viewer_id: str | None


@lru_cache(maxsize=256)  # a storefront sends few distinct query strings
def parse_list_options(query_string: bytes, model: type[ListOptions]) -> ParsedQuery:
    parsed = parse_query(query_string, model)
    return ParsedQuery(parsed.get_explicit_options(), getattr(parsed, "user_id", None))


def parse_query[Model: ListOptions](query_string: bytes, model: type[Model]) -> Model:
    """Validate `query_string` against `model`, with the same errors as FastAPI's validation."""
    query = parse_qs(query_string.decode(errors="replace"))
    for name, values in query.items():
        if len(set(values)) > 1 and name not in _REPEATABLE_OPTIONS:
            raise InvalidOptionError(name[:100], f"expected one value, got {len(values)}")
    fields: dict[str, Any] = {
        name: values if name in ("boost", "diversify") else values[0]
        for name, values in query.items()
    }
    if len(filters := query.get("filter", ())) > 1:  # keeping only one would drop a rule
        fields["filter"] = " and ".join(f"({condition})" for condition in filters)
    if "exclude" in query:
        # A value that is too long for one id must be a list. `resolve_options` splits the others.
        fields["exclude"] = [
            item_id
            for value in query["exclude"]
            for item_id in (value.split(",") if len(value) > MAX_ID_LENGTH else [value])
        ]
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        errors = [{**detail, "loc": ("query", *detail["loc"])} for detail in error.errors()]
        raise RequestValidationError(errors) from None


def parse_path_id(request: Request, name: str) -> str:
    """Return the path parameter `name` of `request`, validated as an id."""
    try:
        return check_id(request.path_params[name])
    except ValueError as error:
        detail = {"loc": ("path", name), "type": "value_error", "msg": str(error)}
        raise RequestValidationError([detail]) from None


def describe_parameters(
    model: type[ListOptions] = ListOptions, /, **path_examples: str
) -> dict[str, Any]:
    """Return the OpenAPI description of the ids in `path_examples` and the fields of `model`."""
    id_schema = TypeAdapter(Id).json_schema()
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": id_schema, "example": example}
        for name, example in path_examples.items()
    ]
    model_schema = model.model_json_schema()
    query_parameters = [
        {
            "name": name,
            "in": "query",
            "required": name in model_schema.get("required", ()),
            "description": schema.get("description", ""),
            "schema": schema,
        }
        for name, schema in model_schema["properties"].items()
    ]
    return {"parameters": path_parameters + query_parameters}

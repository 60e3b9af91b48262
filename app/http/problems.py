"""Converts errors to RFC 9457 problem documents."""

import json
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import torch
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException as StarletteHTTPException

from app.device_errors import describe_device_error
from app.errors import ConflictError, InvalidOptionError, NotFoundError, OverloadedError
from app.monitoring import metrics
from domain.validation import get_error_message
from models.errors import TrainingSpecError
from storage.errors import DatabaseDownError, ModelStoreDownError, UnusableModelError

MEDIA_TYPE = "application/problem+json"
ERROR_STATUS_CODES: dict[type[Exception], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    UnusableModelError: 409,
    TrainingSpecError: 422,
    ModelStoreDownError: 503,
}

_MAX_FIELD_ERRORS = 20
_RETRY_HEADERS = {"Retry-After": "1"}

logger = logging.getLogger("nextpick")


class FieldError(BaseModel):
    field: str
    message: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] = []


def get_error_status(error: Exception) -> int | None:
    """Return the status in ERROR_STATUS_CODES of the class of `error`, or of a base class."""
    statuses = (ERROR_STATUS_CODES.get(error_type) for error_type in type(error).__mro__)
    return next(filter(None, statuses), None)


def build_problem_response(
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    errors: Sequence[FieldError] = (),
) -> Response:
    title = HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, detail=detail, errors=list(errors))
    # `json` escapes a lone surrogate in a field's name; stricter encoders fail.
    return Response(json.dumps(problem.model_dump()), status, headers, MEDIA_TYPE)


def build_overload_error() -> HTTPException:
    """Count a shed request, and return its error."""
    metrics.shed_requests.inc()
    return HTTPException(503, "the service is overloaded; try again", _RETRY_HEADERS)


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_request: Request, error: RequestValidationError) -> Response:
        errors = map(_build_field_error, error.errors()[:_MAX_FIELD_ERRORS])
        return _build_validation_response([*errors])

    @app.exception_handler(InvalidOptionError)
    async def handle_invalid_option(_request: Request, error: InvalidOptionError) -> Response:
        field, message = error.args
        return _build_validation_response([FieldError(field=field, message=message)])

    @app.exception_handler(StarletteHTTPException)
    async def handle_http_error(_request: Request, error: StarletteHTTPException) -> Response:
        if isinstance(error.__cause__, RecursionError):
            detail = "the body is nested too deeply: no route takes over 5 levels"
            return build_problem_response(400, detail)
        return build_problem_response(error.status_code, error.detail, error.headers)

    async def handle_mapped_error(_request: Request, error: Exception) -> Response:
        return build_problem_response(get_error_status(error) or 500, str(error))

    for error_type in ERROR_STATUS_CODES:
        app.add_exception_handler(error_type, handle_mapped_error)

    @app.exception_handler(OverloadedError)
    async def handle_overload(request: Request, _error: OverloadedError) -> Response:
        return await handle_http_error(request, build_overload_error())

    @app.exception_handler(DatabaseDownError)
    async def handle_database_outage(_request: Request, error: DatabaseDownError) -> Response:
        logger.warning("%s", error)
        return build_problem_response(503, "the database is unavailable; try again", _RETRY_HEADERS)

    @app.exception_handler(torch.OutOfMemoryError)
    @app.exception_handler(torch.AcceleratorError)
    async def handle_device_error(_request: Request, error: RuntimeError) -> Response:
        detail = describe_device_error(error) or str(error)
        logger.warning("%s", detail)
        return build_problem_response(503, detail, _RETRY_HEADERS)


def _build_validation_response(errors: Sequence[FieldError]) -> Response:
    return build_problem_response(422, f"{errors[0].field}: {errors[0].message}", errors=errors)


def _build_field_error(error: Mapping[str, Any]) -> FieldError:
    """Convert a pydantic `error`, whose `loc` starts with "body", "query" or "path"."""
    location, *path = error["loc"]
    if error["type"] == "json_invalid":
        cause = f"{error['ctx']['error']} at character {path[0]}"
        return FieldError(field=location, message=f"not valid JSON: {cause}")
    if isinstance(error.get("input"), bytes):
        return FieldError(field=location, message="send JSON, with Content-Type: application/json")
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in path)
    return FieldError(field=field[1:] or location, message=get_error_message(error))

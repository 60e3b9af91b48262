"""Template rendering, form parsing and error messages, shared by all pages."""

from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError
from starlette.datastructures import MultiDict
from starlette.exceptions import HTTPException as StarletteHTTPException

from app.errors import InvalidOptionError, OverloadedError
from app.http.problems import ERROR_STATUS_CODES, get_error_status
from app.serving.worker import get_worker
from domain.items import get_display_name
from domain.timestamps import to_datetime
from domain.validation import get_error_message
from storage.errors import DatabaseDownError

HANDLED_ERRORS: tuple[type[Exception], ...] = (
    *ERROR_STATUS_CODES,
    ValidationError,
    InvalidOptionError,
    DatabaseDownError,
    OverloadedError,
)

_MAX_FORM_BYTES = 2**20
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def build_url(path: str, **query: Any) -> str:
    """Return the URL of the page `path`. Ids belong in `query`, where any text can be encoded."""
    query_string = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"/dashboard/{path}" + (f"?{query_string}" if query_string else "")


def _format_time(time: datetime | int | None) -> str:
    """Format `time`, which is a datetime or a Unix timestamp in microseconds."""
    if isinstance(time, int):
        time = to_datetime(time)
    return f"{time:%Y-%m-%d %H:%M}" if time else "—"


def _format_age(time: datetime) -> str:
    minutes = (datetime.now(UTC) - time).total_seconds() / 60
    if minutes < 120:
        return f"{max(minutes, 0):.0f} min"
    return f"{minutes / 60:.0f} hours" if minutes < 2880 else f"{minutes / 1440:.0f} days"


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, undefined=StrictUndefined
)
_templates.globals.update(build_url=build_url, error=None, is_refreshing=False)
_templates.filters |= {
    "format_time": _format_time,
    "format_age": _format_age,
    "format_count": "{:,.0f}".format,
    "format_percent": lambda ratio: "—" if ratio is None else f"{ratio:.1%}",
}


def render_page(
    request: Request, template_name: str, status_code: int = 200, **context: Any
) -> HTMLResponse:
    catalogue = get_worker(request).model_manager.catalogue

    def get_item_attributes(item_id: str) -> Any:
        row = catalogue.row_by_item_id.get(item_id)
        return {} if row is None else catalogue.attributes[row]

    html = _templates.get_template(f"{template_name}.html").render(
        path=request.url.path,
        is_signed_in=request.scope.get("role") == "admin",
        get_item_attributes=get_item_attributes,
        get_item_name=lambda item_id: get_display_name(get_item_attributes(item_id)) or item_id,
        **context,
    )
    return HTMLResponse(html, status_code, _RESPONSE_HEADERS)


def redirect_to(location: str) -> RedirectResponse:
    return RedirectResponse(location, 303)


def describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status code and the message for `error`."""
    if isinstance(error, ValidationError | RequestValidationError):
        first_error = error.errors()[0]
        field = " ".join(part for part in first_error["loc"] if isinstance(part, str))
        return 422, f"{field}: {get_error_message(first_error)}".lstrip(": ")
    if isinstance(error, InvalidOptionError):
        return 422, ": ".join(error.args)
    if isinstance(error, StarletteHTTPException):
        return error.status_code, error.detail
    message = str(error) or "the service is overloaded; try again"
    return get_error_status(error) or 503, message


async def _parse_form(request: Request) -> MultiDict:
    """Return the non-empty fields of the URL-encoded body of `request`."""
    if not 0 <= int(request.headers.get("content-length", -1)) <= _MAX_FORM_BYTES:
        raise HTTPException(413, "the form is over 1 MiB")
    fields = parse_qsl((await request.body()).decode(errors="replace"))
    return MultiDict([(name, value.strip()) for name, value in fields if value.strip()])


Form = Annotated[MultiDict, Depends(_parse_form)]

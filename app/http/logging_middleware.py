"""Assigns each request an id, and records its outcome in the metrics and the log."""

import logging
import re
from collections.abc import Iterable
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.problems import build_problem_response
from app.monitoring.metrics import RouteMetrics
from storage.repositories.served_lists import generate_request_id

_SLOW_REQUEST_SECONDS = 1.0
_AUDITED_PREFIXES = ("/admin", "/dashboard", "/users/")  # every write under these is logged
_UNMATCHED_ROUTE = "other"
_MAX_LOGGED_LENGTH = 300
# Matched on the raw path, because a rejected or misspelt request has no route.
_USER_IN_PATH = re.compile(
    r"(/(?:users?|recommend)/).+?(/(?:un)?merge)?\Z", re.DOTALL | re.IGNORECASE
)

logger = logging.getLogger("nextpick")


class LoggingMiddleware:
    """Logs errors, slow requests and administrative writes, or every request with `log_all`."""

    def __init__(self, app: ASGIApp, routes: Iterable[str], log_all: bool) -> None:
        self._app = app
        self._log_all = log_all
        self._metrics = {route: RouteMetrics(route) for route in (*routes, _UNMATCHED_ROUTE)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = generate_request_id()
        scope["request_id"] = request_id
        started_at = perf_counter()
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            logger.exception("a request failed", extra={"request_id": request_id})
            if not status:
                detail = f"internal error in Nextpick; see its log for request_id {request_id}"
                await build_problem_response(500, detail)(scope, receive, send_with_id)
        seconds = perf_counter() - started_at
        route = getattr(scope.get("route"), "path", _UNMATCHED_ROUTE)
        self._metrics.get(route, self._metrics[_UNMATCHED_ROUTE]).record_request(status, seconds)
        is_audited = route.startswith(_AUDITED_PREFIXES) and scope["method"] != "GET"
        is_error = status >= 400 and route != "/ready"
        if self._log_all or is_error or is_audited or seconds > _SLOW_REQUEST_SECONDS:
            _log_request(scope, status, seconds)
        return None


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    """Omit the query, the body and user ids, because erasure cannot remove them from the log."""
    fields = {
        "request_id": scope["request_id"],
        "method": scope["method"],
        "path": _USER_IN_PATH.sub(r"\1{user}\2", scope["path"][:_MAX_LOGGED_LENGTH]),
        "status": status,
        "milliseconds": round(seconds * 1000, 1),
    }
    if caller_request_id := dict(scope["headers"]).get(b"x-request-id"):
        fields["caller_request_id"] = caller_request_id[:_MAX_LOGGED_LENGTH].decode("latin-1")
    logger.info("a request ended", extra=fields)

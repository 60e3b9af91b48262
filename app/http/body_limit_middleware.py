"""Limits the size and the duration of each request body, and the memory of all bodies together."""

import asyncio
import time
from contextlib import ExitStack

from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import OverloadedError
from app.http.problems import build_overload_error, build_problem_response
from app.serving.backpressure import BackpressureLimit

DASHBOARD_PATH = "/dashboard"
UPLOAD_PATH = "/admin/imports"
MAX_BODY_BYTES = 16 * 2**20
MAX_UPLOAD_BYTES = 2**30  # an upload is streamed to disk

_LARGE_BODY_BYTES = 2**16
_MAX_BUFFERED_BYTES = 4 * MAX_BODY_BYTES  # of all large bodies
_BODY_TIMEOUT_SECONDS = 30
_MIN_BODY_BYTES_PER_SECOND = 10_000


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._api_memory = BackpressureLimit(_MAX_BUFFERED_BYTES)
        # Separate, because the sign-in form needs no key.
        self._dashboard_memory = BackpressureLimit(MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_upload = scope["path"] == UPLOAD_PATH
        max_bytes = MAX_UPLOAD_BYTES if is_upload else MAX_BODY_BYTES
        for name, value in scope["headers"]:
            if name == b"content-length" and int(value) > max_bytes:  # the parser validated it
                response = build_problem_response(413, _format_size_error(max_bytes))
                return await response(scope, receive, send)
        if scope["method"] == "GET":  # no route reads its body
            return await self._app(scope, receive, send)
        memory_limit = None if is_upload else self._select_memory_limit(scope["path"])
        with ExitStack() as reservations:
            receive = _limit_receive(receive, max_bytes, memory_limit, reservations)
            return await self._app(scope, receive, send)

    def _select_memory_limit(self, path: str) -> BackpressureLimit:
        return self._dashboard_memory if path.startswith(DASHBOARD_PATH) else self._api_memory


def _limit_receive(
    receive: Receive,
    max_bytes: int,
    memory_limit: BackpressureLimit | None,
    reservations: ExitStack,
) -> Receive:
    """Wrap `receive`. Memory is reserved as bytes arrive, so a stalled caller blocks no other."""
    received_bytes = 0
    started_at = time.monotonic()

    async def receive_within_limits() -> Message:
        nonlocal received_bytes
        lag = time.monotonic() - started_at - received_bytes / _MIN_BODY_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS - max(lag, 0)):
                message = await receive()
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            if memory_limit and received_bytes > _LARGE_BODY_BYTES:
                reservations.enter_context(memory_limit.reserve_capacity(chunk_bytes))
        except TimeoutError:
            detail = (
                f"the body paused for {_BODY_TIMEOUT_SECONDS} seconds, or averaged under "
                f"{_MIN_BODY_BYTES_PER_SECOND:,} bytes a second"
            )
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        except OverloadedError:
            raise build_overload_error() from None
        if received_bytes > max_bytes:
            raise HTTPException(413, _format_size_error(max_bytes))
        return message

    return receive_within_limits


def _format_size_error(max_bytes: int) -> str:
    return f"the body is over {max_bytes // 2**20:,} MiB"

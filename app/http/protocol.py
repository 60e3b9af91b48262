"""Enforces the limits that uvicorn lacks: header size, read timeouts and the connection count."""

import asyncio
import time
from collections import OrderedDict
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.http.limits import (
    HEADER_TIMEOUT_SECONDS,
    IDLE_TIMEOUT_SECONDS,
    MAX_HEADER_BYTES,
    MAX_HEADER_COUNT,
    MAX_PIPELINED_REQUESTS,
    MAX_UNREAD_BYTES,
    get_connection_limit,
)
from app.http.problems import build_problem_response

_connections: set[LimitedProtocol] = set()
# The connections that wait for their client, least recently active first, with their deadlines.
_deadlines: OrderedDict[LimitedProtocol, float] = OrderedDict()
# The connections whose write buffer is full, oldest first.
_write_paused: dict[LimitedProtocol, asyncio.Transport] = {}


class LimitedProtocol(HttpToolsProtocol):
    """A connection that waits for its client has a deadline, and can be evicted to admit another.
    One whose request is being processed is exempt from both.

    The overridden methods are asyncio's and httptools' callbacks, except `on_response_complete`.
    """

    _header_bytes = 0
    _header_count = 0
    _pending_count = 0  # requests minus responses: -1 if a response precedes the end of the body
    _is_reading_body = False
    _is_rejected = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        self._schedule_check(HEADER_TIMEOUT_SECONDS)
        _connections.add(self)
        if _deadlines and len(_connections) > get_connection_limit():
            next(iter(_deadlines))._abort_connection()
        self._set_deadline(HEADER_TIMEOUT_SECONDS)
        if len(_connections) > get_connection_limit():
            self._reject_request(503, "every connection is busy; try again", {"Retry-After": "1"})

    def connection_lost(self, exc: Exception | None) -> None:
        self._unregister_connection()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        """Count the bytes since the parser last made progress, which bounds trailers too."""
        while data and not (self._is_rejected or self._transport.is_closing()):
            if not (max_bytes := MAX_HEADER_BYTES - self._header_bytes):
                self._reject_request(431, f"the URL and headers exceed {MAX_HEADER_BYTES:,} bytes")
                return
            chunk = data[:max_bytes]
            data = data[max_bytes:]
            self._header_bytes += len(chunk)
            super().data_received(chunk)

    def on_message_begin(self) -> None:
        if self._pending_count >= MAX_PIPELINED_REQUESTS:
            raise ValueError("too many pipelined requests")  # uvicorn responds with 400
        super().on_message_begin()
        self._header_count = 0
        if not self._pending_count:
            self._set_deadline(HEADER_TIMEOUT_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1
        if self._header_count > MAX_HEADER_COUNT:
            raise ValueError("too many headers")  # uvicorn responds with 400
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._is_reading_body = True
        self._record_progress()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._record_progress()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_reading_body = False
        self._header_bytes = 0
        self._pending_count += 1
        self._update_deadline()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._pending_count -= 1
        self._update_deadline()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        _write_paused[self] = self._transport
        self._update_deadline()
        transports = _write_paused.values()
        unread_bytes = sum(transport.get_write_buffer_size() for transport in transports)
        while unread_bytes > MAX_UNREAD_BYTES and (oldest := next(iter(_write_paused))) is not self:
            unread_bytes -= oldest._transport.get_write_buffer_size()
            oldest._abort_connection()

    def resume_writing(self) -> None:
        super().resume_writing()
        _write_paused.pop(self, None)
        self._update_deadline()

    def _record_progress(self) -> None:
        """Extend the deadline, unless the response has already been sent.

        BodyLimitMiddleware limits the total duration of a body.
        """
        self._header_bytes = 0
        if not self._pending_count:
            self._set_deadline(IDLE_TIMEOUT_SECONDS)

    def _update_deadline(self) -> None:
        if self._pending_count > 0 and self not in _write_paused:
            _deadlines.pop(self, None)
        else:
            self._set_deadline(IDLE_TIMEOUT_SECONDS)

    def _set_deadline(self, timeout: float) -> None:
        if self in _connections:  # a response can complete after its connection was lost
            _deadlines[self] = time.monotonic() + timeout
            _deadlines.move_to_end(self)

    def _schedule_check(self, delay: float) -> None:
        """One recurring timer, no longer than the shortest timeout, serves every deadline."""
        delay = min(delay, HEADER_TIMEOUT_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(delay, self._check_deadline)

    def _check_deadline(self) -> None:
        if self not in _deadlines:
            self._schedule_check(HEADER_TIMEOUT_SECONDS)
        elif (remaining := _deadlines[self] - time.monotonic()) > 0:
            self._schedule_check(remaining)
        else:
            self._abort_connection()

    def _reject_request(
        self, status: int, detail: str, headers: dict[str, str] | None = None
    ) -> None:
        """Discard input until the deadline: closing at once would reset the unread response."""
        self._is_rejected = True
        if self._pending_count or self._is_reading_body:  # another response is due first
            self._abort_connection()
            return
        response = build_problem_response(
            status, detail, {"Connection": "close", **(headers or {})}
        )
        status_line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
        lines = [status_line, *map(b": ".join, response.raw_headers), b"", response.body]
        self._transport.write(b"\r\n".join(lines))
        self._transport.write_eof()

    def _abort_connection(self) -> None:
        self._unregister_connection()
        self._transport.abort()

    def _unregister_connection(self) -> None:
        self._timer.cancel()
        _connections.discard(self)
        _deadlines.pop(self, None)
        _write_paused.pop(self, None)

"""Connection limits, on a minimal application with short timeouts."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response

from app.auth.keys import Keyring
from app.http import auth_middleware, body_limit_middleware, limits, protocol
from app.settings import Settings
from tests.support.servers import find_free_port, wait_until

HEADERS = b"Host: localhost\r\nX-API-Key: key\r\n"
LARGE_RESPONSE_BYTES = 2**25


def build_request(path="/", extra_headers=b"", method="GET"):
    return f"{method} {path} HTTP/1.1\r\n".encode() + HEADERS + extra_headers + b"\r\n"


def read_status(connection):
    return int(connection.recv(10_000).split()[1])


@pytest.fixture
def release_event():
    return threading.Event()


@pytest.fixture
def open_connection(release_event, tmp_path):
    """Return a function that opens a connection to a new server."""
    app = FastAPI()

    @app.api_route("/", methods=["GET", "POST"])
    async def handle_request(request: Request, size: int = 0, wait: bool = False):
        await request.body()
        if wait:
            await asyncio.to_thread(release_event.wait, 20)
        return Response(bytes(size))

    authenticated_app = auth_middleware.AuthMiddleware(
        body_limit_middleware.BodyLimitMiddleware(app),
        Keyring(Settings(home=tmp_path, api_key="key")),
        routes=[],
        routers=[],
        trust_local=False,
    )
    port = find_free_port()
    config = uvicorn.Config(
        authenticated_app, port=port, http=protocol.LimitedProtocol, log_config=None
    )
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run)).start()
    wait_until(lambda: server.started, 20)
    with ExitStack() as stack:

        def open_connection(data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
            connection.sendall(data)
            return connection

        yield open_connection
    release_event.set()
    server.should_exit = True
    thread.join()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(protocol, "HEADER_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(protocol, "IDLE_TIMEOUT_SECONDS", 1)


@pytest.mark.parametrize(("excess", "expected_status"), [(0, 200), (1, 431)])
def test_header_size_limit_is_exact(open_connection, excess, expected_status):
    padding = limits.MAX_HEADER_BYTES - len(build_request(extra_headers=b"A: \r\n")) + excess
    request = build_request(extra_headers=b"A: %b\r\n" % (b"a" * padding))
    assert read_status(open_connection(request)) == expected_status


@pytest.mark.parametrize(("excess", "expected_status"), [(0, 200), (1, 400)])
def test_header_count_limit_is_exact(open_connection, excess, expected_status):
    extra_headers = b"A: b\r\n" * (limits.MAX_HEADER_COUNT - 2 + excess)
    request = build_request(extra_headers=extra_headers)
    assert read_status(open_connection(request)) == expected_status


def test_oversized_trailer_closes_the_connection(open_connection):
    connection = open_connection(build_request("/", b"Transfer-Encoding: chunked\r\n", "POST"))
    with pytest.raises(ConnectionError):
        connection.sendall(b"0\r\nA: " + b"a" * 2**25)


def test_too_many_pipelined_requests_are_refused(open_connection):
    requests = build_request("/?wait=1") + build_request() * limits.MAX_PIPELINED_REQUESTS
    assert read_status(open_connection(requests)) == 400


@pytest.mark.parametrize(
    ("prefix", "repeated"),
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nA: ", b"a"),
        (build_request(), b"\r\n"),
        (b"POST /events HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n", b"a"),
    ],
    ids=["idle", "header", "blank lines", "body after 401"],
)
@pytest.mark.usefixtures("short_timeouts")
def test_slow_client_is_disconnected(open_connection, prefix, repeated):
    (connection := open_connection(prefix)).settimeout(0.05)

    def send_until_closed():
        try:
            connection.sendall(repeated)
            return connection.recv(10_000) == b""
        except ConnectionError:
            return True
        except TimeoutError:
            return False

    wait_until(send_until_closed, 20)


@pytest.mark.usefixtures("short_timeouts")
def test_slow_response_has_no_deadline(open_connection, release_event):
    connection = open_connection(build_request("/?wait=1"))
    time.sleep(1.5)
    release_event.set()
    assert read_status(connection) == 200


def test_body_below_the_minimum_rate_gets_408(open_connection, monkeypatch):
    monkeypatch.setattr(body_limit_middleware, "_BODY_TIMEOUT_SECONDS", 1)
    connection = open_connection(build_request("/", b"Content-Length: 200\r\n", "POST"))
    connection.settimeout(0.1)
    status = None
    for _ in range(200):
        connection.sendall(b"a")
        with suppress(TimeoutError):
            status = read_status(connection)
            break
    assert status == 408


@pytest.mark.usefixtures("short_timeouts")
def test_client_that_does_not_read_is_disconnected(open_connection):
    assert read_status(open_connection(build_request(f"/?size={LARGE_RESPONSE_BYTES}") * 2)) == 200
    wait_until(lambda: not protocol._connections, 20)


def test_unread_responses_are_bounded(open_connection, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_UNREAD_BYTES", 2 * LARGE_RESPONSE_BYTES)
    for _ in range(5):
        assert read_status(open_connection(build_request(f"/?size={LARGE_RESPONSE_BYTES}"))) == 200
    wait_until(lambda: len(protocol._connections) == 2, 20)


def test_connection_limit_evicts_idle_connections_and_never_busy_ones(
    open_connection, release_event, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    idle = open_connection()
    busy = []
    for _ in range(2):
        busy.append(open_connection(build_request("/?wait=1")))
        wait_until(lambda: len(protocol._connections - {*protocol._deadlines}) == len(busy), 20)
    assert idle.recv(1) == b""
    assert read_status(open_connection(build_request())) == 503
    release_event.set()
    assert [read_status(connection) for connection in busy] == [200, 200]

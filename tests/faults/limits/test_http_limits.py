"""The service at its HTTP limits, under caps on memory and file descriptors."""

import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from app.http.limits import raise_file_limit
from storage.database import open_database
from tests.support.servers import create_postgres_database, wait_until
from tests.support.service import API_KEY, Client, Nextpick

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")

MEMORY_HEADROOM_BYTES = 800 * 2**20
ITEM_IDS = [f"item{index}" for index in range(1000)]


@pytest.fixture(scope="module")
def database_url(postgres_url):
    return create_postgres_database(postgres_url)


@pytest.fixture(scope="module")
def api(tmp_path_factory, database_url):
    installation = Nextpick(tmp_path_factory.mktemp("limits"), database_url=database_url)
    with installation.run_server() as client:
        client.send_events(*ITEM_IDS, user_id="first")
        attributes = {"description": "a" * 1800}
        client.put_records("/items", *({"item_id": x, "attributes": attributes} for x in ITEM_IDS))
        process = psutil.Process(client.process.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (1024, 1024))
        process.rlimit(psutil.RLIMIT_DATA, [process.memory_info().data + MEMORY_HEADROOM_BYTES] * 2)
        yield client


@pytest.fixture
def open_connection(api):
    original_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    raise_file_limit()
    with ExitStack() as stack:
        yield lambda: stack.enter_context(
            socket.create_connection(("127.0.0.1", api.base_url.port), 30)
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, original_limit)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHo",
        b"POST /events HTTP/1.1\r\nHost: x\r\nX-API-Key: %b\r\nContent-Length: 9\r\n\r\n{"
        % API_KEY.encode(),
    ],
    ids=["idle", "partial header", "partial body"],
)
def test_stalled_connections_do_not_block_new_ones(api, open_connection, data):
    for _ in range(1050):
        open_connection().sendall(data)
    with Client(api.base_url.port) as client:
        assert client.get("/health").status_code == 200
        assert client.request_json("/popular")["degraded"] == []
    assert psutil.Process(api.process.pid).num_fds() < 700


def test_header_of_64_megabytes_gets_431(open_connection):
    (connection := open_connection()).sendall(
        b"GET /health HTTP/1.1\r\nHost: x\r\nA: " + b"a" * 2**26
    )
    assert connection.recv(1000).startswith(b"HTTP/1.1 431 ")


def test_oversized_batch_of_lists_is_refused(api):
    user_ids = [f"user{index}" for index in range(200)]
    api.request_json("/events", {"events": [{"user_id": x, "item_id": "item0"} for x in user_ids]})
    options = {"k": 1000, "details": True, "seen": "include"}
    response = api.post("/recommend", json={"user_ids": user_ids, **options})
    assert response.status_code == 422
    assert "64 MiB" in response.json()["detail"]
    results = api.request_json("/recommend", {"user_ids": user_ids[:10], **options})["results"]
    assert [len(result["items"]) for result in results] == [1000] * 10
    body = {"user_ids": user_ids, "k": 1000, "seen": "include"}
    results = api.request_json("/recommend", body)["results"]
    assert len({result["request_id"] for result in results}) == 200


def test_oversized_single_list_is_refused(api):
    attributes = {f"text{index}": "a" * 50_000 for index in range(14)}
    item_ids = [f"large{index}" for index in range(100)]
    for start in range(0, 100, 20):
        changes = ({"item_id": x, "attributes": attributes} for x in item_ids[start : start + 20])
        api.put_records("/items", *changes)
    body = {"user_id": "first", "items": item_ids, "details": True}
    assert api.post("/rank", json=body).status_code == 422
    assert len(api.request_json("/rank", body | {"items": item_ids[:5]})["items"]) == 5
    assert len(api.request_json("/rank", body | {"details": False})["items"]) == 100


def test_item_writes_waiting_for_an_import_do_not_block_events(api, database_url):
    database = open_database(database_url)

    def put_item(index):
        with Client(api.base_url.port) as client:
            return client.put_records("/items", {"item_id": f"queued{index}"})["stored"]

    with ThreadPoolExecutor(8) as pool:
        with database.begin_write(exclusive=True) as connection:  # the lock that an import holds
            writes = [pool.submit(put_item, index) for index in range(8)]
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            wait_until(lambda: connection.exec_driver_sql(waiting).scalar(), 30)
            for index in range(20):
                assert api.send_events(f"event{index}", user_id="first")["stored"] == 1
            assert not any(write.done() for write in writes)
        assert [write.result() for write in writes] == [1] * 8
    database.engine.dispose()

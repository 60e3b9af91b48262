"""Nextpick's own processes, when they are killed at random times, stopped or overloaded."""

import fcntl
import json
import os
import random
import signal
import socket
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from tests.support.database import count_stored_events
from tests.support.servers import wait_until
from tests.support.service import API_KEY, Client, Nextpick, find_worker_processes, has_exited
from tests.support.synthetic_data import write_event_csv
from tests.support.traffic import generate_traffic


def test_killing_worker_supervisor_or_process_group_loses_no_write(
    create_trained_shop, database_url
):
    shop = create_trained_shop(database_url=database_url)
    with (
        shop.run_server("--workers", 2) as api,
        generate_traffic(shop, api.base_url.port) as traffic,
    ):
        api.wait_for_model_loads(2)
        time.sleep(random.random())
        random.choice(find_worker_processes(api.process)).kill()
        traffic.wait_for_progress()
        api.wait_for_model_loads(3)

        workers = find_worker_processes(api.process)
        api.process.kill()
        wait_until(lambda: all(map(has_exited, workers)))
        for _ in range(2):
            with shop.run_server(port=api.base_url.port) as restarted_api:
                traffic.wait_for_progress()
                time.sleep(random.random())
                os.killpg(restarted_api.process.pid, signal.SIGKILL)


def test_killed_import_stores_all_events_or_none(tmp_path, database, database_url):
    shop = Nextpick(tmp_path, database_url=database_url)
    row_count = 60_000
    rows = ((f"u{n % 5000}", f"i{n % 777}", 1_700_000_000 + n) for n in range(row_count))
    path = write_event_csv(tmp_path / "log.csv", rows)
    start_time = time.monotonic()
    Nextpick(tmp_path / "timing").run_command("import", path)
    import_seconds = time.monotonic() - start_time
    for attempt in range(4):
        with shop.start_process("import", path):
            time.sleep(import_seconds * (0.4 + 0.15 * (attempt + random.random())))
        assert count_stored_events(database) in (0, row_count)
    shop.run_command("import", path)
    assert count_stored_events(database) == row_count


@pytest.mark.parametrize("worker_count", [1, 2])
def test_sigterm_completes_in_flight_request(tmp_path, worker_count):
    body = json.dumps({"events": [{"user_id": "u", "item_id": "a"}]}).encode()
    headers = (
        f"POST /events HTTP/1.1\r\nHost: x\r\nX-API-Key: {API_KEY}\r\nExpect: 100-continue\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    shop = Nextpick(tmp_path)
    shop.env["TMPDIR"] = str(tmp_path)
    with shop.run_server("--workers", worker_count) as api:
        with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:
            connection.sendall(headers.encode())
            assert b"100 Continue" in connection.recv(1000)
            api.process.terminate()
            time.sleep(1.5)
            connection.sendall(body)
            assert b'{"stored":1' in connection.makefile("rb").read()
        assert api.process.wait(120) == 0
    assert not list(tmp_path.glob("nextpick-run-*"))


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        response.read()
    return response


def test_overload_is_shed_and_service_recovers(create_trained_shop):
    body = {"user_ids": [f"u{n % 120}" for n in range(1000)], "k": 40}
    headers = {"X-API-Key": API_KEY, "Content-Type": "application/json"}
    with create_trained_shop(cache_seconds=0).run_server() as api:
        port = api.base_url.port
        connections = [HTTPConnection("127.0.0.1", port, timeout=120) for _ in range(80)]
        # The server is suspended so that all requests arrive together, however slow the client is.
        api.process.send_signal(signal.SIGSTOP)
        for connection in connections:
            connection.request("POST", "/recommend", json.dumps(body), headers)
        api.process.send_signal(signal.SIGCONT)
        responses = map(read_response, connections)
        rejected = [response for response in responses if response.status != 200]
        assert {(each.status, each.headers["Retry-After"]) for each in rejected} == {(503, "1")}
        assert api.get_metrics()["shed_total"] == len(rejected) < len(connections)
        api.request_json("/recommend", body)


def test_writes_blocked_by_lock_are_shed_and_reads_continue(
    create_trained_shop, database, database_url
):
    batch_size = 10_000
    body = {"events": [{"session_id": "s", "item_id": "a"}] * batch_size}
    shop = create_trained_shop(database_url=database_url)
    with shop.run_server() as api, ThreadPoolExecutor(12) as pool:
        api.send_events("a", session_id="s")

        def send_batch():
            with Client(api.base_url.port) as client:
                return client.post("/events", json=body).status_code

        initial_count = count_stored_events(database)
        with database.begin_write() as connection:
            connection.exec_driver_sql("UPDATE sessions SET revision = 'held'")
            futures = [pool.submit(send_batch) for _ in range(12)]
            wait_until(lambda: any(future.done() for future in futures))
            assert api.request_json("/recommend/u1")["source"] == "model"
        statuses = [future.result() for future in futures]
    assert set(statuses) == {200, 503}
    assert count_stored_events(database) - initial_count == batch_size * statuses.count(200)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_file_descriptor_exhaustion_fails_no_open_connection(create_trained_shop):
    with create_trained_shop(admin_key="").run_server() as api:
        api.request_json("/popular")
        psutil.Process(api.process.pid).rlimit(psutil.RLIMIT_NOFILE, (10, 10))
        # The loop lasts until the key files are reloaded, and keeps the connection alive.
        for _ in range(15):
            time.sleep(0.1)
            api.request_json("/popular")


def count_unread_bytes(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pipe of a known size")
def test_full_log_pipe_blocks_no_request(tmp_path):
    os.mkfifo(tmp_path / "log")
    reader = os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK)
    shop = Nextpick(tmp_path, access_log="true")
    shop.command = ["sh", "-c", 'exec "$0" "$@" 2>log', *shop.command]
    with shop.run_server() as api:
        assert {api.get("/health").status_code for _ in range(600)} == {200}
        wait_until(lambda: count_unread_bytes(reader) > 60_000)
    os.close(reader)

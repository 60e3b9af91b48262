"""The supervisor, over a minimal application whose start fails while a marker file exists."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.servers import find_free_port, wait_until

APPLICATION = """
import os, sys, uvicorn
from pathlib import Path
from app.http import supervisor

def create_app():
    with open("starts", "a") as starts:
        print(os.getpid(), file=starts)
    if Path("fail-factory").exists():
        raise RuntimeError("factory")
    return handle_request

async def handle_request(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"%d" % os.getpid()})
    elif Path("fail-lifespan").exists():
        await send({"type": "lifespan.startup.failed"})

if __name__ == "__main__":
    supervisor._HEARTBEAT_TIMEOUT_SECONDS = float(sys.argv[2])
    config = uvicorn.Config(create_app, factory=True, port=int(sys.argv[1]), workers=2)
    sys.exit(not supervisor.supervise_workers(config))
"""


@contextmanager
def run_supervisor(directory, port, heartbeat_timeout=120):
    (directory / "application.py").write_text(APPLICATION)
    command = [sys.executable, "application.py", str(port), str(heartbeat_timeout)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, cwd=directory, env=environment, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def count_starts(directory):
    return len((directory / "starts").read_text().split())


def get_worker_pid(port):
    with httpx.Client(verify=False, trust_env=False, timeout=30) as client:
        return int(client.get(f"http://127.0.0.1:{port}").text)


def wait_for_two_workers(port):
    pids = set()
    wait_until(lambda: pids.add(get_worker_pid(port)) or len(pids) == 2, 60, httpx.ConnectError)
    return sorted(pids)


def test_service_exits_when_no_worker_can_start(tmp_path):
    (tmp_path / "fail-factory").touch()
    with run_supervisor(tmp_path, find_free_port()) as process:
        assert process.wait(120) == 1
    assert 6 <= count_starts(tmp_path) <= 8


def test_failed_replacement_is_retried_while_the_other_worker_serves(tmp_path):
    with run_supervisor(tmp_path, port := find_free_port()) as process:
        killed_pid, surviving_pid = wait_for_two_workers(port)
        (tmp_path / "fail-lifespan").touch()
        os.kill(killed_pid, signal.SIGKILL)
        wait_until(lambda: count_starts(tmp_path) >= 5, 60)
        assert (process.poll(), get_worker_pid(port)) == (None, surviving_pid)
        (tmp_path / "fail-lifespan").unlink()
        assert surviving_pid in wait_for_two_workers(port)
        process.terminate()
        assert process.wait(60) == 0


def test_hung_worker_is_replaced(tmp_path):
    with run_supervisor(tmp_path, port := find_free_port(), heartbeat_timeout=10):
        hung_pid, _ = wait_for_two_workers(port)
        os.kill(hung_pid, signal.SIGSTOP)
        assert hung_pid not in wait_for_two_workers(port)
        with pytest.raises(ProcessLookupError):
            os.kill(hung_pid, 0)

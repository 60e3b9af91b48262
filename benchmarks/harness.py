"""Processes, environments and HTTP load generation that the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from tests.support.servers import find_free_port, is_listening, wait_until
from tests.support.service import API_KEY, EXECUTABLE

ROUND_COUNT = 3
type Environment = dict[str, str]

_WRK_SCRIPT = Path(__file__).with_name("random_requests.lua")


class CommandResult(NamedTuple):
    stdout: str
    seconds: float
    peak_memory_bytes: int


class LoadResult(NamedTuple):
    requests_per_second: float
    p99_ms: float


def build_environment(**settings: object) -> Environment:
    """Return this process's environment, with `settings` as its only NEXTPICK_* variables."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("NEXTPICK_")}
    return env | {f"NEXTPICK_{name.upper()}": str(value) for name, value in settings.items()}


def run_command(env: Environment, *arguments: object) -> CommandResult:
    """Run `nextpick` with `arguments`, and measure it from start to exit."""
    command = [EXECUTABLE, *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"nextpick {arguments[0]} exited with status {os.waitstatus_to_exitcode(status)}")
    return CommandResult(stdout, time.perf_counter() - start_time, usage.ru_maxrss * 1024)


@contextmanager
def run_server(command: Sequence[str | Path], env: Environment) -> Iterator[str]:
    """Run `command` with a free port as its last argument, and yield its URL once it listens."""
    port = find_free_port()
    with subprocess.Popen([*command, str(port)], env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), timeout=600)
            if process.returncode is not None:
                sys.exit(f"{command[0]} exited with status {process.returncode} during start-up")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def serve_nextpick(env: Environment) -> AbstractContextManager[str]:
    return run_server([EXECUTABLE, "serve", "--port"], env)


def measure_load(
    url: str, requests: Iterable[str], seconds: int, *, warm_up_seconds: int
) -> LoadResult:
    """Send random `requests` to `url` for `seconds`, from 16 connections.

    A request is a path to GET, or a path, a space and a JSON body to POST.
    """
    with NamedTemporaryFile("w") as file:
        file.write("\n".join(requests))
        file.flush()
        if warm_up_seconds:
            _run_wrk(url, file.name, warm_up_seconds)
        return _run_wrk(url, file.name, seconds)


def _run_wrk(url: str, requests_path: str, seconds: int) -> LoadResult:
    options = ["-t1", "-c16", f"-d{seconds}s", "-H", f"X-API-Key: {API_KEY}", "-s", _WRK_SCRIPT]
    output = subprocess.check_output(["wrk", *options, url, "--", requests_path], text=True)
    result = json.loads(output.splitlines()[-1])
    if result["errors"]:
        sys.exit(f"{result['errors']} requests to {url} failed")
    return LoadResult(result["rate"], result["p99_ms"])


def build_get_requests(route: str, ids: Iterable[object]) -> list[str]:
    return [f"/{route}/{each}?k=10" for each in ids]


def build_session_requests(sessions: Iterable[Sequence[object]]) -> list[str]:
    """Return a request to /session/next for each proper prefix of each of `sessions`."""
    prefixes = (session[:end] for session in sessions for end in range(1, len(session)))
    return [f"/session/next {json.dumps({'items': prefix, 'k': 10})}" for prefix in prefixes]

"""Real PostgreSQL, PgBouncer and Redis servers, started on loopback from the installed binaries."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from uuid import uuid4

import psutil
import psycopg
import pytest
import redis


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=180, ignored_errors=()):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(ignored_errors):
            if result := condition():
                return result
        time.sleep(0.05)
    pytest.fail(f"the condition was still false after timeout={timeout} s")


def report_missing_executable(name, install_hint):
    """Skip the test, or fail it if REQUIRE_SERVERS is set."""
    report_outcome = pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip
    report_outcome(f"{name} is not installed ({install_hint})")


def _find_executable(name, package):
    search_path = f"{os.environ['PATH']}:/usr/sbin"
    debian_paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    path = debian_paths[-1] if debian_paths else shutil.which(name, path=search_path)
    if not path:
        report_missing_executable(name, f"Debian: apt-get install {package}")
    return Path(path)


class PostgresServer:
    def __init__(self, directory, **settings):
        self._directory = directory
        self._port = find_free_port()
        self.url = f"postgresql://test@127.0.0.1:{self._port}"
        self._owner = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if self._owner:
            shutil.chown(directory, self._owner)
        self._run_program("initdb", "-U", "test", "-E", "UTF8", "--no-locale", "-N")
        rules = "host all test 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        Path(directory, "data/pg_hba.conf").write_text(rules)
        with Path(directory, "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = {value}\n" for name, value in settings.items())

    def start_server(self):
        self._run_program(
            "pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k ''"
        )

    def stop_server(self, mode="immediate"):
        self._run_program("pg_ctl", "stop", "-m", mode, check=False)

    @contextmanager
    def suspend_processes(self):
        pid = Path(self._directory, "data/postmaster.pid").read_text().split()[0]
        server = psutil.Process(int(pid))
        server.suspend()
        for process in (children := server.children()):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        try:
            yield
        finally:
            for process in (*children, server):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def _run_program(self, program, *arguments, check=True):
        command = [find_postgres_executable(program), *arguments, "-D", "data"]
        subprocess.run(
            command, user=self._owner, cwd=self._directory, check=check, capture_output=True
        )


def find_postgres_executable(name):
    return _find_executable("initdb", "postgresql").with_name(name)


@contextmanager
def run_postgres(**settings):
    with TemporaryDirectory() as directory:
        (server := PostgresServer(directory, **settings)).start_server()
        try:
            yield server
        finally:
            server.stop_server()


@contextmanager
def _run_server(command, port, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(lambda: is_listening(port), timeout=20)
            yield process
        finally:
            process.kill()


@contextmanager
def run_pgbouncer(database_url, **settings):
    """Yield the URL of the database `database_url` through PgBouncer."""
    target = urlsplit(database_url)
    port = find_free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    lines = ["[databases]", f"* = host=127.0.0.1 port={target.port} user=test", "[pgbouncer]"]
    lines += ["auth_type = any", *(f"{name} = {value}" for name, value in settings.items())]
    user = "nobody" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root
    with TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        (config_path := Path(directory, "pgbouncer.ini")).write_text("\n".join(lines))
        with _run_server(
            [_find_executable("pgbouncer", "pgbouncer"), "-q", config_path], port, user=user
        ):
            yield f"postgresql://test@127.0.0.1:{port}{target.path}"


@contextmanager
def run_redis(*options, port=None):
    """Yield the URL of a new Redis server, with a non-default database number, and its process."""
    port = port or find_free_port()
    command = [
        _find_executable("redis-server", "redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with _run_server([*command, "--save", "", *options], port) as process:
        yield f"redis://127.0.0.1:{port}/3", process


@pytest.fixture(scope="session")
def postgres_url():
    with run_postgres(fsync="off") as server:  # No test crashes the shared server.
        yield server.url


@pytest.fixture(scope="session")
def redis_url():
    with run_redis() as (url, _):
        assert redis.Redis.from_url(url).ping()
        yield url


def create_postgres_database(server_url, template="template1"):
    name = f"test_{uuid4().hex}"
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return f"{server_url}/{name}"

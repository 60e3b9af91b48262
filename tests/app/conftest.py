import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.servers import create_postgres_database, wait_until
from tests.support.service import Client, Nextpick
from tests.support.synthetic_data import write_clustered_events


@pytest.fixture(scope="session", params=["embedded", "postgresql and redis"])
def installation(request, tmp_path_factory):
    """An installation that is trained on two clusters of users and items."""
    settings = {}
    if request.param != "embedded":
        url = create_postgres_database(request.getfixturevalue("postgres_url"))
        settings["database_url"] = url.replace("postgresql://", "postgres://")
        settings["redis_url"] = request.getfixturevalue("redis_url")
    installation = Nextpick(tmp_path_factory.mktemp("installation"), **settings)
    installation.run_command(
        "import", write_clustered_events(installation.directory / "train.csv", user_count=300)
    )
    installation.run_command("train")
    return installation


@pytest.fixture(scope="session")
def api(installation):
    with installation.run_server("--workers", 2) as client:
        yield client


@pytest.fixture
def worker_clients(api):
    """Two clients, each connected to a different worker process."""
    if not Path("/proc/net/tcp").exists():
        pytest.skip("identifying a connection's worker needs Linux's /proc")
    with ExitStack() as stack:
        client_by_pid = {}

        def connect_to_next_worker():
            client = Client(api.base_url.port)
            if (pid := _find_worker_pid(client, api.process.pid)) in client_by_pid:
                client.close()
            else:
                client_by_pid[pid] = client
                stack.callback(client.close)
            return len(client_by_pid) == 2

        wait_until(connect_to_next_worker)
        yield list(client_by_pid.values())


def _find_worker_pid(client, supervisor_pid):
    """Return the id of the child of `supervisor_pid` that owns the connection of `client`."""
    stream = client.get("/health").extensions["network_stream"]
    endpoints = [
        f"0100007F:{stream.get_extra_info(end)[1]:04X}" for end in ("server_addr", "client_addr")
    ]
    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    inode = next(fields[9] for fields in sockets if fields[1:3] == endpoints)
    for child_pid in subprocess.check_output(
        ["pgrep", "-P", str(supervisor_pid)], text=True
    ).split():
        for descriptor in Path(f"/proc/{child_pid}/fd").glob("*"):
            with suppress(FileNotFoundError):  # the descriptor was just closed
                if descriptor.readlink().name == f"socket:[{inode}]":
                    return child_pid
    raise LookupError("no worker holds the connection")

"""A real S3 server, SeaweedFS, started on loopback from the installed binary."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from uuid import uuid4

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.servers import find_free_port, report_missing_executable, wait_until

ACCESS_KEY_ID = "test-key-id"
SECRET_ACCESS_KEY = "test-s3-secret"


class S3Server:
    def __init__(self, executable, directory):
        self._directory = directory
        components = ("s3", "master", "volume", "filer")
        flags = [f"{name}.port{suffix}" for name in components for suffix in ("", ".grpc")]
        free_ports = set()
        while len(free_ports) < len(flags):
            free_ports.add(find_free_port())
        ports = dict(zip(flags, free_ports, strict=True))
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        keys = [{"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *(executable, "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.minFreeSpace=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]

    def start_server(self):
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._directory, stdout=log, stderr=log
            )
        # An administrator's first write creates the bucket. A large write also needs the volumes.
        wait_until(
            lambda: self.create_client("s3://shop").put("ready", bytes(2**20)),
            90,
            (BaseError, OSError),
        )

    def stop_server(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def suspend_processes(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def create_client(self, url):
        return S3Store.from_url(
            url,
            config={
                "endpoint": self.endpoint,
                "access_key_id": ACCESS_KEY_ID,
                "secret_access_key": SECRET_ACCESS_KEY,
            },
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not (executable := shutil.which("weed")):
        report_missing_executable("weed", "conda-forge: seaweedfs")
    server = S3Server(executable, tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:  # The tests must not use the developer's AWS account.
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY)
        try:
            server.start_server()
            yield server
        finally:
            server.stop_server()


@pytest.fixture
def s3_url(s3):
    return f"s3://shop/{uuid4().hex}/models"

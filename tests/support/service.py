"""Drivers for the `nextpick` command and for the HTTP server that it starts."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import find_free_port, wait_until

EXECUTABLE = Path(sys.executable).with_name("nextpick")
API_KEY = "test-api-key"
ADMIN_KEY = "test-admin-key"
ADMIN_HEADERS = {"Authorization": f"Bearer {ADMIN_KEY}"}


class Nextpick:
    """An installation that runs in `directory`, with `settings` as NEXTPICK_* variables.

    The directory gets its own app.py and models/, which fail if the command imports them.
    """

    def __init__(self, directory, command=EXECUTABLE, **settings):
        self.directory = directory
        self.command = [command]
        (directory / "models").mkdir(parents=True, exist_ok=True)
        for name in ("app.py", "models/__init__.py"):
            (directory / name).write_text("raise SystemExit('imported from the working directory')")
        settings = {"api_key": API_KEY, "admin_key": ADMIN_KEY, **settings}
        variables = {f"NEXTPICK_{name.upper()}": str(value) for name, value in settings.items()}
        self.env = os.environ | variables
        home = settings.get("home", directory / ".nextpick")
        self.database_url = settings.get("database_url", f"sqlite:///{home}/nextpick.db")

    def run_command(self, *arguments, exit_code=0):
        """Run the command with `arguments`, and require `exit_code` and no traceback."""
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.directory, env=self.env, capture_output=True, text=True
        )
        assert "Traceback" not in result.stderr
        assert result.returncode == exit_code, result.stderr
        return result

    def run_json_command(self, *arguments):
        return json.loads(self.run_command(*arguments, "--json").stdout.splitlines()[-1])

    @contextmanager
    def start_process(self, *arguments):
        """Yield the running command, with its output at `log_path`, and kill its group on exit."""
        log_path = self.directory / f"{uuid4().hex}.log"
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                [*self.command, *map(str, arguments)],
                cwd=self.directory,
                env=self.env,
                stdout=log_file,
                stderr=log_file,
                process_group=0,
            )
        process.log_path = log_path
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def run_server(self, *arguments, verb="serve", port=None):
        """Yield a client of the subcommand `verb`, once it has printed its start-up message."""
        port = port or find_free_port()
        with self.start_process(verb, *arguments, "--port", port) as process:
            wait_until(lambda: "curl" in process.log_path.read_text() or process.poll() is not None)
            assert process.poll() is None, process.log_path.read_text()
            with Client(port, process, process.log_path) as client:
                yield client


class Client(httpx.Client):
    """An HTTP client that sends the API key to the server on `port`."""

    def __init__(self, port, process=None, log_path=None):
        url = f"http://127.0.0.1:{port}"
        super().__init__(base_url=url, headers={"X-API-Key": API_KEY}, timeout=60, trust_env=False)
        self.process = process
        self.log_path = log_path

    def request_json(self, path, body=None, **options):
        """GET `path`, or POST `body` to it; require success, and return the decoded response."""
        response = self.request("GET" if body is None else "POST", path, json=body, **options)
        assert response.is_success, response.text
        return response.json()

    def get_item_ids(self, path, body=None, **params):
        return [item["item_id"] for item in self.request_json(path, body, params=params)["items"]]

    def send_events(self, *item_ids, **fields):
        events = [{"item_id": item_id, **fields} for item_id in item_ids]
        return self.request_json("/events", {"events": events})

    def put_records(self, path, *changes):
        """PUT `changes` to `path`, which is /items or /users."""
        return self.put(path, json={path.removeprefix("/"): changes}).raise_for_status().json()

    def start_job(self, **request):
        """Queue a training job with the fields of `request`, and return the job's URL path."""
        job = self.request_json("/admin/retrain", request, headers=ADMIN_HEADERS)
        return f"/admin/jobs/{job['job_id']}"

    def get_job(self, job_path):
        return self.request_json(job_path, headers=ADMIN_HEADERS)

    def wait_for_job(self, job_path):
        """Return the job at `job_path` once it has ended."""
        wait_until(lambda: self.get_job(job_path)["status"] not in ("queued", "running"))
        return self.get_job(job_path)

    def get_metrics(self):
        """Return the samples, keyed by name and label values, such as `lists_total model`."""
        families = text_string_to_metric_families(self.get("/metrics").raise_for_status().text)
        return {
            " ".join([sample.name.removeprefix("nextpick_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for_model_loads(self, load_count):
        wait_until(lambda: self.log_path.read_text().count("a model was loaded") == load_count)

    def read_log_records(self):
        lines = self.log_path.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def find_child_processes(process, substring):
    """Return the children of `process` whose command line contains `substring`."""
    matches = []
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if substring in " ".join(child.cmdline()):
                matches.append(child)
    return matches


def find_worker_processes(server_process):
    return find_child_processes(server_process, "spawn_main")


def wait_for_training_process(process):
    return wait_until(lambda: find_child_processes(process, "app.jobs.process"))[0]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

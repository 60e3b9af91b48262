"""Training and bulk scoring on a Ray cluster of two nodes, with token authentication."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import torch

from storage.errors import StorageError, UnusableModelError
from tests.support.servers import find_free_port, wait_until
from tests.support.service import EXECUTABLE, Nextpick, has_exited
from tests.support.synthetic_data import write_clustered_events
from training.fit.errors import InvalidTrainingRequestError, TrainingError
from training.fit.ray_executor import RayExecutor, _extract_cause

HOST = "127.0.0.2"  # Ray replaces 127.0.0.1 with the machine's external address.
RAY_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONUNBUFFERED": "1",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_memory_monitor_refresh_ms": "0",  # Other processes' memory must not kill tasks.
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_USAGE_STATS_REPORT_URL": "",  # A head node reports even that reporting is off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This avoids a route lookup to a public address.
}


def kill_node(node):
    """Kill `node` and all its descendants, to simulate the loss of its machine."""
    with suppress(psutil.NoSuchProcess):
        processes = [*node.children(recursive=True), node]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(map(has_exited, processes)))


@contextmanager
def run_node(env, *options):
    command = [EXECUTABLE.with_name("ray"), "start", "--block", "--disable-usage-stats", *options]
    command += [f"--node-ip-address={HOST}", f"--object-store-memory={10**8}"]
    # With the default ports, two nodes on one machine would conflict.
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with TemporaryDirectory() as home, (log := Path(home, "log")).open("w") as output:
        # Without this file in its home, a head node queries cloud metadata endpoints.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = env | {"HOME": home}
        if "--head" not in options:  # Otherwise the node refuses to join.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        process = psutil.Popen(command, env=env, cwd=home, stdout=output, stderr=output)
        try:
            wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            kill_node(process)


def is_running_task(process):
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if "_run_task" in " ".join(child.cmdline()):
                return True
    return False


def test_cluster_matches_local_results_and_survives_node_loss(tmp_path):
    shop = Nextpick(tmp_path)
    shop.env |= {**RAY_ENVIRONMENT, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    shop.run_command("import", write_clustered_events(tmp_path / "log.csv", user_count=600))

    def export_lists():
        path = tmp_path / f"{secrets.token_hex()}.csv"
        shop.run_command("recommend", "--all", "--out", path)
        return path.read_text()

    def collect_results(version):
        metrics = {task: entry["metrics"]["model"] for task, entry in version["pipelines"].items()}
        return metrics, export_lists()

    train_auto = ("train", "--model", "auto", "--force")
    train_dccf = ("train", "--model", "dccf", "--set=epochs=2", "--force")
    expected_auto = collect_results(shop.run_json_command(*train_auto))
    expected_dccf = collect_results(shop.run_json_command(*train_dccf))

    port = find_free_port()
    address = f"{HOST}:{port}"
    with (
        # Ray's sockets need a short path. A starting worker may still write during cleanup.
        TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory,
        run_node(
            shop.env,
            "--head",
            f"--port={port}",
            f"--temp-dir={temp_directory}",
            "--num-cpus=1",
            "--include-dashboard=false",
        ),
        run_node(shop.env, f"--address={address}", "--num-cpus=1") as second_node,
    ):
        shop.env["NEXTPICK_RAY_ADDRESS"] = address
        with shop.start_process(*train_auto, "--json") as training:
            wait_until(lambda: is_running_task(second_node) or training.poll() is not None, 300)
            assert training.poll() is None, training.log_path.read_text()
            kill_node(second_node)
            assert training.wait(600) == 0, training.log_path.read_text()
        lines = training.log_path.read_text().splitlines()
        version = next(json.loads(line) for line in lines if line.startswith("{"))
        assert collect_results(version) == expected_auto
        assert collect_results(shop.run_json_command(*train_dccf)) == expected_dccf

        shop.env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        stderr = shop.run_command("train", exit_code=1).stderr
        assert "cannot join the Ray cluster" in stderr
        assert shop.env["RAY_AUTH_TOKEN"] not in stderr


def test_missing_module_or_model_is_attributed_to_the_node():
    from ray.exceptions import RayTaskError

    def convert_error(cause):
        failure = RayTaskError("task", f"Traceback:\n{cause}", cause, "title", 1, HOST)
        return _extract_cause(failure.as_instanceof_cause())  # as `ray.get` raises it

    assert isinstance(
        error := convert_error(ImportError("No module named 'obstore'")), TrainingError
    )
    assert "node cannot import obstore: install" in str(error)
    assert isinstance(error := convert_error(UnusableModelError("it is missing")), StorageError)
    assert str(error) == "on a Ray node, it is missing"
    assert convert_error(rejection := InvalidTrainingRequestError("too little")) is rejection


def test_nonzero_gpu_index_is_rejected():
    RayExecutor(f"{HOST}:1", torch.device("cuda:0"))
    with pytest.raises(InvalidTrainingRequestError, match="CUDA_VISIBLE_DEVICES"):
        RayExecutor(f"{HOST}:1", torch.device("cuda:1"))


def test_error_names_missing_ray_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InvalidTrainingRequestError, match=r"pip install .{2}\[ray\]"):
        next(RayExecutor(f"{HOST}:1", torch.device("cpu")).map_tasks(max, 1, [2]))


def test_uv_run_integration_is_disabled_before_ray_is_imported():
    script = """
import sys, torch, unittest.mock
from training.fit.ray_executor import RayExecutor
assert "ray" not in sys.modules
# The executor calls chdir just before ray.init.
with unittest.mock.patch("training.fit.ray_executor.chdir", side_effect=SystemExit):
    try:
        RayExecutor("unused", torch.device("cpu"))._connect_to_cluster()
    finally:
        print(sys.modules["ray"]._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
"""
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(
        command, env=os.environ | RAY_ENVIRONMENT, cwd=Path(__file__).parents[2]
    )
    assert output.strip() == b"False"

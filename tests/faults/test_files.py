"""Corrupt models, version swaps under load, a full disk, and restoring a backup."""

import errno
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

import numpy as np
import pytest

from storage.model_store.store import ModelArtifact, ModelStore
from tests.support.servers import create_postgres_database, find_postgres_executable, wait_until
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.traffic import BATCH_SIZE, generate_traffic


def test_fifty_version_swaps_under_load_fail_no_request(create_trained_shop, database_url):
    shop = create_trained_shop(database_url=database_url)
    for _ in range(2):  # With three versions, every swap loads a model.
        shop.run_command("train")
    names = [record["version"] for record in shop.run_json_command("models", "list")["models"]]
    with (
        shop.run_server("--workers", 2) as api,
        generate_traffic(shop, api.base_url.port) as traffic,
    ):
        for index in range(50):
            name = names[index % 3]
            api.request_json(f"/admin/models/{name}/activate", {}, headers=ADMIN_HEADERS)
            assert api.request_json("/popular")["model_version"] == name
            traffic.wait_for_progress(require_writes=False)
    assert traffic.model_versions == set(names)
    assert set(traffic.read_statuses) == set(traffic.write_statuses) == {200}


def truncate_arrays(directory):
    for path in directory.glob("*.npy"):
        os.truncate(path, 0)


def overwrite_largest_array(directory):
    path = max(directory.glob("*.npy"), key=os.path.getsize)
    header_size = 128
    with path.open("r+b") as file:
        file.seek(header_size)
        file.write(b"\xff" * (path.stat().st_size - header_size))


def set_newer_format(directory):
    path = directory / "manifest.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (truncate_arrays, "damaged"),
        (overwrite_largest_array, "damaged"),
        (set_newer_format, "newer"),
    ],
)
def test_corrupt_active_model_serves_until_restart_then_falls_back(
    create_trained_shop, corrupt_model, message
):
    shop = create_trained_shop(cache_seconds=0)
    active = shop.run_json_command("train")
    directory = shop.directory / ".nextpick/models" / active["pipelines"]["recommend"]["folder"]
    with shop.run_server() as api:
        expected_item_ids = api.get_item_ids("/recommend/u1")
        corrupt_model(directory)
        assert api.get_item_ids("/recommend/u1") == expected_item_ids
    with shop.run_server() as api:
        previous = api.request_json("/admin/models", headers=ADMIN_HEADERS)["previous"]
        assert api.request_json("/recommend/u1")["model_version"] == previous != active["version"]
        wait_until(lambda: message in api.log_path.read_text())  # The log is asynchronous.
        assert message in shop.run_command("status", exit_code=1).stdout
        job = api.wait_for_job(api.start_job())
        assert job["version"] == api.request_json("/ready")["model_version"]


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "none", mount_point]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(mount_point):
    with suppress(OSError), (mount_point / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def test_full_disk_rejects_writes_and_serves_reads(small_disk, create_trained_shop):
    shop = create_trained_shop(home=small_disk)
    shop.env["TMPDIR"] = str(small_disk)
    with shop.run_server() as api, generate_traffic(shop, api.base_url.port) as traffic:
        fill_disk(small_disk)
        wait_until(lambda: traffic.write_statuses[503] > 5)
        assert api.request_json("/recommend/u1")["source"] == "model"
        wait_until(lambda: api.get_metrics()["requests_total /events 5xx"] > 5)
        result = shop.run_command("import", "log.csv", "--map", "timestamp=", exit_code=1)
        assert "is full" in result.stderr
        (small_disk / "filler").unlink()
        traffic.wait_for_progress()
    assert set(traffic.read_statuses) == {200}


def test_full_model_store_fails_job_and_leaves_no_partial_files(small_disk, create_trained_shop):
    with create_trained_shop(model_store=small_disk).run_server() as api:
        fill_disk(small_disk)
        expected_paths = set(small_disk.iterdir())
        job = api.wait_for_job(api.start_job())
        assert job["status"] == "failed"
        assert "disk is full" in job["reason"]
        assert set(small_disk.iterdir()) == expected_paths
        assert api.request_json("/recommend/u1")["source"] == "model"


def test_disk_that_fills_during_array_write_raises_enospc(small_disk):
    artifact = ModelArtifact({}, [], {"w": np.zeros(3_000_000)})
    with pytest.raises(OSError, match="No space") as raised:
        ModelStore(small_disk).save_artifact("m", artifact)
    assert raised.value.errno == errno.ENOSPC
    assert list(small_disk.iterdir()) == []


def copy_sqlite_database(source_path, target_path):
    with closing(sqlite3.connect(source_path)) as source:
        source.execute(f"VACUUM INTO '{target_path}'")
    return f"sqlite:///{target_path}"


def copy_postgres_database(source_url, server_url):
    target_url = create_postgres_database(server_url)
    dump = subprocess.check_output([find_postgres_executable("pg_dump"), "-Fc", source_url])
    command = [find_postgres_executable("pg_restore"), "--no-owner", "-d", target_url]
    subprocess.run(command, input=dump, check=True)
    return target_url


def test_backup_taken_under_load_restores_by_documented_procedure(
    create_trained_shop, database_url, tmp_path, request, redis_url
):
    shop = create_trained_shop(database_url=database_url, redis_url=redis_url)
    home = tmp_path / "new-home"
    home.mkdir()
    with shop.run_server() as api:
        with generate_traffic(shop, api.base_url.port) as traffic:
            api.send_events("pan1", user_id="before")
            expected = api.request_json("/recommend/before")
            saved_batches = set(traffic.acknowledged_batches)
            if database_url.startswith("sqlite"):
                restored_url = copy_sqlite_database(tmp_path / "log.db", home / "nextpick.db")
            else:
                server_url = request.getfixturevalue("postgres_url")
                restored_url = copy_postgres_database(database_url, server_url)
            shutil.copytree(tmp_path / ".nextpick/models", home / "models")
        api.send_events(api.get_item_ids("/recommend/before")[0], user_id="before")
        api.get_item_ids("/recommend/before")  # Redis now holds a list from after the backup.

    restored = Nextpick(tmp_path, home=home, database_url=restored_url, redis_url=redis_url)
    with restored.run_server() as api:
        response = api.request_json("/recommend/before")
        assert response["items"] == expected["items"]
        assert response["model_version"] == expected["model_version"]
        assert api.send_events("tea1", user_id="after")["stored"] == 1
    user_options = (f"--user={name}" for name in saved_batches)
    counts = restored.run_json_command("events", "delete", *user_options, "--dry-run")
    assert counts["matched"] == BATCH_SIZE * len(saved_batches)

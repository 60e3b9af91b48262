"""The model store in a real S3 server: replicas, outages, corruption and an interrupted upload."""

import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from app.settings import SettingsError, load_settings
from storage.database import open_database
from storage.errors import ModelStoreDownError, UnusableModelError
from storage.model_store import leases
from storage.model_store.store import ModelArtifact, ModelStore
from storage.repositories import versions
from tests.support import s3 as s3_support
from tests.support.s3_proxy import run_s3_proxy
from tests.support.servers import wait_until
from tests.support.service import Nextpick

s3 = s3_support.s3
s3_url = s3_support.s3_url

_INTERRUPTED_UPLOAD = """
import os, signal, sys, types, numpy as np
from storage.model_store.store import ModelArtifact, ModelStore

def generate_parts_until_killed():
    yield from [bytes(6 << 20)] * 6
    os.kill(os.getpid(), signal.SIGKILL)

def put_object(key, file, **options):
    sent_keys.append(key)
    client.put(key, file if len(sent_keys) < 3 else generate_parts_until_killed(), **options)

store = ModelStore(sys.argv[1])
sent_keys = []
client = store._backend._upload_client
store._backend._upload_client = types.SimpleNamespace(put=put_object)
store.save_artifact(sys.argv[2], ModelArtifact({}, [], {"a": np.zeros(9), "b": np.zeros(9)}))
"""


def list_object_keys(bucket):
    return {each["path"] for each in bucket.list().collect() if "/" in each["path"]}


def list_directories(bucket):
    return {key.partition("/")[0] for key in list_object_keys(bucket)}


def get_version_directories(version):
    return {each["folder"] for each in version["pipelines"].values()}


def get_served_version(api):
    return api.request_json("/ready")["model_version"]


def test_artifact_loads_memory_mapped_unless_modified_or_deleted(s3, s3_url):
    store = ModelStore(s3_url)
    weights = np.arange(3_000_000)  # The array spans several upload parts and download chunks.
    store.save_artifact("m", ModelArtifact({"model": "x"}, ["茶"], {"w": weights}))
    manifest, item_ids, arrays = store.load_artifact("m")
    assert (manifest["model"], item_ids, store.list_names()) == ("x", ["茶"], ["m"])
    assert isinstance(arrays["w"].base, np.memmap)
    assert np.array_equal(arrays["w"], weights)
    s3.create_client(s3_url).put("m/items.json", b'["tea"]')
    with pytest.raises(UnusableModelError, match=f"{s3_url}/m is damaged.*items.json has changed"):
        store.load_artifact("m")
    store.delete_artifact("m")
    with pytest.raises(UnusableModelError, match="missing"):
        store.load_artifact("m")


def test_artifact_with_directory_marker_object_loads(s3_url):
    def list_with_marker(name):
        """obstore cannot write the key `m/`, so simulate how it lists that key."""
        return {"objects": [{"path": name}, *client.list_with_delimiter(name)["objects"]]}

    (store := ModelStore(s3_url)).save_artifact("m", ModelArtifact({}, ["a"], {}))
    client = store._backend._client
    store._backend._client = SimpleNamespace(list_with_delimiter=list_with_marker, get=client.get)
    assert store.load_artifact("m").item_ids == ["a"]


def test_two_replicas_serve_versions_that_a_worker_trains(
    s3, s3_url, create_trained_shop, database_url, tmp_path
):
    shop = create_trained_shop(model_store=s3_url, database_url=database_url, keep_versions=1)
    first_version = shop.run_json_command("models", "list")["models"][0]
    hosts = [Nextpick(tmp_path / n, model_store=s3_url, database_url=database_url) for n in "ab"]
    with (
        hosts[0].run_server("--no-jobs") as first_api,
        hosts[1].run_server("--no-jobs") as second_api,
    ):

        def check_replicas_serve(version):
            wait_until(
                lambda: get_served_version(first_api) == get_served_version(second_api) == version
            )
            response = second_api.request_json("/recommend/u1")
            assert response["items"] == first_api.request_json("/recommend/u1")["items"]
            assert response["source"] == "model"

        check_replicas_serve(first_version["version"])
        with shop.start_process("worker"):
            second_version = first_api.wait_for_job(first_api.start_job())["version"]
            check_replicas_serve(second_version)
            check_replicas_serve(second_api.wait_for_job(second_api.start_job())["version"])
            wait_until(
                lambda: (
                    not get_version_directories(first_version)
                    & list_directories(s3.create_client(s3_url))
                )
            )
        shop.run_command("models", "activate", second_version)
        check_replicas_serve(second_version)
        output = shop.run_command("recommend", "--all", "--workers", 2).stdout
        assert f"\nu1,1,{first_api.get_item_ids('/recommend/u1')[0]}," in output
    assert not list(tmp_path.rglob("*.npy"))


def test_interrupted_upload_is_not_loadable_and_is_pruned(
    s3, s3_url, create_trained_shop, tmp_path
):
    shop = create_trained_shop(model_store=s3_url)
    bucket = s3.create_client(s3_url)
    (temp_directory := tmp_path / "tmp").mkdir()
    shop.env["TMPDIR"] = str(temp_directory)
    initial_keys = list_object_keys(bucket)
    database = open_database(shop.database_url)
    name = versions.generate_directory_name(database, "recommend")
    database.engine.dispose()
    command = [sys.executable, "-c", _INTERRUPTED_UPLOAD, s3_url, name]
    upload = subprocess.run(command, env=shop.env, cwd=Path(__file__).parents[2])
    assert (upload.returncode, len(list_object_keys(bucket) - initial_keys)) == (-signal.SIGKILL, 2)
    assert list(temp_directory.rglob("*.npy"))
    shop.run_command("models", "export", "vectors")
    assert not list(temp_directory.rglob("*.npy"))
    with pytest.raises(UnusableModelError, match=r"has no manifest\.json"):
        ModelStore(s3_url).load_artifact(name)
    shop.run_command("models", "prune")
    assert list_object_keys(bucket) == initial_keys


def test_reads_continue_while_s3_is_unresponsive(s3, s3_url, create_trained_shop):
    shop = create_trained_shop(model_store=s3_url, cache_seconds=0)
    new_version = shop.run_json_command("train", "--no-activate")["version"]
    database = open_database(shop.database_url)
    with shop.run_server() as api:
        old_version = api.request_json("/recommend/u1")["model_version"]
        latencies = []

        def time_request():
            start_time = time.monotonic()
            assert api.request_json("/recommend/u1")["model_version"] == old_version
            latencies.append(time.monotonic() - start_time)

        with s3.suspend_processes():
            versions.activate_version(database, new_version)
            wait_until(lambda: time_request() or "cannot load" in api.log_path.read_text())
        assert max(latencies) < 7  # A request that waited for S3's timeout would take 8 s.
        assert statistics.median(latencies) < 0.5
        wait_until(lambda: api.request_json("/recommend/u1")["model_version"] == new_version)
    database.engine.dispose()


def test_outage_is_reported_and_service_recovers(s3, s3_url, create_trained_shop):
    shop = create_trained_shop(model_store=s3_url)
    assert s3_url in shop.run_command("status").stdout
    with shop.run_server() as api:
        active_version = get_served_version(api)
        s3.stop_server()
        try:
            assert "no usable answer" in shop.run_command("status", exit_code=1).stdout
            assert "no usable answer" in api.wait_for_job(api.start_job())["reason"]
            result = shop.run_command("models", "activate", active_version, exit_code=1)
            assert "no usable answer" in result.stderr
            assert api.request_json("/recommend/u1")["source"] == "model"
        finally:
            s3.start_server()
        assert api.wait_for_job(api.start_job())["status"] == "promoted"


@pytest.fixture
def proxy(s3, monkeypatch):
    with run_s3_proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def test_download_resumes_after_retry_timeout(s3_url, proxy):
    store = ModelStore(s3_url)
    weights = np.arange(200_000)
    store.save_artifact("m", ModelArtifact({}, [], {"w": weights}))
    proxy.disconnect_after_seconds = 7
    assert np.array_equal(store.load_artifact("m").arrays["w"], weights)
    assert proxy.ranges == [f"bytes={proxy.sent_byte_count}-"]


def test_delete_works_without_bulk_delete_api(s3, s3_url, proxy):
    proxy.rejected_methods = {"POST"}
    (store := ModelStore(s3_url)).save_artifact("m", ModelArtifact({}, [], {}))
    store.delete_artifact("m")
    assert list_object_keys(s3.create_client(s3_url)) == set()


def test_refused_delete_is_reported(s3_url, proxy):
    proxy.rejected_methods = {"DELETE"}
    (store := ModelStore(s3_url)).save_artifact("m", ModelArtifact({}, [], {}))
    # `nextpick status` calls check_writable.
    for operation in (store.check_writable, lambda: store.delete_artifact("m")):
        with pytest.raises(ModelStoreDownError, match="AccessDenied"):
            operation()


def test_lease_protects_model_of_another_instance(s3, s3_url, database, monkeypatch):
    name = versions.generate_directory_name(database, "recommend")
    (store := ModelStore(s3_url)).save_artifact(name, ModelArtifact({}, ["a"], {}))
    monkeypatch.setattr(database, "get_instance_key", lambda: "another instance")
    saved_time = store.get_lease_time(name)
    assert saved_time == pytest.approx(time.time(), abs=60)
    wait_until(lambda: store.renew_lease(name) or store.get_lease_time(name) > saved_time, 10)
    versions.prune_versions(database, store, keep_count=1)
    assert store.load_artifact(name).item_ids == ["a"]
    monkeypatch.setattr(leases, "LEASE_SECONDS", -60)
    versions.prune_versions(database, store, keep_count=1)
    assert list_object_keys(s3.create_client(s3_url)) == set()


def test_authentication_error_is_not_reported_as_corruption_and_omits_keys(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{s3_support.SECRET_ACCESS_KEY}")
    store = ModelStore(s3_url)
    for operation in (store.check_writable, store.list_names, lambda: store.load_artifact("m")):
        with pytest.raises(ModelStoreDownError, match="SignatureDoesNotMatch") as raised:
            operation()
        assert s3_support.SECRET_ACCESS_KEY not in str(raised.value)
        assert s3_support.ACCESS_KEY_ID not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("NEXTPICK_MODEL_STORE", "s3://key:secret@shop/models", "s3://BUCKET/PREFIX"),
        ("NEXTPICK_MODEL_STORE", "s3://shop/../secret", "s3://BUCKET/PREFIX"),
        ("NEXTPICK_MODEL_STORE", "gs://shop", "s3://BUCKET/PREFIX"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:70000", "AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL", "http://key:secret@127.0.0.1:1", "AWS_ENDPOINT_URL"),
        ("AWS_SESSION_TOKEN", "secret\n", "AWS_SESSION_TOKEN"),
        ("AWS_SECRET_ACCESS_KEY", "", "AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_invalid_setting_error_names_variable_and_omits_value(
    s3_url, monkeypatch, name, value, message
):
    monkeypatch.setenv("NEXTPICK_MODEL_STORE", s3_url)
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=message) as raised:
        load_settings()
    assert "secret" not in str(raised.value)


def test_error_omits_value_that_obstore_rejects(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "secret")
    with pytest.raises(ModelStoreDownError, match="AWS_") as raised:
        ModelStore(s3_url)
    assert "secret" not in str(raised.value)


def test_error_names_missing_s3_extra(s3_url, monkeypatch):
    monkeypatch.setenv("NEXTPICK_MODEL_STORE", s3_url)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(SettingsError, match=r"pip install .{2}\[s3\]"):
        load_settings()

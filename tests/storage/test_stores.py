"""The cache and the model store."""

import json
import signal
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import redis

from storage.cache import open_cache
from storage.errors import UnusableModelError
from storage.model_store import local_cache
from storage.model_store.store import ModelArtifact, ModelStore
from tests.support.servers import run_redis, wait_until


@pytest.mark.parametrize("kind", ["in-process", "redis"])
def test_cache_keeps_entries_until_they_expire(request, kind):
    cache = open_cache(request.getfixturevalue("redis_url") if kind == "redis" else None, 2)
    cache.put_many({"a": b"1"})
    assert cache.get_many(["a", "b"]) == [b"1", None]
    assert cache.get_many([]) == []
    assert not cache.is_down
    wait_until(lambda: cache.get_many(["a"]) == [None], 10)


def test_zero_ttl_disables_cache():
    cache = open_cache(None, 0)
    cache.put_many({"a": b"1"})
    assert cache.get_many(["a"]) == [None]


def test_in_process_cache_is_bounded():
    cache = open_cache(None, 300)
    megabyte = bytes(2**20)
    cache.put_many({str(number): megabyte for number in range(100)})
    assert cache.get_many(["0", "99"]) == [None, megabyte]


def test_redis_uses_the_database_number_in_its_url(redis_url):
    open_cache(redis_url, 300).put_many({"where": b"3"})
    assert redis.Redis.from_url(redis_url).get("where") == b"3"
    assert redis.Redis.from_url(redis_url[:-1] + "0").get("where") is None


def test_suspended_redis_gives_misses_until_it_resumes():
    with run_redis() as (url, process):
        cache = open_cache(url, 300)
        cache.put_many({"a": b"1"})
        process.send_signal(signal.SIGSTOP)
        assert (cache.get_many(["a"]), cache.is_down) == ([None], True)
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: cache.get_many(["a"]) == [b"1"], 10)


@pytest.fixture
def store(tmp_path):
    store = ModelStore(tmp_path)
    store.save_artifact(
        "m", ModelArtifact({"model": "x"}, ["茶"], {"w": np.arange(6).reshape(2, 3).T})
    )
    return store


def test_artifact_round_trips(store):
    manifest, item_ids, arrays = store.load_artifact("m")
    assert (manifest["model"], item_ids) == ("x", ["茶"])
    assert arrays["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("file", ["w.npy", "items.json", "manifest.json"])
def test_corrupt_artifact_is_rejected(store, file):
    path = store.root / "m" / file
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(UnusableModelError, match="damaged"):
        store.load_artifact("m")


def test_newer_format_is_rejected(store):
    (store.root / "m/manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UnusableModelError, match="newer Nextpick"):
        store.load_artifact("m")


def test_object_array_is_not_pickled_and_failed_save_leaves_no_directory(store):
    with pytest.raises(ValueError, match="pickle"):
        store.save_artifact("other", ModelArtifact({}, [], {"w": np.array([object()])}))
    assert [path.name for path in store.root.iterdir()] == ["m"]


def test_modified_manifest_is_rejected(store):
    file = store.root / "m/manifest.json"
    file.write_text(file.read_text().replace('"x"', '"y"'))
    with pytest.raises(UnusableModelError, match="has changed"):
        store.load_artifact("m")


def test_copy_of_read_only_directory_is_writable(store, tmp_path_factory):
    (store.root / "m").chmod(0o555)
    local_store = ModelStore(tmp_path_factory.mktemp("copies"))
    local_store.check_writable()
    store.copy_artifact(local_store, "m")
    (store.root / "m").chmod(0o755)
    assert (local_store.root / "m").stat().st_mode & 0o200
    assert local_store.load_artifact("m").item_ids == ["茶"]


def test_only_first_load_from_slow_bucket_waits(store, tmp_path_factory, monkeypatch):
    has_recovered = Event()
    timeouts = []

    def copy_slowly(*arguments):
        has_recovered.wait(60)
        store.copy_artifact(*arguments)

    monkeypatch.setattr(local_cache, "wait", lambda _, timeout: timeouts.append(timeout))
    bucket = SimpleNamespace(root="s3://slow", copy_artifact=copy_slowly)
    cache = local_cache.LocalModelCache(bucket, tmp_path_factory.mktemp("run") / "models")
    assert [cache.load_artifacts("v", {"m"}, blocking=False) for _ in range(3)] == [None] * 3
    has_recovered.set()
    artifacts = wait_until(lambda: cache.load_artifacts("v", {"m"}, blocking=False))
    assert artifacts["m"].item_ids == ["茶"]
    assert timeouts == [1]

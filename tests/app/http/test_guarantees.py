"""Consistency guarantees, with two workers and the cache enabled."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from uuid import uuid4

import numpy as np
import pytest
import redis

from tests.support.servers import wait_until
from tests.support.service import ADMIN_HEADERS

pytestmark = pytest.mark.slow


def get_clusters(item_ids):
    return {item_id[:3] for item_id in item_ids}


def test_new_user_gets_personalised_list_from_other_worker(worker_clients):
    for writer, reader in permutations(worker_clients):
        user_id = uuid4().hex
        path = f"/recommend/{user_id}"
        assert reader.request_json(path)["source"] == "popular"
        writer.send_events("pan3", "pan4", user_id=user_id)
        assert reader.request_json(path)["source"] == "model"
        assert get_clusters(reader.get_item_ids(path, k=3)) == {"pan"}


def test_write_invalidates_cached_list(worker_clients):
    for index in range(6):
        (top_item,) = {
            client.get_item_ids("/recommend/u2", k=1)[0] for client in worker_clients * 2
        }
        worker_clients[index % 2].send_events(top_item, user_id="u2")
        assert all(
            client.get_item_ids("/recommend/u2", k=1) != [top_item] for client in worker_clients
        )


def test_availability_change_applies_to_every_list_immediately(worker_clients):
    writer, reader = worker_clients
    requests = [("/recommend/u3", None), ("/popular", None), ("/similar/tea1", None)]
    for path, body in [*requests, ("/session/next", {"items": ["pan1"]})]:
        top_item, *other_items = reader.get_item_ids(path, body)
        assert (
            writer.put_records("/items", {"item_id": top_item, "available": False})["stored"] == 1
        )
        assert (
            reader.get_item_ids(path, body)[:9]
            == writer.get_item_ids(path, body)[:9]
            == other_items
        )
        assert reader.get_item_ids("/rank", {"user_id": "u3", "items": [top_item]}) == [top_item]
        writer.put_records("/items", {"item_id": top_item, "available": True})
        assert (
            reader.get_item_ids(path, body)
            == writer.get_item_ids(path, body)
            == [top_item, *other_items]
        )


def test_stored_session_reflects_its_latest_event(worker_clients):
    session_id = uuid4().hex
    clicks = ["tea1", "tea2", "pan7", "pan8"]
    for index, click in enumerate(clicks):
        worker_clients[index % 2].send_events(click, session_id=session_id)
        for client in worker_clients:
            expected_item_ids = client.get_item_ids("/session/next", {"items": clicks[: index + 1]})
            assert (
                client.get_item_ids("/session/next", {"session_id": session_id})
                == expected_item_ids
            )


def test_import_invalidates_cached_list(installation, worker_clients):
    (top_item,) = {client.get_item_ids("/recommend/u4", k=1)[0] for client in worker_clients}
    (installation.directory / "more.csv").write_text(f"user,item\nu4,{top_item}")
    installation.run_command("import", "more.csv")
    assert all(client.get_item_ids("/recommend/u4", k=1) != [top_item] for client in worker_clients)


def test_workers_share_cache_entries_through_redis(installation, worker_clients):
    if "NEXTPICK_REDIS_URL" not in installation.env:
        pytest.skip("only Redis can be inspected from outside")
    cache = redis.Redis.from_url(installation.env["NEXTPICK_REDIS_URL"])
    cache.flushdb()
    first_result = worker_clients[0].request_json("/recommend/u6")
    (key,) = cache.keys()
    assert 0 < cache.ttl(key) <= 300
    cache.set(key, cache.get(key).replace(b"tea", b"TEA"))
    second_result = worker_clients[1].request_json("/recommend/u6")
    assert second_result["items"][0]["item_id"] == first_result["items"][0]["item_id"].upper()
    assert second_result["request_id"] != first_result["request_id"]
    cache.flushdb()


def test_retraining_and_rollback_fail_no_request(api, worker_clients):
    old_version = api.request_json("/ready")["model_version"]
    api.send_events("kettle", "tea1", user_id="first-to-buy-it")
    assert api.request_json("/similar/kettle")["unknown_items"] == ["kettle"]
    job_path = api.start_job(model="dccf", force=True)

    def request_lists_and_poll_job():
        assert all(len(client.get_item_ids("/recommend/u1")) == 10 for client in worker_clients)
        return api.get_job(job_path)["status"] not in ("queued", "running")

    wait_until(request_lists_and_poll_job)
    job = api.wait_for_job(job_path)
    assert (job["status"], job["progress"]) == ("promoted", 1)
    assert job["metrics"]["recommend"]["model"]["ndcg"] > 0
    assert {client.request_json("/recommend/u1")["model_version"] for client in worker_clients} == {
        job["version"]
    }
    assert api.request_json("/similar/kettle")["source"] == "model"

    worker_clients[0].request_json(
        f"/admin/models/{old_version}/activate", {}, headers=ADMIN_HEADERS
    )
    assert {client.request_json("/recommend/u1")["model_version"] for client in worker_clients} == {
        old_version
    }
    versions = api.request_json("/admin/models", headers=ADMIN_HEADERS)["models"]
    assert [(version["version"], version["active"]) for version in versions[:2]] == [
        (job["version"], False),
        (old_version, True),
    ]
    assert not api.request_json("/admin/models/resume", {}, headers=ADMIN_HEADERS)["paused"]


def test_event_sent_to_both_workers_concurrently_is_stored_once(worker_clients):
    user_id = uuid4().hex
    prefix = uuid4().hex

    def send_events(client):
        results = (
            client.send_events("tea1", user_id=user_id, event_id=f"{prefix}{number}")
            for number in range(30)
        )
        return sum(result["stored"] for result in results)

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(send_events, worker_clients)) == 30


@pytest.mark.parametrize("task", ["recommend", "session"])
def test_evaluate_metrics_match_served_lists(installation, worker_clients, task):
    """`evaluate` fits its own model from the file; the served lists must have the same metrics."""
    rng = np.random.default_rng(0)
    # Some of these ids are unknown, and no other test writes events for them.
    owner_ids = [f"u{number}" for number in range(305, 200, -1)]
    test_items = {
        owner_id: [
            f"{'pan' if int(owner_id[1:]) % 2 else 'tea'}{number}"
            for number in rng.permutation(21)[:4]
        ]
        for owner_id in owner_ids
    }
    rows = [f"{owner_id},{item}" for owner_id, items in test_items.items() for item in items]
    header = "user,item" if task == "recommend" else "session,item"
    (installation.directory / "test.csv").write_text("\n".join([header, *rows]))
    offline_metrics = installation.run_json_command(
        "evaluate", "--task", task, "--train", "train.csv", "--test", "test.csv", "--k", 5
    )

    online_metrics = []
    for index, (owner_id, items) in enumerate(test_items.items()):
        client = worker_clients[index % 2]
        if task == "session":
            for end in range(1, len(items)):
                item_ids = client.get_item_ids("/session/next", {"items": items[:end], "k": 5})
                rank = item_ids.index(items[end]) + 1 if items[end] in item_ids else np.inf
                online_metrics.append((rank <= 5, 1 / rank))
        else:
            hits = [item in items for item in client.get_item_ids(f"/recommend/{owner_id}", k=5)]
            discounts = 1 / np.log2(np.arange(2, 7))
            online_metrics.append(
                (sum(hits) / len(items), discounts @ hits / discounts[: len(items)].sum())
            )
    metric_names = ("recall", "ndcg") if task == "recommend" else ("hit", "mrr")
    assert [offline_metrics[name] for name in metric_names] == pytest.approx(
        np.mean(online_metrics, axis=0), abs=1e-9
    )
    assert offline_metrics["cases"] == len(online_metrics)
    assert offline_metrics["train_seconds"] > 0 < offline_metrics["peak_memory_mb"]

"""Starting from an empty store, the demo, and when `nextpick run` trains."""

import json
import subprocess

import pytest

from storage.database import create_database_client
from storage.database.schema import state
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_clustered_events

pytestmark = pytest.mark.slow


def test_empty_store_becomes_ready_after_failed_job_and_new_events(tmp_path):
    with Nextpick(tmp_path).run_server() as api:
        assert api.get("/health").status_code == 200
        assert api.get("/ready").status_code == 503
        assert api.get_item_ids("/recommend/u") == []
        assert api.get_item_ids("/session/next", {"items": ["a"]}) == []
        assert "no events yet" in api.wait_for_job(api.start_job())["reason"]

        api.send_events("a", "b", "b", user_id="u")
        assert api.get_item_ids("/popular") == ["a", "b"]  # one actor counts once for each item
        assert api.get_item_ids("/recommend/u") == []
        api.send_events("a", user_id="v")
        explanation = api.request_json("/explain", params={"user_id": "v", "item_id": "b"})
        assert explanation["because"] == []
        job_id = api.post("/admin/retrain", headers=ADMIN_HEADERS).json()["job_id"]
        version = api.wait_for_job(f"/admin/jobs/{job_id}")["version"]
        assert api.request_json("/ready")["model_version"] == version


@pytest.fixture(scope="module")
def demo_shop(tmp_path_factory):
    """An installation with blank keys, whose configured stores the demo must not touch."""
    directory = tmp_path_factory.mktemp("demo")
    stores = {"database_url": f"sqlite:///{directory}/real.db", "model_store": directory / "real"}
    return Nextpick(directory, api_key="", admin_key=" ", **stores)


@pytest.fixture(scope="module")
def demo_api(demo_shop):
    with demo_shop.run_server(verb="run") as api:
        del api.headers["X-API-Key"]
        yield api


def test_demo_curl_commands_work_as_printed(demo_api):
    lines = demo_api.log_path.read_text().splitlines()
    commands = [line for line in lines if line.startswith("  curl")]
    *lists, predictions, models = (
        json.loads(subprocess.check_output(command, shell=True)) for command in commands
    )
    assert [response["source"] for response in lists] == ["model"] * 4
    assert [len(response["items"]) for response in lists] == [5, 5, 5, 3]
    assert [1 < item["rating"] < 5 for item in predictions["items"]] == [True] * 3
    # This user has attributes and no events.
    assert demo_api.request_json("/recommend/customer-502")["source"] == "model"
    assert models["models"][0]["active"]


def test_demo_uses_separate_home_with_private_keys(demo_shop, demo_api):
    assert not create_database_client(demo_shop.database_url).has_table(state)
    assert not (demo_shop.directory / "real").exists()
    key_path = demo_shop.directory / ".nextpick/demo/admin.key"
    assert key_path.stat().st_mode & 0o777 == 0o600
    assert key_path.read_text().strip() not in demo_api.log_path.read_text()


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost.example.com"}, 401),
        ({"Origin": "http://example.com"}, 401),
        ({"Origin": "null"}, 401),
        ({"X-Forwarded-For": "127.0.0.1"}, 401),
        ({"X-Real-IP": "127.0.0.1"}, 401),
        ({"Forwarded": "for=127.0.0.1"}, 401),
    ],
)
def test_only_loopback_requests_may_omit_api_key(demo_api, headers, expected_status):
    assert demo_api.get("/popular", headers=headers).status_code == expected_status
    assert demo_api.get("/admin/models", headers=headers).status_code == 401


def test_run_trains_only_after_new_events_and_rejects_corrupt_version(tmp_path):
    shop = Nextpick(tmp_path)
    shop.run_command("import", write_clustered_events(tmp_path / "log.csv"))
    first = shop.run_json_command("train", "--model", "popular")
    with shop.run_server("log.csv", verb="run") as api:
        assert api.request_json("/ready")["model_version"] == first["version"]
        api.send_events("tea1", user_id="new")
    with shop.run_server(verb="run") as api:
        second, _ = shop.run_json_command("models", "list")["models"]
        assert second["active"]
        assert second["pipelines"]["session"]["model"] == "popular"
        directory = tmp_path / ".nextpick/models" / first["pipelines"]["session"]["folder"]
        (directory / "items.json").write_text("[]")
        response = api.post(f"/admin/models/{first['version']}/activate", headers=ADMIN_HEADERS)
        assert response.status_code == 409
        result = shop.run_command("models", "activate", first["version"], exit_code=1)
        assert "damaged" in result.stderr
        assert api.request_json("/popular")["model_version"] == second["version"]

"""Metrics, logs, key rotation, `status` and `events delete`."""

import time

import pytest

from app.monitoring.anomalies import detect_anomalies
from tests.support.servers import wait_until
from tests.support.service import ADMIN_HEADERS, ADMIN_KEY, Nextpick
from tests.support.synthetic_data import write_clustered_events, write_event_csv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Nextpick(tmp_path_factory.mktemp("monitoring"), access_log="true")
    shop.run_command("import", write_clustered_events(shop.directory / "log.csv"))
    shop.run_command("train", "--model", "item-knn")
    return shop


@pytest.fixture(scope="module")
def api(shop):
    with shop.run_server("--workers", 2) as client:
        yield client


def test_metrics_are_summed_over_workers_and_contain_no_ids(worker_clients):
    before = worker_clients[0].get_metrics()
    for client in worker_clients:
        for path in ("/recommend/u7?k=3", "/recommend/u7?k=3", "/recommend/secret?k=4", "/secret"):
            client.get(path)
        client.send_events("tea1", "tea2", user_id="secret-too", event_id="once")
    expected = {
        "requests_total /recommend/{user:path} 2xx": 6,
        "request_seconds_count /recommend/{user:path}": 6,
        "requests_total other 4xx": 2,
        "cache_lookups_total hit": 2,
        "cache_lookups_total miss": 4,
        "lists_total model": 4,
        "lists_total popular": 2,
        "events_total stored": 2,
        "events_total duplicate": 2,
    }
    for client in reversed(worker_clients):
        after = client.get_metrics()
        assert {name: after[name] - before[name] for name in expected} == expected
    assert (after["jobs_total promoted"], after["database_up"]) == (1, 1)
    assert after["model_age_seconds"] > 0
    assert "secret" not in worker_clients[0].get("/metrics").text
    assert worker_clients[0].get("/metrics", headers={"X-API-Key": ""}).status_code == 401


def wait_for_log_record(api, response):
    request_id = response.headers["X-Request-ID"]

    def find_records():
        return [each for each in api.read_log_records() if each.get("request_id") == request_id]

    return wait_until(find_records)[0]


def test_request_is_logged_as_one_json_line_with_its_id_and_no_key(api):
    response = api.get("/recommend/u1", headers={"X-Request-ID": "theirs"})
    assert response.headers["X-Request-ID"] == response.json()["request_id"]
    record = wait_for_log_record(api, response)
    assert (record["status"], record["caller_request_id"]) == (200, "theirs")

    path = f'/nowhere/%0A{{"level":"error"}}%1B/{ADMIN_KEY}?key={ADMIN_KEY}'
    record = wait_for_log_record(api, api.get(path, headers=ADMIN_HEADERS))
    assert record["path"] == '/nowhere/\n{"level":"error"}\x1b/***'
    assert ADMIN_KEY not in api.log_path.read_text()


def test_event_deletion_affects_every_worker_immediately(shop, worker_clients):
    api = worker_clients[0]
    early = "2020-01-01T09:00:00Z"
    late = "2020-01-01T10:00:00Z"
    api.send_events("pan1", "pan2", user_id="bot", type="Add To Cart", timestamp=early)
    api.send_events("pan3", user_id="bot", session_id="s", timestamp=late)
    assert {client.request_json("/recommend/bot")["source"] for client in worker_clients} == {
        "model"
    }

    def delete_events(*conditions):
        return shop.run_json_command("events", "delete", *conditions)

    assert delete_events("--type", "add-to-cart", "--dry-run") == {"matched": 2, "deleted": 0}
    assert delete_events("--user", "bot", "--user", "' OR 1=1", "--session", "s")["deleted"] == 1
    assert delete_events("--since", "2020-01-01", "--until", early)["deleted"] == 0
    assert delete_events("--since", early, "--until", late)["deleted"] == 2
    assert {client.request_json("/recommend/bot")["source"] for client in worker_clients} == {
        "popular"
    }
    assert api.request_json("/recommend/u1")["source"] == "model"


@pytest.mark.parametrize("conditions", [[], ["--user", ""], ["--since", "2025"]])
def test_event_deletion_rejects_missing_or_invalid_conditions(shop, conditions):
    assert "Invalid value" in shop.run_command("events", "delete", *conditions, exit_code=2).stderr


def test_keys_rotate_without_restart(tmp_path):
    shop = Nextpick(tmp_path, api_key="", old_admin_key="former")
    key_path = tmp_path / ".nextpick/api.key"

    def get_status(key, path="/popular"):
        return api.get(path, headers={"X-API-Key": key}).status_code

    with shop.run_server() as api:
        old_key = key_path.read_text().strip()
        assert get_status(old_key) == get_status("former", "/admin/models") == 200
        output = shop.run_command("keys", "rotate", "api").stdout
        new_key = key_path.read_text().strip()
        assert get_status(new_key) == get_status(old_key) == 200
        assert new_key != old_key
        assert new_key not in output
        assert key_path.stat().st_mode & 0o777 == 0o600
        assert "keys retire" in shop.run_command("keys", "rotate", "api", exit_code=2).stderr
        shop.run_command("keys", "retire", "api")
        wait_until(lambda: get_status(old_key) == 401, timeout=10)
        assert get_status(new_key) == 200


def test_status_reports_event_type_that_has_stopped(tmp_path, database, database_url):
    shop = Nextpick(tmp_path, database_url=database_url)
    now = int(time.time())
    # The log time is that of the fifth most recent actor, 4 hours ago.
    last_purchase_age = 4 + 48
    rows = [
        (f"u{age % 9}", f"i{age % 7}", event_type, now - 3600 * age)
        for age in range(240)
        for event_type in ("view", "purchase")
        if event_type == "view" or age >= last_purchase_age
    ]
    shop.run_command("import", write_event_csv(tmp_path / "log.csv", rows, "user,item,type,time"))
    with database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE state SET created_at = 0")
    output = shop.run_command("status", exit_code=1).stdout
    assert "'purchase' has stopped, with 0 in the last 48 hours against 24 a day" in output
    assert "run `nextpick train`" in output
    assert "retraining is overdue" in output


def test_status_passes_for_healthy_installation(shop):
    status = shop.run_json_command("status")
    assert status["ok"]
    subjects = {check["subject"] for check in status["checks"]}
    assert subjects >= {"database", "cache", "model", "jobs"}


@pytest.mark.parametrize(
    ("daily_counts", "expected"),
    [
        ([100] * 8, []),
        ([3, 100, 100, 100], ["stopped"]),
        ([0] * 12 + [50] * 5, ["stopped"]),
        ([0, 0, 90, 90, 90, 90, 90, 0, 0, 90], []),  # The shop is closed at weekends.
        ([0, 0, 0, 90, 90, 90, 90, 90, 0, 0, 90], ["stopped"]),
        ([0, 2, 1, 3, 2], []),  # The counts are too small to be significant.
        ([900, 100, 100, 100], ["spiked"]),
        ([900, 0, 0, 0], ["spiked"]),
        ([900, *[100] * 6, 800], []),  # The peak is weekly.
        ([30, 2, 2, 2], []),
    ],
)
def test_anomaly_detection_classifies_daily_counts(daily_counts, expected):
    messages = detect_anomalies({"cart": daily_counts, "view": [500] * len(daily_counts)})
    assert [message.split()[2].rstrip(",") for message in messages] == expected

"""Business rules and user data routes, over HTTP, with two workers and the cache enabled."""

import time
from datetime import UTC, datetime

import pytest

from tests.support.servers import create_postgres_database, wait_until
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_clustered_events

ROUTES = [
    ("/recommend/u0", None),
    ("/popular", None),
    ("/similar/tea1", None),
    ("/similar", {"items": ["tea1", "tea2"], "mode": "together"}),
    ("/session/next", {"items": ["tea1"]}),
]


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def installation(request, tmp_path_factory):
    settings = {}
    if request.param == "postgresql":
        settings["database_url"] = create_postgres_database(request.getfixturevalue("postgres_url"))
    installation = Nextpick(tmp_path_factory.mktemp("rules"), **settings)
    rows = (
        f"{cluster}{number},{cluster},{number}"
        for cluster in ("tea", "pan")
        for number in range(20)
    )
    (installation.directory / "items.csv").write_text("\n".join(["id,category,price", *rows]))
    installation.run_command(
        "import", write_clustered_events(installation.directory / "log.csv"), "--items", "items.csv"
    )
    installation.run_command("train", "--model", "popular")
    installation.run_command("train", "--model", "item-knn")
    return installation


@pytest.fixture(scope="module")
def api(installation):
    with installation.run_server("--workers", 2) as client:
        yield client


def request_list(api, path, body=None, **options):
    if body:
        return api.request_json(path, body | options)
    return api.request_json(path, params=options)


def list_versions(api):
    models = api.request_json("/admin/models", headers=ADMIN_HEADERS)["models"]
    return [model["version"] for model in models]


@pytest.mark.parametrize(("path", "body"), ROUTES)
def test_every_list_route_applies_every_rule(api, path, body):
    rules = {"filter": "price >= 10", "boost": "category == 'pan' ^ 100", "diversify": "category:3"}
    items = request_list(api, path, body, details=True, **rules)["items"]
    assert [item["attributes"]["category"] for item in items] == ["pan"] * 3 + ["tea"] * 3
    assert min(item["attributes"]["price"] for item in items) >= 10


def test_pagination_repeats_no_item_across_events_and_version_changes(worker_clients):
    versions = list_versions(worker_clients[0])
    returned_items = []
    options = {"k": 7, "filter": "price is not missing"}
    for index in range(6):
        api = worker_clients[index % 2]
        api.request_json(
            f"/admin/models/{versions[1 - index % 2]}/activate", {}, headers=ADMIN_HEADERS
        )
        page = request_list(api, "/recommend/browser", **options)
        returned_items += [item["item_id"] for item in page["items"]]
        api.send_events(returned_items[-1], user_id="browser")
        options["cursor"] = page["next_cursor"]
    assert (len(returned_items), len(set(returned_items)), page["next_cursor"]) == (40, 40, None)


@pytest.mark.parametrize(
    ("options", "expected_detail"),
    [
        ({"filter": "price <"}, "filter: at position 8"),
        ({"filter": "prise < 3"}, "filter: no item has 'prise'; the names are: category, group_id"),
        ({"boost": "price < 3 ^ 0"}, "boost[0]: expected a factor"),
        ({"diversify": "brand:2"}, "diversify: no item has 'brand'"),
        ({"cursor": "10"}, "cursor: expected the next_cursor"),
        ({"scenario": "nope"}, "scenario: there is no 'nope'"),
        ({"model_version": "nope"}, "model_version: there is no usable version"),
    ],
)
def test_invalid_option_error_names_option(api, options, expected_detail):
    response = api.get("/popular", params=options, headers=ADMIN_HEADERS)
    assert (response.status_code, response.json()["detail"][: len(expected_detail)]) == (
        422,
        expected_detail,
    )


def test_model_version_option_requires_admin_key(api):
    options = {"model_version": list_versions(api)[1]}
    assert api.get("/recommend/u1", params=options).status_code == 403
    result = api.request_json("/recommend/u1", params=options, headers=ADMIN_HEADERS)
    assert (result["model_version"], result["source"]) == (options["model_version"], "popular")


def test_scenario_change_applies_to_every_worker_immediately(worker_clients):
    writer, reader = worker_clients

    def save_scenario(**scenario):
        return writer.put("/admin/scenarios/home", json=scenario, headers=ADMIN_HEADERS)

    save_scenario(
        k=2, filter="price < 2", pinned=["pan1"], blocked=["pan0", "tea0"]
    ).raise_for_status()
    assert reader.get_item_ids("/popular", scenario="home", k=9) == ["pan1", "tea1"]
    assert reader.get_item_ids("/popular", scenario="home", filter="category == 'tea'") == ["tea1"]
    assert save_scenario(filter="colour == 'red'").status_code == 422
    save_scenario(k=1, pinned=["tea9"]).raise_for_status()
    assert reader.get_item_ids("/popular", scenario="home") == ["tea9"]
    scenarios = reader.request_json("/admin/scenarios", headers=ADMIN_HEADERS)["scenarios"]
    assert scenarios["home"]["pinned"] == ["tea9"]
    writer.delete("/admin/scenarios/home", headers=ADMIN_HEADERS).raise_for_status()
    assert reader.get("/popular?scenario=home").status_code == 422


def test_scenario_name_may_contain_slash(api):
    path = "/admin/scenarios/home%2Fmobile"
    api.put(path, json={"k": 2}, headers=ADMIN_HEADERS).raise_for_status()
    assert (
        len(api.get_item_ids("/popular", scenario="home/mobile"))
        == api.request_json(path, headers=ADMIN_HEADERS)["k"]
        == 2
    )
    api.delete(path, headers=ADMIN_HEADERS).raise_for_status()


def test_explanation_contributions_equal_score_differences(api):
    api.send_events("pan3", "tea5", "tea6", user_id="curious")
    api.send_events("pan3", "tea5", user_id="less-curious")
    (top_item,) = request_list(
        api, "/recommend/curious", k=1, explain=True, filter="category == 'tea'"
    )["items"]
    contributions = {item["item_id"]: item["contribution"] for item in top_item["because"]}
    rank_body = {"user_id": "less-curious", "items": [top_item["item_id"]]}
    (ablated_item,) = api.request_json("/rank", rank_body)["items"]
    assert contributions.keys() == {"tea5", "tea6"}
    assert contributions["tea6"] == pytest.approx(
        top_item["score"] - ablated_item["score"], abs=1e-5
    )
    explanation = request_list(api, "/explain", user_id="curious", item_id=top_item["item_id"])
    assert (explanation["shown"], explanation["reason"], explanation["because"]) == (
        True,
        "model",
        top_item["because"],
    )
    assert request_list(api, "/explain", user_id="curious", item_id="tea5")["reason"] == "seen"


def test_new_item_is_retrievable_immediately(worker_clients):
    writer, reader = worker_clients
    attributes = {"category": "pan", "published": datetime.now(UTC).isoformat()}
    writer.put_records("/items", {"item_id": "wok", "attributes": attributes})
    assert reader.get_item_ids("/popular", filter="age(published) < 48h") == ["wok"]
    assert {item_id[:3] for item_id in reader.get_item_ids("/similar/wok")} == {"pan"}
    assert reader.get_item_ids("/recommend/u1")[-1] == "wok"
    assert "wok" not in reader.get_item_ids("/recommend/u0")
    assert "wok" not in reader.get_item_ids("/recommend/u1", new_share=0)


def test_merged_visitor_is_erased_with_account(worker_clients):
    api, reader = worker_clients
    api.send_events("pan1", session_id="visit")
    api.send_events("pan2", user_id="cookie/1", session_id="visit")
    api.put_records("/users", {"user_id": "cookie/1", "attributes": {"town": "Leeds"}})

    def get_sources():
        results = [reader.request_json(f"/recommend/{user_id}") for user_id in ("cookie/1", "jo")]
        results.append(reader.request_json("/session/next", {"session_id": "visit"}))
        return [result["source"] for result in results]

    assert get_sources() == ["model", "popular", "model"]
    assert api.request_json("/users/jo/merge", {"from": "cookie/1"}) == {"events": 1}
    assert get_sources() == ["popular", "model", "model"]
    user_data = api.request_json("/users/jo", headers=ADMIN_HEADERS)
    assert (user_data["merged_from"], user_data["attributes"]) == (["cookie/1"], {"town": "Leeds"})
    assert [event["item_id"] for event in user_data["events"]] == ["pan1", "pan2"]

    assert api.get("/users/jo").status_code == api.delete("/users/jo").status_code == 403
    assert api.delete("/users/jo", headers=ADMIN_HEADERS).json() == {"events": 2}
    for user_id in ("jo", "cookie/1"):
        assert api.get(f"/users/{user_id}", headers=ADMIN_HEADERS).status_code == 404
    assert get_sources() == ["popular"] * 3


def test_merging_two_customers_needs_admin_key_and_is_reversible(api):
    for user_id, order_id in (("ann", "a1"), ("ann", "a2"), ("bob", "b1")):
        api.send_events("pan1", user_id=user_id, order_id=order_id)
    body = {"from": "ann"}
    assert api.post("/users/bob/merge", json=body).status_code == 409
    assert api.request_json("/users/bob/merge", body, headers=ADMIN_HEADERS) == {"events": 2}
    assert api.post("/users/bob/unmerge", json=body).status_code == 403
    assert api.request_json("/users/bob/unmerge", body, headers=ADMIN_HEADERS) == {"events": 2}
    assert api.delete("/users/bob", headers=ADMIN_HEADERS).json() == {"events": 1}
    assert api.delete("/users/ann", headers=ADMIN_HEADERS).json() == {"events": 2}


def test_reimport_does_not_restore_erased_user(installation, api):
    assert api.delete("/users/u7", headers=ADMIN_HEADERS).json()["events"] > 0
    assert installation.run_json_command("import", "log.csv")["stored"] == 0
    assert api.get("/users/u7", headers=ADMIN_HEADERS).status_code == 404
    api.send_events("tea1", user_id="u7")
    assert len(api.request_json("/users/u7", headers=ADMIN_HEADERS)["events"]) == 1


def test_retention_deletes_old_events(tmp_path):
    installation = Nextpick(tmp_path, retention_days=30)
    now = int(time.time())
    (tmp_path / "log.csv").write_text(f"user,item,time\nu,old,{now - 31 * 86_400}\nu,new,{now}")
    installation.run_command("import", "log.csv")
    with installation.run_server() as api:
        wait_until(lambda: "old events were deleted" in api.log_path.read_text())
        events = api.request_json("/users/u", headers=ADMIN_HEADERS)["events"]
        assert [event["item_id"] for event in events] == ["new"]

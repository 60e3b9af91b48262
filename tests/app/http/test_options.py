"""Each accepted option takes effect, and none overrides more than it should."""

from contextlib import contextmanager

import pytest

from tests.support.servers import wait_until
from tests.support.service import ADMIN_HEADERS

TEA_ITEM_IDS = [f"tea{index}" for index in range(20)]


def save_scenario(api, name, **options):
    api.put(f"/admin/scenarios/{name}", json=options, headers=ADMIN_HEADERS).raise_for_status()


@contextmanager
def run_experiment(api, name, arms, **design):
    api.request_json(
        "/admin/experiments", {"name": name, "arms": arms, **design}, headers=ADMIN_HEADERS
    )
    try:
        yield
    finally:
        api.request_json(f"/admin/experiments/{name}/stop", {}, headers=ADMIN_HEADERS)


@pytest.mark.parametrize("route", ["popular", "similar/tea1"])
def test_seen_exclude_removes_the_items_of_the_viewer(api, route):
    path = f"/{route}"
    user_id = f"viewer-of-{route}"
    options = {"user_id": user_id, "seen": "exclude", "new_share": 0}
    baseline = api.get_item_ids(path, k=7, new_share=0)
    purchased, disliked, impression, *other_items = baseline
    assert api.get_item_ids(path, k=7, **options) == baseline  # now cached
    for item_id, event_type in (
        (purchased, "purchase"),
        (disliked, "dislike"),
        (impression, "impression"),
    ):
        api.send_events(item_id, user_id=user_id, type=event_type)
    assert api.get_item_ids(path, k=5, **options) == [impression, *other_items]
    assert api.get_item_ids(path, k=7, user_id=user_id, new_share=0) == baseline
    save_scenario(api, "unseen", seen="exclude", new_share=0)
    assert api.get_item_ids(path, k=5, user_id=user_id, scenario="unseen") == [
        impression,
        *other_items,
    ]
    api.delete("/admin/scenarios/unseen", headers=ADMIN_HEADERS).raise_for_status()


def test_popular_with_seen_exclude_does_not_share_the_cache_entry_of_recommend(api):
    assert api.request_json("/recommend/u1?seen=exclude")["source"] == "model"
    assert api.request_json("/popular?seen=exclude&user_id=u1")["source"] == "popular"


def test_scenario_arm_on_any_list_keeps_the_rules_of_other_scenarios(api):
    api.put_records("/items", *({"item_id": item_id} for item_id in TEA_ITEM_IDS))
    save_scenario(api, "arm", k=2, blocked=["tea2"], pinned=["pan1", "tea3"])
    save_scenario(api, "cart", k=3, blocked=["tea3"], filter=f"item_id in {TEA_ITEM_IDS[:5]}")
    body = {"user_ids": [f"u{index}" for index in range(20)], "seen": "include"}

    def get_lists_by_arm(**options):
        lists = {"control": set(), "test": set()}
        for result in api.request_json("/recommend", body | options)["results"]:
            lists[result["experiment"]["arm"]].add(
                frozenset(item["item_id"] for item in result["items"])
            )
        return lists

    with run_experiment(api, "layered", [{"name": "control"}, {"name": "test", "scenario": "arm"}]):
        cart_lists = get_lists_by_arm(scenario="cart")
        assert cart_lists["test"] == {frozenset(["tea0", "tea1", "tea4"])}
        assert set().union(*cart_lists["control"]) == {"tea0", "tea1", "tea2", "tea4"}
        assert get_lists_by_arm()["test"] == {frozenset(["pan1", "tea3"])}
    for name in ("arm", "cart"):
        api.delete(f"/admin/scenarios/{name}", headers=ADMIN_HEADERS).raise_for_status()


def test_anonymous_session_is_assigned_to_an_arm(api):
    def get_complete_results():
        arms = api.request_json("/admin/experiments/sessions", headers=ADMIN_HEADERS)["results"][
            "arms"
        ]
        return sum(arm["lists"] for arm in arms) == 24 and arms

    session_ids = {"control": [], "model": []}
    with run_experiment(api, "sessions", [{"name": name} for name in session_ids]):
        for session_id in (f"anonymous{index}" for index in range(12)):
            first_result, second_result = (
                api.request_json("/session/next", {"session_id": session_id}) for _ in range(2)
            )
            assert first_result["experiment"] == second_result["experiment"]
            arm = first_result["experiment"]["arm"]
            session_ids[arm].append(session_id)
            fields = {"type": "purchase", "price": 3} if arm == "model" else {"rating": 1}
            api.send_events(
                "tea1", session_id=session_id, request_id=first_result["request_id"], **fields
            )
        assert "experiment" not in api.request_json("/session/next", {"items": ["tea1"]})
        arms = wait_until(get_complete_results, 30)
    assert [arm["users"] for arm in arms] == [*map(len, session_ids.values())]
    metrics = "click_through", "conversion", "revenue"
    assert [[arm[name]["value"] for name in metrics] for arm in arms] == [[0, 0, 0], [0.5, 1, 3]]


@pytest.mark.parametrize(
    ("path", "body", "expected_field"),
    [
        ("/popular?scenario=a&scenario=b", None, "scenario"),
        ("/recommend/u1?k=1&k=2", None, "k"),
        ("/recommend/u1?mode=together", None, "mode"),
        ("/session/next", {"items": ["tea1"], "mode": "together"}, "mode"),
        ("/recommend?k=1", {"user_ids": ["u1"]}, "query"),
        ("/events?dry_run=true", {"events": []}, "query"),
    ],
)
def test_option_that_would_be_ignored_is_rejected(api, path, body, expected_field):
    response = api.request("GET" if body is None else "POST", path, json=body)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (422, expected_field)


def test_cursor_is_rejected_for_several_users(api):
    cursor = api.request_json("/recommend/u1?k=1")["next_cursor"]
    api.request_json("/recommend", {"user_ids": ["u1"], "cursor": cursor})
    response = api.post("/recommend", json={"user_ids": ["u1", "u2"], "cursor": cursor})
    assert (response.status_code, "cursor" in response.json()["detail"]) == (422, True)


def test_docs_page_sends_no_default_that_overrides_a_scenario(api, page):
    page.goto(f"{api.base_url}/docs")
    page.get_by_text("/popular", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_placeholder("scenario").fill("home")
    with page.expect_request("**/popular?*") as request:
        page.get_by_role("button", name="Execute").click()
    assert request.value.url.partition("?")[2].replace("&explain=false", "") == "scenario=home"

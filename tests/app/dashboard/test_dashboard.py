"""Each page's main task, in a real Chromium."""

import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import httpx
import pytest
from playwright.sync_api import expect

from app.auth import tokens
from app.dashboard.stats_cache import StatsCache
from tests.support.servers import wait_until
from tests.support.service import ADMIN_HEADERS, ADMIN_KEY, API_KEY, Nextpick
from tests.support.synthetic_data import write_clustered_events

SCRIPT_TAG = "<script>alert(1)</script>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    shop = Nextpick(tmp_path_factory.mktemp("dashboard"))
    rows = (
        f"{category}{index},{category.title()} no. {index},{category},{index}"
        for category in ("tea", "pan")
        for index in range(20)
    )
    (shop.directory / "items.csv").write_text("\n".join(["id,name,category,price", *rows]))
    shop.run_command(
        "import", write_clustered_events(shop.directory / "log.csv"), "--items", "items.csv"
    )
    shop.run_command("train", "--model", "item-knn")
    with shop.run_server(verb="run") as client:
        client.link = re.search(r"\S+ticket=\S+", client.log_path.read_text())[0]
        yield client


@pytest.fixture
def open_section(api, page):
    ticket = tokens.encode_token(tokens.create_token(ADMIN_KEY), "link")
    page.goto(f"{api.base_url}/dashboard/sign-in?ticket={ticket}")
    return lambda name: page.get_by_role("navigation").get_by_text(name).click()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_printed_link_works_only_locally_and_not_as_a_cookie(api):
    with httpx.Client(base_url=api.base_url, trust_env=False) as anonymous_client:
        assert (
            anonymous_client.get(api.link, headers={"X-Forwarded-For": "192.0.2.1"}).status_code
            == 401
        )
        cookie_headers = {"Cookie": f"nextpick={api.link.partition('=')[2]}"}
        assert anonymous_client.get("/dashboard/users", headers=cookie_headers).status_code == 401
        assert anonymous_client.get(api.link).status_code == 303
        assert anonymous_client.get("/dashboard/users").status_code == 200
        assert anonymous_client.get("/admin/models").status_code == 401


def test_sign_in_and_sign_out_work_with_keyboard(api, page):
    page.goto(f"{api.base_url}/")
    page.get_by_label("Admin key").press_sequentially(f"{API_KEY}\n")
    expect(page.get_by_role("alert")).to_have_text("That is not the admin key.")
    page.get_by_label("Admin key").press_sequentially(f"{ADMIN_KEY}\n")
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    assert page.evaluate("document.cookie") == ""
    assert ADMIN_KEY not in str(page.context.cookies())
    for key in ("Tab",) * 4 + ("Enter",):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Playground")).to_be_visible()
    click_button(page, "Sign out")
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert page.goto(f"{api.base_url}/dashboard/users").status == 401
    assert page.goto(api.link).status == 401


def test_cross_site_form_is_rejected(api, page, open_section, tmp_path):
    """The browser also sends the cookie from another port of this host: the hardest case."""
    form = (
        f'<form method=post action="{api.base_url}/dashboard/scenarios"><button name=name value=x>'
    )
    (tmp_path / "index.html").write_text(form)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_server:
        Thread(target=other_server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_server.server_port}/")
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text("not sent from the dashboard")
        other_server.shutdown()
    for origin in ({}, {"Origin": "null"}, {"Origin": "http://example.com"}):
        response = api.post(
            "/dashboard/scenarios", data={"name": "x"}, headers=ADMIN_HEADERS | origin
        )
        assert response.status_code == 403
    assert api.get("/admin/scenarios/x", headers=ADMIN_HEADERS).status_code == 404


def test_overview_counts_lists_and_clicks(api, page, open_section):
    responses = [api.request_json(f"/recommend/{user}") for user in ("u1", "u1", "u2", "nobody")]
    api.send_events("pan1", user_id="u1", request_id=responses[0]["request_id"])
    wait_until(lambda: page.reload() and "Lists served\n4" in page.inner_text("main"))
    hits, misses = (
        api.get_metrics()[f"cache_lookups_total {outcome}"] for outcome in ("hit", "miss")
    )
    for expected_text in (
        "Click-through25.0%",
        "Fallback share25.0%",
        f"hits{hits / (hits + misses):.1%}",
        "Latency≤",
    ):
        expect(page.locator("main")).to_contain_text(expected_text)
    expect(page.get_by_role("img", name="Lists an hour")).to_be_visible()


def test_playground_applies_user_clicks_and_filter(page, open_section):
    open_section("Playground")
    page.get_by_label("User").press_sequentially("u0\n")
    first_row = page.get_by_role("region", name="List").get_by_role("row").first
    expect(first_row).to_contain_text("Because of Tea no.")
    page.get_by_label("Filter").press_sequentially("price <\n")
    expect(page.get_by_role("alert")).to_contain_text("at position 8")
    page.get_by_label("Filter").fill('category == "pan"')
    click_button(page, "Show the list")
    expect(first_row).to_contain_text("Pan no.")
    clicked_name = first_row.get_by_role("link").first.inner_text()
    first_row.get_by_text("Click").click()
    expect(first_row).to_contain_text(f"Because of {clicked_name}")


def test_search_finds_items_and_users_and_escapes_html(api, page, open_section):
    api.put_records(
        "/items",
        {"item_id": SCRIPT_TAG, "attributes": {"name": SCRIPT_TAG, SCRIPT_TAG: [SCRIPT_TAG]}},
    )
    api.send_events(SCRIPT_TAG, user_id=f'"{SCRIPT_TAG}%', type=SCRIPT_TAG)
    for name, text in (("Items", "alert"), ("Users", "%")):
        open_section(name)
        page.get_by_role("searchbox").press_sequentially(f"{text}\n")
        expect(page.get_by_role("row")).to_have_count(2)
        page.get_by_role("link", name=SCRIPT_TAG).click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(SCRIPT_TAG)
    page.get_by_text("Open in the playground").click()
    expect(page.get_by_role("link", name=SCRIPT_TAG)).to_be_visible()
    assert page.locator("script").count() == 1
    open_section("Items")
    page.get_by_role("searchbox").press_sequentially("no such thing\n")
    expect(page.get_by_text("No item matches.")).to_be_visible()


def test_search_finds_item_immediately_after_upsert(api):
    for item_id in ("fresh-1", "fresh-2", "fresh-3"):
        api.put_records("/items", {"item_id": item_id, "available": False})
        response = api.get("/dashboard/items?q=fresh", headers=ADMIN_HEADERS)
        assert f"<code>{item_id}</code>" in response.text


def test_retraining_shows_its_progress_and_can_be_compared_and_rolled_back(api, page, open_section):
    initial_version = api.request_json("/ready")["model_version"]
    open_section("Models")
    click_button(page, "Retrain")
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("link", name="Compare").click()  # the link appears without a reload
    expect(page.get_by_role("region", name="List")).to_have_count(2)
    assert api.request_json("/ready")["model_version"] != initial_version
    open_section("Models")
    click_button(page, "Roll back")
    expect(page.get_by_text("Promotion is paused")).to_be_visible()
    assert api.request_json("/ready")["model_version"] == initial_version
    click_button(page, "Resume")
    expect(page.get_by_text("Promotion is paused")).to_have_count(0)


def test_scenario_can_be_saved_edited_and_deleted(api, page, open_section):
    open_section("Scenarios")
    for label, text in {"Name": "home", "Filter": "prize < 2", "Pinned ids": "pan1\ntea0"}.items():
        page.get_by_label(label).fill(text)
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("no item has 'prize'")
    page.get_by_label("Filter").fill("price < 2")
    click_button(page, "Save")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("How many").fill("2")
    click_button(page, "Save")
    expect(page.get_by_role("region", name="Saved")).to_contain_text("k 2")
    assert api.get_item_ids("/popular", scenario="home") == ["pan1", "tea0"]
    click_button(page, "Delete")
    expect(page.get_by_text("A scenario is a set of rules")).to_be_visible()


def test_experiment_can_be_started_viewed_and_stopped(api, page, open_section):
    open_section("Experiments")
    page.get_by_label("Name").press_sequentially("launch\n")
    expect(page.get_by_role("status")).to_contain_text("Too early to tell")
    users = [f"visitor{index}" for index in range(300)]
    arms = [
        result["experiment"]["arm"]
        for result in api.request_json("/recommend", {"user_ids": users})["results"]
    ]
    buyers = (user for user, arm in zip(users, arms, strict=True) if arm == "challenger")
    api.request_json(
        "/events",
        {"events": [{"user_id": user_id, "item_id": "a", "type": "buy"} for user_id in buyers]},
    )
    wait_until(lambda: page.reload() and "Challenger beats control" in page.inner_text("main"))
    click_button(page, "Stop the experiment")
    open_section("Experiments")
    expect(page.get_by_role("row")).to_contain_text("stopped")


def test_every_page_shows_empty_state_for_empty_database(tmp_path, database_url):
    expected = {
        "/": "No model is live",
        "/dashboard/playground": "No item is eligible",
        "/dashboard/items": "There are no items yet",
        "/dashboard/users": "There are no users yet",
        "/dashboard/models": "There is no model yet",
        "/dashboard/experiments": "No experiment has run yet",
        "/dashboard/user?id=x": "There is no user",
        "/dashboard/users?q=%00": "That did not work",
    }
    with Nextpick(tmp_path, database_url=database_url).run_server() as api:
        for path, text in expected.items():
            assert text in api.get(path, headers=ADMIN_HEADERS).text


def test_slow_stats_are_computed_once_without_blocking():
    cache = StatsCache()
    release_event = Event()
    counts = iter(range(1, 9))

    def compute_stats():
        release_event.wait()
        return next(counts)

    assert (
        cache.get_or_compute("x", compute_stats)
        == cache.get_or_compute("x", compute_stats)
        == (None, True)
    )
    release_event.set()
    assert (
        cache.get_or_compute("x", compute_stats)
        == cache.get_or_compute("x", compute_stats)
        == (1, False)
    )


@pytest.mark.parametrize("path", ["/dashboard", "/dashboard/"])
def test_dashboard_path_redirects_to_overview(api, path):
    assert httpx.get(api.base_url.join(path), follow_redirects=True).url.path == "/"

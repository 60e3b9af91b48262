"""`nextpick report`, and its page in a browser."""

import json
from datetime import datetime

import numpy as np
import pytest
from typer.testing import CliRunner

from app.cli.main import cli
from tests.support.service import Nextpick
from tests.support.synthetic_data import (
    SECONDS_PER_DAY,
    START_TIMESTAMP,
    generate_order_rows,
    write_event_csv,
)

pytestmark = pytest.mark.slow

SCRIPT_TAG = "<script>alert(1)</script>"


@pytest.fixture
def run_report(tmp_path, page):
    """Return a function that reports on a table, opens the page, and returns the JSON output."""

    def run_report(*table):
        path = write_event_csv(tmp_path / "log.csv", *table)
        output_path = tmp_path / "report.html"
        arguments = ["report", str(path), "--out", str(output_path), "--json"]
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        page.goto(output_path.as_uri())
        return json.loads(result.stdout.splitlines()[-1])

    return run_report


def test_significant_lift_is_reported_in_self_contained_page_without_storing_data(tmp_path, page):
    shop = Nextpick(tmp_path)
    rows = generate_order_rows("tastes")
    files = [
        write_event_csv(tmp_path / name, half, "who,item_id,timestamp")
        for name, half in (("<img src=x>.csv", rows[::2]), ("more.csv", rows[1::2]))
    ]
    # The first hundred are variants, in pairs.
    item_rows = [(n, f"g{n % 50}" * (n < 100), SCRIPT_TAG if n % 3 else "Café") for n in range(200)]
    items = write_event_csv(tmp_path / "items.csv", item_rows, "item_id,group_id,Title")
    initial_paths = set(tmp_path.iterdir())
    summary = shop.run_json_command("report", *files, "--items", items, "--map", "user_id=who")
    output_path = tmp_path / "report.html"
    assert set(tmp_path.iterdir()) - initial_paths == {output_path}
    lift = summary["against"]["bestsellers"]
    precision = summary["precision"]
    assert summary["verdict"] == "better"
    assert 0 < lift["low"] < lift["lift"] < lift["high"]
    assert lift["lift"] == pytest.approx(precision["auto"] / precision["bestsellers"] - 1)

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(output_path.as_uri())
    assert page.inner_text("h1") == "Nextpick beat bestsellers and “buy again”."
    assert page.locator(".big").first.inner_text() == f"{lift['lift']:+.0%}"
    assert set(page.locator("#samples bdi").all_inner_texts()) == {SCRIPT_TAG, "Café"}
    assert page.locator("script, img, link, iframe, [href], [src]").count() == 0
    assert page.locator("svg[role=img]").count() == 8
    assert requests == [output_path.as_uri()]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_shuffled_data_shows_no_lift(run_report, page):
    assert run_report(generate_order_rows("shuffled"))["verdict"] != "better"
    assert "beat" not in page.inner_text("h1")
    assert page.locator("#verdict .better").count() == 0


def test_page_discloses_missing_timestamps_and_repeat_purchases(run_report, page):
    rows = dict.fromkeys(
        (user, item, f"Mug {item}") for user, item, _ in generate_order_rows("tastes")
    )
    summary = run_report(rows, "user_id,item_id,Product Name")
    assert {name[:4] for name in page.locator("#samples bdi").all_inner_texts()} == {"Mug "}
    assert (summary["by_time"], list(summary["against"])) == (False, ["bestsellers"])
    assert page.inner_text("h1") == "Nextpick beat bestsellers, in a rough test."
    assert "never pick the same product twice" in page.inner_text("#verdict")


def test_session_log_is_reported_in_visits(run_report, page):
    assert (
        run_report(generate_order_rows("tastes")[:, :2], "session_id,item_id")["task"] == "session"
    )
    assert "for each of 80 visits" in page.inner_text("#verdict")


def test_page_states_testable_share_when_most_users_buy_once(run_report, page):
    one_time_rows = [
        (f"once{n}", n % 200, START_TIMESTAMP + n * SECONDS_PER_DAY // 20) for n in range(3600)
    ]
    case_count = run_report([*generate_order_rows("tastes"), *one_time_rows])["cases"]
    assert 200 < case_count < 400
    assert "This speaks for 2" in page.inner_text("#verdict")
    assert "90% of customers came only once" in page.inner_text("#health")


@pytest.mark.parametrize(
    "table",
    [
        ([("a", "x", START_TIMESTAMP)],),
        ([("s", "x")], "session_id,item_id"),
        ([(n % 3, "x", START_TIMESTAMP + n * SECONDS_PER_DAY) for n in range(30)],),
        ([(n % 9, n % 7, "return") for n in range(60)], "user_id,item_id,type"),
        (generate_order_rows("tastes", user_count=12),),
    ],
    ids=["one row", "one click", "one item", "no positives", "twelve customers"],
)
def test_small_log_gets_data_checks_and_no_metrics(run_report, page, table):
    assert run_report(*table)["verdict"] == "too_little_data"
    assert page.inner_text("h1") == "There is too little data to tell."
    assert (page.locator("#health").count(), page.locator(".big, #lists").count()) == (1, 0)


@pytest.mark.parametrize("output_path", ["log.csv", "missing/report.html", "."])
def test_invalid_output_path_is_rejected(tmp_path, output_path):
    path = write_event_csv(tmp_path / "log.csv", [("a", "x", START_TIMESTAMP)])
    text = path.read_text()
    result = CliRunner().invoke(cli, ["report", str(path), "--out", str(tmp_path / output_path)])
    assert (result.exit_code, path.read_text()) == (2, text)


def test_report_accepts_encoding_and_decimal_flags(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user;item;price\nu;café;1,234", "cp1252")
    arguments = ["report", str(path), "--out", str(tmp_path / "report.html"), "--json"]
    result = CliRunner().invoke(cli, [*arguments, "--encoding", "cp1252", "--decimal", "comma"])
    assert json.loads(result.stdout)["verdict"] == "too_little_data"


def test_guests_do_not_hide_repeats_and_omissions_are_counted(run_report, page):
    user_rows = [
        (f"e{n}", user, "", *row) for n, (user, *row) in enumerate(generate_order_rows("repeats"))
    ]
    guest_rows = [
        (f"g{n}", "", n // 2, n % 200, START_TIMESTAMP + n // 2 * 5_401) for n in range(5600)
    ]
    header = "event_id,user_id,order_id,item_id,timestamp"
    summary = run_report([*user_rows, *guest_rows, *user_rows[:3]], header)
    assert (summary["task"], [*summary["against"]]) == ("recommend", ["bestsellers", "buy_again"])
    assert "of 400 customers came back to a product" in page.inner_text("#health")

    cut_time = datetime.fromisoformat(summary["cut_time"])
    test_event_count = sum(row[-1] >= cut_time.timestamp() for row in [*user_rows, *guest_rows])
    assert (
        f"the same {len(user_rows) + len(guest_rows) - test_event_count:,} events"
        in page.inner_text("footer")
    )
    assert f"from {cut_time.day} {cut_time:%b %Y, %H:%M:%S} UTC on" in page.inner_text("#verdict")
    guest_count = sum(row[-1] >= cut_time.timestamp() for row in guest_rows) // 2
    assert summary["left_out"]["guest_sessions"] == guest_count
    assert f"{guest_count} held-back guests" in page.inner_text("#omissions")
    assert "3 duplicate rows" in page.inner_text("#omissions")


def test_group_of_three_customers_is_not_charted(run_report, page):
    rows = generate_order_rows("tastes")
    rows = rows[np.isin(rows[:, 0], rows[rows[:, 2] < START_TIMESTAMP + 100 * SECONDS_PER_DAY, 0])]
    new_rows = [
        (f"n{n}", 10 * k, START_TIMESTAMP + (170 + k) * SECONDS_PER_DAY)
        for n in range(3)
        for k in range(6)
    ]
    run_report([*rows, *new_rows])
    assert page.locator("#groups tbody tr").first.inner_text().split()[-4:] == [
        "3",
        "Too",
        "little",
        "data",
    ]
    chart = page.locator("#groups svg[role=img]").text_content()
    assert "Regular" in chart
    assert "New" not in chart

"""The served-list log and experiments, over HTTP and in simulation."""

import time
from datetime import UTC, datetime
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from sqlalchemy import event, select

from app.experiments.clicks import build_click_rule
from app.experiments.design import Design
from app.experiments.results import compute_results
from app.serving.responses import EncodedResponse, LogFields
from app.serving.served_list_logger import ServedListLogger
from domain.events import Event
from domain.feedback import POSITIVE, Interpretation, interpret_event
from storage.database import schema
from storage.repositories import experiments, served_lists
from storage.repositories.events import append_events
from storage.repositories.experiments import MetricSums
from storage.repositories.users import merge_visitor
from tests.support.servers import wait_until
from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_clustered_events

ARMS = [{"name": "control", "bestsellers": True}, {"name": "model"}]
DAY_COUNT = 28
CLICK_RULE = served_lists.ClickRule(["impression"], (-10, 2.5), None)


def encode_served_list(request_id, user_id, experiment, arm):
    fields = LogFields(user_id, "recommend", experiment=experiment, arm=arm)
    return served_lists.encode_list(request_id, fields, b"{}")


def log_served_list(database, user_id, experiment, arm):
    row = encode_served_list(served_lists.generate_request_id(), user_id, experiment, arm)
    served_lists.insert_lists(database, [row])


@pytest.mark.slow
def test_experiment_lifecycle_over_http(tmp_path, database, database_url):
    installation = Nextpick(tmp_path, database_url=database_url)
    installation.run_command("import", write_clustered_events(tmp_path / "log.csv", user_count=400))
    old_version = installation.run_json_command("train", "--model", "item-knn")["version"]
    user_ids = [f"u{index}" for index in range(400)]

    def get_results():
        return api.request_json("/admin/experiments/launch", headers=ADMIN_HEADERS)["results"]

    def start_experiment(name, arms=ARMS, **design):
        return api.post(
            "/admin/experiments", json={"name": name, "arms": arms, **design}, headers=ADMIN_HEADERS
        )

    with installation.run_server() as api:
        api.send_events("tea1", user_id="u0", type="purchase", price=999, timestamp=time.time() - 5)
        assert "experiment" not in api.request_json("/recommend/u0")
        assert (start_experiment("launch").status_code, start_experiment("again").status_code) == (
            201,
            409,
        )
        lists = api.request_json("/recommend", {"user_ids": user_ids})["results"]
        arms = [result["experiment"]["arm"] for result in lists]
        assert {(arm, result["source"]) for arm, result in zip(arms, lists, strict=True)} == {
            ("control", "popular"),
            ("model", "model"),
        }
        assert api.request_json("/similar/tea1?user_id=u0")["experiment"]["arm"] == arms[0]
        assert "experiment" not in api.request_json("/popular")

        events = []
        for index, (user_id, arm, served_list) in enumerate(
            zip(user_ids, arms, lists, strict=True)
        ):
            event = {"user_id": user_id, "item_id": "tea1", "request_id": served_list["request_id"]}
            events.append(event | {"type": "impression"})
            if arm == "model" and index:
                events += [event, event | {"type": "buy", "price": 2.5, "quantity": 2}]
        api.request_json("/events", {"events": events})
        wait_until(lambda: sum(arm["lists"] for arm in get_results()["arms"]) == 401)
        control, model = get_results()["arms"]
        buyer_count = arms[1:].count("model")
        assert (control["users"], model["users"]) == (arms.count("control"), arms.count("model"))
        assert [control[metric]["value"] for metric in ("click_through", "conversion")] == [0, 0]
        assert [
            model[metric]["value"] for metric in ("click_through", "conversion", "revenue")
        ] == (pytest.approx(np.array([1, 1, 5]) * buyer_count / model["users"]))
        assert (get_results()["winner"], get_results()["warning"]) == ("model", None)
        hourly_counts = served_lists.count_lists_by_hour(database, 2, CLICK_RULE)
        assert np.sum(hourly_counts, axis=0)[[1, 3]].tolist() == [403, buyer_count]

        (logged_list,) = api.request_json("/users/u1", headers=ADMIN_HEADERS)["shown"]
        assert logged_list["list"]["items"] == [item["item_id"] for item in lists[1]["items"]]
        assert datetime.fromisoformat(logged_list["shown_at"]) <= datetime.now(UTC)
        api.request_json("/recommend/u1")  # its log row is still pending when the user is erased
        api.delete("/users/u1", headers=ADMIN_HEADERS).raise_for_status()
        api.request_json("/recommend/u2")
        wait_until(lambda: sum(arm["lists"] for arm in get_results()["arms"]) == 401)
        assert api.get("/users/u1", headers=ADMIN_HEADERS).status_code == 404

        stop_path = "/admin/experiments/launch/stop"
        final_results = api.request_json(stop_path, {}, headers=ADMIN_HEADERS)["results"]
        assert ("experiment" in api.request_json("/recommend/u0"), get_results()) == (
            False,
            final_results,
        )

        for name, options in {"home": {}, "short": {"k": 2}}.items():
            api.put(
                f"/admin/scenarios/{name}", json=options, headers=ADMIN_HEADERS
            ).raise_for_status()
        second_arms = [
            {"name": "old", "model_version": old_version},
            {"name": "short", "scenario": "short"},
        ]
        start_experiment("second", second_arms, scenario="home").raise_for_status()
        for _ in range(2):
            new_version = api.wait_for_job(api.start_job())["version"]
        assert old_version not in installation.run_command("models", "prune", "--keep", 0).stdout
        assert api.delete("/admin/scenarios/short", headers=ADMIN_HEADERS).status_code == 409
        lists = api.request_json("/recommend", {"user_ids": user_ids, "scenario": "home"})[
            "results"
        ]
        assert {
            (result["experiment"]["arm"], result["model_version"], len(result["items"]))
            for result in lists
        } == {
            ("old", old_version, 10),
            ("short", new_version, 2),
        }
        assert "experiment" not in api.request_json("/recommend/u0")


def test_merged_visitor_counts_once_with_purchases_after_first_exposure(database):
    def record_purchase(user_id, price):
        append_events(database, [Event(user_id=user_id, item_id="i", type="buy", price=price)])

    def record_exposure(user_id, arm):
        log_served_list(database, user_id, "x", arm)
        time.sleep(0.002)

    record_purchase("cookie", 7)
    record_exposure("cookie", "a")
    merge_visitor(database, "account", "cookie")
    for user_id in ("account", "stranger", "another"):
        record_exposure(user_id, "b")
    record_purchase("account", 100)
    sums = experiments.sum_metrics_by_arm(database, "x", CLICK_RULE, ["buy"])
    assert [sums[arm]["revenue"][:3] for arm in "ab"] == [(1, 1, 100), (2, 0, 0)]
    assert sums["a"]["lists"].total == 2


@pytest.mark.parametrize(
    "interpretation",
    [
        Interpretation(),
        Interpretation("unsigned", 10, unrated_code=0),
        Interpretation("signed", 3),
        Interpretation("counts"),
    ],
)
def test_only_positive_feedback_counts_as_a_click(database, interpretation):
    pipeline = SimpleNamespace(interpretation=interpretation)
    recommender = SimpleNamespace(get_view=lambda _: SimpleNamespace(pipeline=pipeline))
    types = ("view", "rating", "dislike", "impression")
    ratings = (None, -1, 0, 1, 3, 5, 99)
    events = []
    rows = []
    expected_clicks = {}
    for event_type, rating, quantity in product(types, ratings, (None, -1)):
        request_id = served_lists.generate_request_id()
        arm = f"{event_type} {rating} {quantity}"
        rows.append(encode_served_list(request_id, arm, "x", arm))
        fields = {"type": event_type, "rating": rating, "quantity": quantity}
        events.append(Event(user_id=arm, item_id="i", request_id=request_id, **fields))
        interpreted = interpret_event(interpretation, event_type, rating, quantity)
        expected_clicks[arm] = interpreted.strength == POSITIVE
    served_lists.insert_lists(database, rows)
    append_events(database, events)
    sums = experiments.sum_metrics_by_arm(database, "x", build_click_rule(recommender), [])
    clicks = {arm: arm_sums["click_through"].total == 1 for arm, arm_sums in sums.items()}
    assert clicks == expected_clicks


def test_logger_flushes_pending_lists_in_one_commit_on_close(database):
    list_logger = ServedListLogger(database, log_all=True)
    statements = []
    event.listen(database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    user_id = 'a "quoted" ü\\'
    for _ in range(600):
        response = EncodedResponse(b"", b'{"items":["a"]}', LogFields(user_id, "recommend"))
        list_logger.log_response(served_lists.generate_request_id(), response)
    list_logger.close()
    assert statements.count("COMMIT") == 1
    with database.open_connection() as connection:
        rows = connection.execute(select(schema.shown.c.user_id, schema.shown.c.list)).all()
    assert rows == [(user_id, {"items": ["a"]})] * 600


def test_old_lists_are_deleted_unless_their_experiment_is_running(database):
    experiments.start_experiment(database, "on", {}, lambda _: None)
    for name in ("on", "off", None):
        log_served_list(database, "u", name, name)

    def delete_and_list_experiments(before, **options):
        served_lists.delete_old_lists(database, before, **options)
        with database.open_connection() as connection:
            return set(connection.scalars(select(schema.shown.c.experiment)))

    assert delete_and_list_experiments(time.time() - 60, keep_running_experiments=False) == {
        "on",
        "off",
        None,
    }
    assert delete_and_list_experiments(time.time() + 1, keep_running_experiments=True) == {"on"}
    assert delete_and_list_experiments(time.time() + 1, keep_running_experiments=False) == set()


def simulate_daily_sums(rng, metric, lift, arm_share, daily_user_count):
    """Yield one arm's cumulative sums for each day. Users differ, and may order days later."""
    new_user_counts = rng.binomial(daily_user_count, arm_share, DAY_COUNT)
    first_days = np.repeat(np.arange(DAY_COUNT), new_user_counts)
    order_counts = rng.poisson(0.06 * lift * rng.gamma(2, 0.5, len(first_days)))
    order_users = np.repeat(np.arange(len(first_days)), order_counts)
    order_days = first_days[order_users] + rng.geometric(0.5, len(order_users)) - 1
    order_values = rng.lognormal(3, 1.2, len(order_users))
    for day in range(DAY_COUNT):
        revenue = np.bincount(order_users, order_values * (order_days <= day))
        values = revenue if metric == "revenue" else 1.0 * (revenue > 0)
        user_count = int(first_days.searchsorted(day + 1))
        sums = MetricSums(
            users=user_count,
            nonzero_count=np.count_nonzero(values),
            total=values.sum(),
            sum_of_squares=np.square(values).sum(),
        )
        yield {"lists": MetricSums(user_count), metric: sums}


def simulate_winners(metric, lifts, run_count, daily_user_count=1000):
    """Return, for each run, the first winner that a daily check reports, or None."""
    rng = np.random.default_rng(0)
    names = [str(index) for index in range(len(lifts))]
    design = Design(name="x", metric=metric, arms=[{"name": name} for name in names])

    def find_first_winner():
        arms = [
            simulate_daily_sums(rng, metric, lift, 1 / len(lifts), daily_user_count)
            for lift in lifts
        ]
        for sums in zip(*arms, strict=True):
            if winner := compute_results(design, dict(zip(names, sums, strict=True))).winner:
                return winner
        return None

    return [find_first_winner() for _ in range(run_count)]


@pytest.mark.parametrize(
    ("metric", "arm_count"), [("conversion", 2), ("revenue", 2), ("conversion", 4)]
)
def test_false_positive_rate_with_daily_checks_is_at_most_five_percent(metric, arm_count):
    assert sum(map(bool, simulate_winners(metric, [1] * arm_count, run_count=200))) <= 10


def test_twenty_percent_lift_is_detected():
    winners = simulate_winners("conversion", [1, 1.2], run_count=100, daily_user_count=2000)
    assert winners.count("1") >= 90
    assert winners.count("0") == 0


@pytest.mark.parametrize(
    ("user_counts", "is_mismatch"), [((9050, 950), False), ((9300, 700), True)]
)
def test_sample_ratio_mismatch_gives_warning_and_no_winner(user_counts, is_mismatch):
    design = Design(name="x", arms=[{"name": "a", "weight": 9}, {"name": "b"}])
    sums = {
        name: {"lists": MetricSums(user_count), "conversion": MetricSums(user_count, 300, 300, 300)}
        for name, user_count in zip("ab", user_counts, strict=True)
    }
    outcome = compute_results(design, sums)
    assert bool(outcome.warning) == is_mismatch
    assert outcome.winner == (None if is_mismatch else "b")


def test_arm_assignment_follows_weights_and_is_independent_between_experiments():
    arms = [{"name": "a", "weight": 3}, {"name": "b"}]
    in_first_b, in_second_b = (
        np.array([design.assign_arm(str(index)).name == "b" for index in range(8000)])
        for design in (Design(name=name, arms=arms) for name in "xy")
    )
    shares = [in_first_b.mean(), in_second_b[in_first_b].mean()]
    assert shares == pytest.approx([0.25, 0.25], abs=0.025)

"""Held-out cases: tied events have no order, repeats count, and actors are distinct."""

import numpy as np
import pytest

from tests.support.synthetic_data import SECONDS_PER_DAY, START_TIMESTAMP
from training.evaluation.cases import build_point_in_time_cases
from training.evaluation.holdout import build_holdout_cases
from training.evaluation.tasks import build_cases
from training.loading import load_dataset


def build_fold_in_cases(task, train, test, **options):
    rng = np.random.default_rng(0)
    return build_cases(task, train, test, rng, fold_in_new_users=True, **options)


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        (
            "session_id,item_id,timestamp",
            lambda index, item: f"{index},{item},{START_TIMESTAMP + index}",
        ),
        ("order_id,item_id", lambda index, item: f"{index},{item}"),
        (
            "order_id,item_id,timestamp",
            lambda index, item: f"{index},{item},{START_TIMESTAMP + 99 * index + item}",
        ),
    ],
    ids=["timestamp", "order", "order with a timestamp for each line"],
)
def test_session_targets_do_not_follow_the_line_order(create_log, header, format_row):
    rows = [format_row(index, item) for index in range(1, 200) for item in range(4)]
    data = load_dataset(create_log(header, *rows))
    cases = build_fold_in_cases("session", data, data)
    anchors = cases.histories.select_latest(1).item
    assert np.mean(cases.targets.item > anchors) == pytest.approx(0.5, abs=0.06)


def test_second_line_of_an_item_in_one_order_is_not_a_target(create_log):
    rows = [f"1,{item},{price}" for price, item in enumerate("aab", 1)]
    data = load_dataset(create_log("order_id,item_id,price", *rows))
    cases = build_fold_in_cases("session", data, data)
    assert sorted([*cases.histories.item, *cases.targets.item]) == [0, 1]


@pytest.mark.parametrize("column", ["timestamp", "order_id"])
@pytest.mark.parametrize(
    ("order_sizes", "expected_history_length"), [((3, 1), 3), ((1, 5), 1), ((4,), 0)]
)
def test_new_user_history_never_ends_inside_an_order(
    create_log, column, order_sizes, expected_history_length
):
    values = np.repeat(START_TIMESTAMP + SECONDS_PER_DAY * np.arange(len(order_sizes)), order_sizes)
    rows = [f"new,{item},{value}" for item, value in enumerate(values)]
    data = load_dataset(
        create_log(f"user_id,item_id,{column}", f"old,0,{START_TIMESTAMP - SECONDS_PER_DAY}", *rows)
    )
    train = data.select_events(data.user == data.user[0])
    test = data.select_events(data.user != data.user[0])
    assert build_fold_in_cases("recommend", train, test).histories.lengths.tolist() == [
        expected_history_length
    ]
    assert build_point_in_time_cases(train, test, 1).histories.lengths[0] in np.cumsum(order_sizes)


def test_repeats_are_targets_unless_seen_items_are_excluded(create_log):
    rows = [
        f"u,milk,{START_TIMESTAMP}",
        f"u,milk,{START_TIMESTAMP + SECONDS_PER_DAY}",
        f"u,tea,{START_TIMESTAMP + SECONDS_PER_DAY + 1}",
    ]
    data = load_dataset(create_log("user,item,timestamp", *rows))
    train = data.select_events(np.arange(3) == 0)
    test = data.select_events(np.arange(3) > 0)
    assert build_fold_in_cases("recommend", train, test).targets.item.tolist() == [0, 1]
    assert build_fold_in_cases("recommend", train, test, seen="exclude").targets.item.tolist() == [
        1
    ]


def test_single_orders_of_guests_do_not_dilute_the_customers_cases(create_log):
    rows = [f"u,1,milk,{START_TIMESTAMP}", f"u,2,milk,{START_TIMESTAMP + SECONDS_PER_DAY}"]
    rows += [
        f",{index},{item},{START_TIMESTAMP + SECONDS_PER_DAY + index}"
        for index in range(3, 9)
        for item in ("milk", "tea")
    ]
    data = load_dataset(create_log("user,order_id,item,timestamp", *rows))
    train = data.select_events(data.time == data.time[0])
    test = data.select_events(data.time > data.time[0])
    assert build_fold_in_cases("recommend", train, test).histories.user.tolist() == [0]


@pytest.mark.parametrize(("other_user_count", "expected_case_count"), [(18, 0), (19, 519)])
def test_holdout_counts_distinct_actors(create_log, other_user_count, expected_case_count):
    owners = ["robot"] * 500 + [f"u{index}" for index in range(other_user_count)]
    rows = [f"{owner},{index},{item}" for index, owner in enumerate(owners) for item in "ab"]
    data = load_dataset(create_log("user,session,item", *rows))
    cases = build_holdout_cases("session", data, data, np.random.default_rng(0))
    assert len(cases or ()) == expected_case_count

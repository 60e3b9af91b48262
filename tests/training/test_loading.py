"""Sessions, holdouts and cases, built from a log."""

from itertools import pairwise

import numpy as np
import pytest

from storage.repositories.histories import read_stored_histories
from tests.support.synthetic_data import make_clustered_histories, make_dataset
from training.evaluation.cases import build_point_in_time_cases
from training.evaluation.tasks import build_cases, split_holdout
from training.fit.pipeline_builder import find_repeatable_items
from training.loading import load_dataset

START_TIME = 1_700_000_000
DAY = 86_400


def format_histories(histories, data):
    names = [*data.item_ids, *"???"]
    return [
        "".join(names[item] for item in histories.item[start:stop])
        for start, stop in pairwise(histories.offsets)
    ]


def build_task_cases(task, train, test, fold_in_new_users=False, **options):
    rng = np.random.default_rng(0)
    return build_cases(task, train, test, rng, fold_in_new_users=fold_in_new_users, **options)


def split_into_cases(data, task):
    train, test = split_holdout(data, task, 0.2, np.random.default_rng(0))
    return train, build_task_cases(task, train, test, fold_in_new_users=True)


def test_inactivity_splits_sessions_which_are_numbered_by_start(create_log):
    rows = [
        f"u,c,{START_TIME + 3601}",
        f"u,a,{START_TIME}",
        f"v,x,{START_TIME + 5}",
        f"u,b,{START_TIME + 1800}",
        f"u,d,{START_TIME + 3601.5}",
    ]
    data = load_dataset(create_log("user,item,timestamp", *rows))
    assert format_histories(data.group_by_session(), data) == ["ab", "x", "cd"]
    assert format_histories(data.group_by_user(), data) == ["abcd", "x"]


def test_explicit_session_id_overrides_inactivity_timeout(create_log):
    data = load_dataset(
        create_log("session,item,timestamp", f"s,a,{START_TIME}", f"s,b,{START_TIME + DAY}")
    )
    assert format_histories(data.group_by_session(), data) == ["ab"]


def test_positions_order_a_session_regardless_of_row_order(create_log):
    data = load_dataset(create_log("session,item,position", "9,c,10", "1,y,1", "9,b,2", "1,x,0"))
    assert format_histories(data.group_by_session(), data) == ["bc", "xy"]


def test_log_without_timestamps_or_sessions_has_no_order(create_log):
    assert not load_dataset(create_log("user,item", "u,a", "u,b")).has_order


@pytest.mark.parametrize("task", ["recommend", "session"])
def test_holdout_is_temporal_with_timestamps(create_log, task):
    rows = [
        f"u{index % 7},i{index},{START_TIME + 200 * index + DAY * (index // 20)}"
        for index in range(100)
    ]
    data = load_dataset(create_log("user,item,timestamp", *rows))
    train, cases = split_into_cases(data, task)
    assert train.item_ids == [f"i{index}" for index in range(80)]
    assert len(cases.targets.item) == (20 if task == "recommend" else 13)
    assert (cases.targets.item >= train.item_count).all()


def test_holdout_is_random_and_disjoint_without_timestamps():
    data = make_dataset(make_clustered_histories())
    train, cases = split_into_cases(data, "recommend")
    assert len(train) + len(cases.targets.item) == len(data)
    assert len(cases.targets.item) == pytest.approx(0.2 * len(data), rel=0.2)
    assert (
        cases.histories.item.tolist()
        == train.group_by_user().select_rows(cases.histories.user).item.tolist()
    )


def test_targets_are_new_positives_and_histories_exclude_test_events(create_log):
    train = load_dataset(create_log("user,item,rating", "u,a,5", "u,b,1", "v,c,5", "v,d,4"))
    rows = ["u,a,5", "u,b,5", "u,c,4", "u,c,5", "u,d,1", "v,a,2", "w,a,5", "w,z,5"]
    test = load_dataset(create_log("user,item,rating", *rows))
    cases = build_task_cases("recommend", train, test, seen="exclude")
    assert (format_histories(cases.histories, train), format_histories(cases.targets, train)) == (
        ["ab", ""],
        ["c", "a?"],
    )
    cases = build_task_cases("recommend", train, test, fold_in_new_users=True, seen="exclude")
    assert (format_histories(cases.histories, train), format_histories(cases.targets, train)) == (
        ["ab", "a"],
        ["c", "?"],
    )


def test_every_test_rating_is_a_target_except_zero_on_a_view(create_log):
    train = load_dataset(create_log("user,item,rating", "u,a,5", "u,b,1"))
    rows = ["u,a,rating,2", "u,b,view,0", "u,z,rating,0", "v,a,view,"]
    cases = build_task_cases(
        "predict", train, load_dataset(create_log("user,item,type,rating", *rows), train)
    )
    assert (format_histories(cases.targets, train), cases.targets.rating.tolist()) == (
        ["a?"],
        [2, 0],
    )
    assert cases.histories.rating.tolist() == [5, 1]


def test_only_last_rating_of_an_item_is_selected(create_log):
    data = load_dataset(create_log("user,item,rating", "u,a,1", "v,a,2", "u,a,5", "u,a,", "u,b,"))
    assert (data.select_ratings().rating.tolist(), data.select_ratings().item_ids) == (
        [2, 5],
        ["a"],
    )


def test_sampled_negatives_exclude_history_and_targets():
    _, cases = split_into_cases(make_dataset(make_clustered_histories()), "rank")
    for row in range(len(cases)):
        case = cases.select_rows(np.array([row]))
        assert len(case.negatives.item) > 20
        assert not set(case.negatives.item) & {*case.histories.item, *case.targets.item}


def test_every_prefix_is_a_case(create_log):
    train = load_dataset(create_log("session,item", "1,a", "1,b"))
    cases = build_task_cases(
        "session", train, load_dataset(create_log("session,item", "1,b", "1,z", "1,b", "2,a"))
    )
    assert (format_histories(cases.histories, train), format_histories(cases.targets, train)) == (
        ["b", "b?"],
        ["?", "b"],
    )


def test_funnel_steps_and_reloads_are_not_repeats(create_log):
    session_events = [
        (0, "film", "view"),
        (1, "film", "view"),
        (2, "film", "purchase"),
        (3, "milk", "view"),
    ]
    events = [*session_events, (DAY, "milk", "view")]
    rows = [
        f"u{user},{item},{type_},{START_TIME + offset}"
        for user in range(30)
        for offset, item, type_ in events
    ]
    data = load_dataset(create_log("user,item,type,timestamp", *rows))
    assert data.item_ids == ["film", "milk"]
    assert find_repeatable_items(data, "recommend").tolist() == [False, True]
    assert find_repeatable_items(data, "session").tolist() == [True, False]


def test_sign_in_keeps_the_session_but_users_do_not_share_one(create_log):
    data = load_dataset(create_log("user,session,item", ",s,a", "u,s,b", "u,1,c", "v,1,d"))
    assert format_histories(data.group_by_session(), data) == ["ab", "c", "d"]


def test_later_negative_feedback_does_not_change_earlier_prefixes(create_log):
    data = load_dataset(
        create_log("session,item,type", "s,a,view", "s,b,view", "s,c,view", "s,b,dislike")
    )
    cases = build_task_cases("session", data, data)
    assert (format_histories(cases.histories, data), format_histories(cases.targets, data)) == (
        ["a", "ab"],
        ["b", "c"],
    )


def test_untimed_sessions_have_the_same_order_in_serving_and_training(create_log):
    rows = ["u,z,b,1", "u,y,c,0", "u,z,a,0", "u,y,d,1"]
    database = create_log("user,session,item,position", *rows)
    data = load_dataset(database)
    with database.open_connection() as connection:
        (served,) = read_stored_histories(
            database, connection, data.user_keys.tolist(), ()
        ).users.values()
    assert (
        [item_id for item_id, *_ in served]
        == [data.item_ids[item] for item in data.item]
        == [*"abcd"]
    )


def test_new_user_case_uses_first_events_as_history():
    data = make_dataset([[0, 1], [1, 0, 2, 3]])
    train = data.select_events(data.user == 0)
    test = data.select_events(data.user == 1)
    cases = build_point_in_time_cases(train, test, 1)
    assert (cases.histories.item.tolist(), cases.targets.item.tolist()) == ([1, 0], [2, 3])

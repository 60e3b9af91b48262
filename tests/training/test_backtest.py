"""The report's backtest, on synthetic logs with a known outcome."""

import numpy as np
import pytest
import torch

from models.training_spec import TrainingSpec
from storage.importing.events import import_events
from tests.support.synthetic_data import (
    SECONDS_PER_DAY,
    START_TIMESTAMP,
    generate_order_rows,
    make_histories,
    write_event_csv,
)
from training.backtest import BacktestSplit, _select_unseen_top_k, run_backtest
from training.evaluate import open_temporary_database
from training.evaluation.lift import compute_lift
from training.loading import load_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def load_rows(tmp_path):
    def load_table(*table):
        file = write_event_csv(tmp_path / "log.csv", *table)
        with open_temporary_database(
            file, lambda database, file: import_events(database, [file], {}, None)
        ) as database:
            return load_dataset(database)

    return load_table


def run_auto_backtest(data):
    return run_backtest(data, TrainingSpec(), torch.device("cpu"), 0, lambda *_: None)


def build_split(data):
    return BacktestSplit.from_dataset(data, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["shuffled", "popularity", "repeats"])
def test_no_win_is_reported_when_a_baseline_is_optimal(load_rows, kind, seed):
    result = run_auto_backtest(load_rows(generate_order_rows(kind, seed)))
    assert result.outcome in ("no_clear_difference", "worse")
    assert ("buy_again" in result.lifts) == (kind != "popularity")
    assert (result.lifts["bestsellers"].outcome == "better") == (kind == "repeats")


def test_interval_covers_true_lift_in_95_percent_of_samples():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(100):
        activity = rng.beta(1, 9, 300)
        lift = compute_lift(rng.poisson(6 * activity), rng.poisson(5 * activity)[None])
        covered_count += lift.low < 0.2 < lift.high
    assert 90 <= covered_count < 100


def test_paired_bootstrap_detects_small_consistent_gain():
    baseline_hits = np.arange(200) % 10
    model_hits = baseline_hits + (np.arange(200) % 3 == 0)
    assert compute_lift(model_hits, baseline_hits[None]).outcome == "better"
    assert compute_lift(baseline_hits, model_hits[None]).outcome == "worse"
    unpaired_hits = np.random.default_rng(0).permutation(model_hits)
    assert compute_lift(unpaired_hits, baseline_hits[None]).outcome == "no_clear_difference"
    assert compute_lift(model_hits, np.array([baseline_hits, model_hits])).lift == 0


def test_lift_is_undefined_with_few_users_or_no_baseline_hits():
    def compute_lift_over_zero(user_count, hit_count):
        return compute_lift(
            (np.arange(user_count) < hit_count).astype(int), np.zeros((1, user_count), int)
        )

    assert compute_lift_over_zero(49, 49).outcome == "too_little_data"
    assert compute_lift_over_zero(5000, 19).outcome == "too_little_data"
    lift = compute_lift_over_zero(100, 50)
    assert (lift.outcome, lift.lift, np.isfinite(lift.high)) == ("better", None, True)


def test_popularity_baseline_can_exclude_seen_items():
    lists = _select_unseen_top_k(
        np.array([3, 1, 0, 2]), make_histories([1, 9], [], [0, 1, 3, 3]), 2
    )
    assert lists.tolist() == [[3, 0], [3, 1], [2, -1]]


def test_histories_contain_no_future_event_or_partial_order(load_rows):
    split = build_split(load_rows(generate_order_rows("tastes")))
    histories = split.cases.histories
    targets = split.cases.targets
    assert split.by_time
    assert split.train.time.max() < targets.time.min()
    assert (histories.time[histories.offsets[1:] - 1][targets.row] < targets.time).all()
    assert sum(split.get_user_segments().values()).tolist() == [1] * len(split.cases)


def test_order_that_spans_the_cut_does_not_make_the_split_random(load_rows):
    rows = [(*row, "") for row in generate_order_rows("tastes")]
    rows += [
        ("late", item, START_TIMESTAMP + day * SECONDS_PER_DAY, "order")
        for item, day in ((1, 10), (2, 179))
    ]
    split = build_split(load_rows(rows, "user_id,item_id,timestamp,order_id"))
    assert split.test.time[0] < split.train.time[-1] < split.cut_time


def test_random_split_keeps_each_order_on_one_side(load_rows):
    split = build_split(load_rows(generate_order_rows("tastes"), "user_id,item_id,order_id"))
    assert not split.by_time
    assert len(split.test) == pytest.approx(len(split.train) / 4, rel=0.2)
    assert not np.isin(split.test.basket, split.train.basket).any()


def test_one_time_buyers_are_not_tested_on_the_rest_of_their_only_order(load_rows):
    rows = [
        (index, (index + line) % 50, START_TIMESTAMP + index * SECONDS_PER_DAY)
        for index in range(400)
        for line in range(3)
    ]
    result = run_auto_backtest(load_rows(rows))
    assert (len(result.split.cases), result.outcome) == (0, "too_little_data")


@pytest.mark.parametrize("timestamps", [[""], [START_TIMESTAMP]])
def test_log_without_distinct_timestamps_is_split_at_random(load_rows, timestamps):
    split = build_split(
        load_rows([(user, item, *timestamps) for user, item, _ in generate_order_rows("tastes")])
    )
    assert (split.task, split.by_time) == ("recommend", False)
    assert len(split.cases) > 250


def test_session_log_is_tested_on_second_half_of_late_sessions(load_rows):
    rows = [(index, f"i{index % 20 + position}") for index in range(100) for position in range(4)]
    split = build_split(load_rows(rows, "session_id,item_id"))
    assert (split.task, split.by_time, len(split.cases)) == ("session", False, 20)
    item_numbers = np.array([int(item_id[1:]) for item_id in split.item_ids])
    assert (
        item_numbers[split.cases.targets.item] == item_numbers[split.cases.histories.item] + 2
    ).all()

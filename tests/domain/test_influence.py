"""Each actor's influence on a trained statistic is bounded, and so is that on the log time."""

from dataclasses import replace

import numpy as np
import pytest

from domain.histories import NO_TIME
from domain.influence import compute_influence_weights, compute_log_time, get_influence_mask
from domain.repeat_stats import MIN_REPEAT_RATE, RepeatStats
from domain.timestamps import MICROSECONDS_PER_DAY
from models import stored_names
from models.baselines.bpr import BPR, BPRConfig
from models.baselines.popular import compute_popularity
from models.bought_together import BoughtTogether
from models.papers.clsr_gnn import CLSRGNN, CLSRConfig
from models.two_stage.signals.base import TrainingMatrices
from models.two_stage.signals.context import DataProfile
from models.two_stage.signals.item_stats import ItemStats
from tests.support.synthetic_data import make_dataset
from training.evaluation.tasks import split_holdout

ORDINARY_SESSIONS = [[0, 1]] * 50 + [[2, 3]] * 50


def build_sessions(sessions, actors):
    """Return a data set with one of `sessions` per day. `actors` has the user row of each."""
    dataset = make_dataset(sessions)
    time = dataset.session * MICROSECONDS_PER_DAY + np.arange(len(dataset))
    user_count = max(actors) + 1
    return replace(
        dataset,
        user=np.array(actors)[dataset.session],
        time=time,
        user_keys=dataset.user_keys[:user_count],
        user_attributes=dataset.user_attributes[:user_count],
    )


@pytest.fixture(params=["300 sessions", "one session"])
def outlier_dataset(request):
    """A data set of 100 ordinary actors, and an outlier who pairs items 0 and 2 300 times."""
    outlier_sessions = [[0, 2]] * 300 if request.param == "300 sessions" else [[0, 2] * 300]
    return build_sessions(
        ORDINARY_SESSIONS + outlier_sessions, [*range(100), *[100] * len(outlier_sessions)]
    )


def test_limits_keep_repeats_that_several_actors_share():
    dataset = build_sessions([[0, 1]] * 400, [*range(10)] * 40)
    assert get_influence_mask(dataset).all()
    assert (compute_influence_weights(dataset.user, dataset.item) == 1).all()


def test_limits_keep_every_event_of_a_single_actor_log():
    assert get_influence_mask(build_sessions([[0, 1]] * 400, [0] * 400)).all()


@pytest.mark.parametrize("is_session_based", [False, True])
def test_transitions_and_cooccurrence_count_distinct_actors(outlier_dataset, is_session_based):
    profile = DataProfile(is_session_based=is_session_based, has_order=True)
    matrices = TrainingMatrices(outlier_dataset, profile)
    assert matrices.transitions[0, 1] == 50
    assert 1 <= matrices.transitions[0, 2] <= 1 + 1 / 3 + 1 / 5 + 1 / 7 + 1e-6
    assert (matrices.item_users @ matrices.user_items)[0, 2] <= 2
    assert matrices.item_event_counts[0] <= 60


def test_bought_together_counts_distinct_actors(outlier_dataset):
    model = BoughtTogether()
    model.fit_tables(outlier_dataset)
    stop = model.tables["offsets"][1]
    assert model.tables["columns"][:stop].tolist() == [1]


def test_one_purchase_does_not_outweigh_many_co_views():
    dataset = make_dataset([[0, 1]] * 10 + [[2, 3]] * 500 + [[4]] * 10 + [[0, 4]])
    dataset = replace(dataset, type=(dataset.user == 520).astype(np.int64))
    dataset = dataset.apply_type_weights(np.array([1.0, 5.0]))
    model = BoughtTogether()
    model.fit_tables(dataset)
    scores = dict(zip(model.tables["columns"][:2], model.tables["values"][:2], strict=True))
    assert scores[1] > scores[4] > 0


def test_one_actor_cannot_make_an_item_repeatable(outlier_dataset):
    session_stats = RepeatStats.from_dataset(outlier_dataset, within_sessions=True)
    assert session_stats.compute_item_rates(4).max() < MIN_REPEAT_RATE
    actors = [*range(50), *range(50), *[50] * 300]
    dataset = build_sessions(ORDINARY_SESSIONS + [[0, 2]] * 300, actors)
    assert RepeatStats.from_dataset(dataset).compute_item_rates(4)[0] < MIN_REPEAT_RATE


def test_one_actor_cannot_create_a_trend(outlier_dataset):
    profile = DataProfile(has_order=True)
    item_stats = ItemStats(profile)
    item_stats.fit_tables(TrainingMatrices(outlier_dataset, profile), np.random.default_rng(0))
    recent_shares = item_stats.tables[stored_names.ITEM_FEATURES][3:6]
    assert np.abs(recent_shares[:, 0] - recent_shares[:, 1]).max() < 0.03


def test_session_examples_are_bounded(outlier_dataset):
    model = CLSRGNN(CLSRConfig(max_session_examples=0))
    rng = np.random.default_rng(0)
    model.initialise_state(outlier_dataset, rng)
    assert 100 < len(model.start_epoch(0, rng)) < 120


def test_crawler_examples_are_subsampled():
    model = BPR(BPRConfig(initialisation="xavier"))
    rng = np.random.default_rng(0)
    model.initialise_state(make_dataset([*ORDINARY_SESSIONS, range(5000)]), rng)
    examples = model.start_epoch(0, rng)
    assert examples[:200].tolist() == list(range(200))
    assert len(examples) == pytest.approx(300, abs=40)


@pytest.mark.parametrize("task", ["session", "recommend"])
def test_one_actor_does_not_fill_the_holdout(outlier_dataset, task):
    train, holdout = split_holdout(outlier_dataset, task, 0.3, np.random.default_rng(0))
    assert holdout.user_count >= 20
    assert train.user_count >= 60
    if task == "session":
        assert np.bincount(holdout.user).max() <= 20


def test_sessions_can_be_held_out_at_random():
    dataset = build_sessions(ORDINARY_SESSIONS, range(100))
    train, holdout = split_holdout(dataset, "session", 0.3, np.random.default_rng(0), by_time=False)
    assert holdout.time.min() < train.time.max()
    assert len(train) + len(holdout) == len(dataset)
    assert set(np.bincount(holdout.session)) == {2}


@pytest.mark.parametrize(
    ("timestamps", "actors", "expected"),
    [
        ([*range(100), *range(1000, 1500)], [*range(100), *[100] * 500], 96),
        ([*range(100), *[1000] * 5], range(105), 1000),
        ([*range(10_000), *[99_999] * 5], range(10_005), 9995),
        ([NO_TIME, 3, 7], [0, 1, 1], 7),
        ([NO_TIME], [0], NO_TIME),
    ],
)
def test_log_time_is_the_newest_that_several_actors_reached(timestamps, actors, expected):
    assert compute_log_time(np.array(timestamps), np.array(actors)) == expected


@pytest.mark.parametrize("visitor_count", [1, 8])
def test_clicks_today_do_not_erase_last_years_popularity(visitor_count):
    dataset = make_dataset([[0]] * 60 + [[1]] * 40 + [[2]] * visitor_count)
    dataset = replace(dataset, time=np.where(dataset.item == 2, 365 * MICROSECONDS_PER_DAY, 0))
    popularity = compute_popularity(dataset.group_by_user().select_positives(), 3)
    assert np.argsort(-popularity).tolist() == [0, 1, 2]

"""The comparison of a candidate with the active model."""

from collections import namedtuple

import numpy as np
import pytest

from domain.events import Event
from storage.repositories import event_deletion, versions
from storage.repositories import events as event_log
from tests.support.synthetic_data import SECONDS_PER_DAY, START_TIMESTAMP
from training.evaluation.holdout import parse_holdout_score
from training.fit.errors import BrokenModelError
from training.promotion.check import has_collapsed

pytestmark = pytest.mark.slow

TrainedLog = namedtuple("TrainedLog", ["database", "rng"])

GOOD_SETTINGS = {"epochs": 8}
USER_COUNT = 600
CLUSTER_COUNT = 12
ITEMS_PER_CLUSTER = 15


def make_events(rng, day, events_per_user):
    return [
        Event(
            user_id=f"u{user}",
            item_id=f"{user % CLUSTER_COUNT}/{item}",
            timestamp=1_700_000_000 + 86_400 * day + int(rng.integers(86_400)),
        )
        for user in range(USER_COUNT)
        for item in rng.integers(ITEMS_PER_CLUSTER, size=events_per_user)
    ]


@pytest.fixture
def user_log(create_log, run_training):
    """Each user has items of one cluster only, so that popularity is a poor model."""
    database = create_log("user,item,time", "u0,0/0,1700000000")
    rng = np.random.default_rng(0)
    event_log.append_events(database, make_events(rng, 0, 6))
    run_training(database, "dccf", GOOD_SETTINGS)
    return TrainedLog(database, rng)


def test_worse_spec_is_held_on_new_events_without_refitting_active_model(user_log, run_training):
    database, rng = user_log
    active = versions.get_active_version(user_log.database)
    event_log.append_events(database, make_events(rng, 1, 1))
    assert "popular does worse than the live dccf" in run_training(database, "popular").held_because
    assert "dccf (recommend) for the promotion check" not in run_training.fit_labels
    assert versions.get_active_version(database) == active
    assert run_training(database, "popular", force=True) == versions.get_active_version(database)


def test_both_specs_are_refitted_when_new_events_are_few(user_log, run_training):
    assert "worse than the live dccf" in run_training(user_log.database, "popular").held_because
    assert "dccf (recommend) for the promotion check" in run_training.fit_labels


def test_active_model_gains_nothing_from_having_seen_the_holdout(user_log, run_training):
    assert run_training(user_log.database, "dccf", GOOD_SETTINGS).held_because is None
    assert run_training.fit_labels == ["dccf (recommend)"]
    assert run_training(user_log.database, "dccf", {"epochs": 9}).held_because is None


def test_same_spec_is_promoted_on_clean_events(user_log, run_training):
    database, rng = user_log
    event_log.append_events(database, make_events(rng, 1, 1))
    assert run_training(database, "dccf", GOOD_SETTINGS) == versions.get_active_version(database)


def test_same_spec_is_held_when_a_tracking_bug_corrupts_the_log(user_log, run_training):
    database, rng = user_log
    crawler_events = [
        Event(user_id=f"u{user}", item_id=f"{cluster}/{item}", timestamp=1_600_000_000)
        for user in range(USER_COUNT)
        for cluster, item in rng.integers([CLUSTER_COUNT, ITEMS_PER_CLUSTER], size=(12, 2))
    ]
    event_log.append_events(database, crawler_events + make_events(rng, 1, 2))
    assert "worse than the live dccf" in run_training(database, "dccf", GOOD_SETTINGS).held_because


def test_non_finite_model_never_becomes_a_version(user_log, run_training):
    with pytest.raises(BrokenModelError, match="diverged"):
        run_training(
            user_log.database, "dccf", {"learning_rate": 1e30, "normalise": False}, force=True
        )
    assert len(versions.list_versions(user_log.database)) == 1


def test_crawler_in_newest_events_does_not_hide_a_worse_model(user_log, run_training):
    crawler_events = (
        Event(user_id="bot", item_id=f"{index % CLUSTER_COUNT}/{index % ITEMS_PER_CLUSTER}")
        for index in range(900)
    )
    event_log.append_events(user_log.database, [*crawler_events])
    assert "worse than the live dccf" in run_training(user_log.database, "popular").held_because


def test_reimported_events_are_not_new_to_the_active_model(user_log, run_training):
    database = user_log.database
    since = 1_700_060_000
    event_deletion.delete_events(database, event_deletion.EventSelection(since=since * 10**6))
    original_events = make_events(np.random.default_rng(0), 0, 6)
    event_log.append_events(
        database, [event for event in original_events if event.timestamp >= since * 10**6]
    )
    assert run_training(database, "dccf", GOOD_SETTINGS).held_because is None
    assert run_training.fit_labels == ["dccf (recommend)"]


def test_comparison_uses_random_split_when_newest_events_give_no_cases(user_log, run_training):
    impressions = (
        Event(user_id=f"v{index}", item_id="0/0", type="impression") for index in range(900)
    )
    event_log.append_events(user_log.database, [*impressions])
    assert "worse than the live dccf" in run_training(user_log.database, "popular").held_because
    assert run_training(user_log.database, "dccf", GOOD_SETTINGS).held_because is None


def make_walks(day, session_count, step, noise_share=0):
    """Return sessions that walk over 60 items by `step`. `noise_share` of clicks are random."""
    rng = np.random.default_rng(day)
    return [
        Event(
            session_id=f"{day}/{session}",
            item_id=str(
                rng.integers(60) if rng.random() < noise_share else (session + step * position) % 60
            ),
            timestamp=1_700_000_000 + 86_400 * day + 10 * session + position,
        )
        for session in range(session_count)
        for position in range(3)
    ]


@pytest.fixture
def session_log(create_log, run_training):
    database = create_log("session,item,time", "s,0,1700000000")
    event_log.append_events(database, make_walks(0, 600, step=1))
    run_training(database, settings={"budget": 1})
    return database


def test_model_is_held_when_random_views_collapse_its_held_out_quality(session_log, run_training):
    event_log.append_events(session_log, make_walks(1, 400, step=1, noise_share=1))
    assert (
        "quality of blend collapsed"
        in run_training(session_log, settings={"budget": 1}).held_because
    )


def test_collapsed_model_is_promoted_if_it_beats_the_active_model(session_log, run_training):
    previous = versions.get_active_version(session_log).pipelines["session"]["metrics"]
    event_log.append_events(session_log, make_walks(1, 3000, step=7, noise_share=0.45))
    version = run_training(session_log, settings={"budget": 1})
    current = version.pipelines["session"]["metrics"]
    assert has_collapsed(parse_holdout_score(current), parse_holdout_score(previous))
    assert version.held_because is None


def test_visitors_without_history_do_not_hide_a_worse_spec(user_log, run_training):
    database, rng = user_log
    visitor_events = [
        Event(user_id=f"v{index}", item_id=f"{cluster}/{item}", timestamp=1_700_100_000 + index)
        for index, (cluster, item) in enumerate(
            rng.integers([CLUSTER_COUNT, ITEMS_PER_CLUSTER], size=(500, 2))
        )
    ]
    event_log.append_events(database, visitor_events)
    assert "worse than the live dccf" in run_training(database, "popular").held_because


def test_one_user_with_most_new_sessions_cannot_promote_popularity(session_log, run_training):
    events = [
        Event(
            user_id="robot",
            session_id=f"r{index}",
            item_id="0",
            timestamp=1_700_100_000 + 9 * index + position,
        )
        for index in range(300)
        for position in range(3)
    ]
    event_log.append_events(session_log, events)
    assert "worse than the live blend" in run_training(session_log, "popular").held_because


def test_popularity_is_held_over_active_blend_on_a_repeat_purchase_log(create_log, run_training):
    """Customers mostly repeat their own items, so only repeat targets separate the models."""
    rng = np.random.default_rng(0)
    rows = ["user_id,item_id,timestamp"]
    for customer in range(200):
        regular_items = rng.choice(200, 8, replace=False)
        for week in range(8):
            basket = np.sort([*rng.choice(regular_items, 4, replace=False), rng.integers(200)])
            rows += [
                f"{customer},{item},{START_TIMESTAMP + 7 * SECONDS_PER_DAY * week + customer}"
                for item in basket
            ]
    database = create_log(*rows)
    metrics = run_training(database, settings={"budget": 1}).pipelines["recommend"]["metrics"]
    assert metrics["model"]["ndcg"] > 3 * metrics["bestsellers"]["ndcg"]
    reason = run_training(database, "popular").held_because
    assert "worse than the live blend on held-out events, beyond noise (NDCG" in reason


def test_comparison_counts_new_actors_and_not_their_session_prefixes(create_log, run_training):
    """300 new sessions of 30 users are too few actors, so the active spec must be refitted."""
    database = create_log("session,item,time", "s,0,1700000000")
    event_log.append_events(database, make_walks(0, 3000, step=1))
    run_training(database, "item-knn")
    events = [
        event.model_copy(update={"user_id": f"u{index // 3 % 30}"})
        for index, event in enumerate(make_walks(1, 300, step=1))
    ]
    event_log.append_events(database, events)
    run_training(database, "popular")
    assert "item-knn (session) for the promotion check" in run_training.fit_labels

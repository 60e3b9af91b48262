"""One caller, or one bad clock, must not change other users' lists on the demo shop.

The promotion check is not run, so that it cannot hide a poisoned model by rejecting it.
"""

import random
from itertools import count
from typing import NamedTuple

import numpy as np
import pytest
import torch

from app.demo import write_demo_files
from domain.events import Event
from domain.feedback import build_view_event
from engine.catalogue.catalogue import Catalogue
from engine.queries import Query
from engine.recommender import Recommender
from engine.untrained import build_untrained_recommender
from models.training_spec import plan_training
from storage.database import Database, open_database
from storage.importing.events import import_events
from storage.repositories import event_stats, users
from storage.repositories.events import append_events
from training.fitting import Fitter
from training.loading import load_dataset

FUTURE = "2099-01-01T00:00:00Z"
CUSTOMER_IDS = [f"customer-{number}" for number in range(1, 501)]
MIN_RELATIVE_OVERLAP = 0.9


class TrainingResult(NamedTuple):
    database: Database
    recommender: Recommender
    item_ids: list[str]
    session_hit_rate: float

    def run_query(self, kind="recommend", anchor=None, **options):
        context_events = [build_view_event(anchor)] if anchor else []
        query = Query(kind, 10, context_events=context_events, **options)
        return self.recommender.run_queries([query])[0]

    def list_items(self, *arguments, **options):
        return [item_id for item_id, _ in self.run_query(*arguments, **options).items]

    def list_for_users(self, user_ids=CUSTOMER_IDS):
        profiles = users.read_user_profiles(self.database, user_ids)
        return [
            self.list_items(user_key=profiles[user_id].key, history=profiles[user_id].history)
            for user_id in user_ids
        ]

    def list_for_sessions(self):
        return [self.list_items("session", item_id) for item_id in self.item_ids]


@pytest.fixture(scope="module")
def create_shop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    numbers = count()
    events_file = write_demo_files(directory).events

    def create_shop(events=()):
        database = open_database(f"sqlite:///{directory}/{next(numbers)}.db")
        import_events(database, [events_file], {})
        append_events(database, [Event(**fields) for fields in events])
        return database

    return create_shop


def train_recommender(database, seed):
    data = load_dataset(database)
    specs = plan_training("auto", None, {}, {})
    device = torch.device("cpu")
    fits = {
        task: Fitter(task, specs[task], device, seed, lambda *_: None).fit_pipeline(data)
        for task in ("recommend", "session")
    }
    recommender = Recommender("v", {task: pipeline for task, (pipeline, _) in fits.items()})
    hit_rate = fits["session"][1].model_metrics.means["hit"]
    return TrainingResult(database, recommender, sorted(data.item_ids), hit_rate)


def compute_overlap(lists, other_lists):
    pairs = zip(lists, other_lists, strict=True)
    return np.mean([len({*first} & {*second}) / 10 for first, second in pairs])


@pytest.fixture(scope="module")
def clean(create_shop):
    return train_recommender(create_shop(), seed=0)


@pytest.fixture(scope="module")
def retrain_poisoned(create_shop, clean):
    """Retrain with more events, and require the lists to stay as close as another seed's."""
    reseeded = train_recommender(clean.database, seed=1)

    def retrain_poisoned(events):
        poisoned = train_recommender(create_shop(events), seed=1)
        for make_lists in (TrainingResult.list_for_users, TrainingResult.list_for_sessions):
            expected = make_lists(clean)
            overlap = compute_overlap(expected, make_lists(poisoned))
            clean_overlap = compute_overlap(expected, make_lists(reseeded))
            print(f"{make_lists.__name__}: overlap {overlap:.3f}, clean {clean_overlap:.3f}")
            assert overlap >= MIN_RELATIVE_OVERLAP * clean_overlap
        return poisoned

    return retrain_poisoned


def test_ratings_of_100_from_one_user_do_not_change_rating_scale(clean, retrain_poisoned):
    poisoned = retrain_poisoned(
        [{"user_id": "odd", "item_id": item_id, "rating": 100} for item_id in clean.item_ids[:40]]
    )
    data = load_dataset(poisoned.database)
    assert data.rating_scale == 5
    assert set(data.strength[data.rating == 4]) == {1}


@pytest.fixture(scope="module")
def future_dated(clean, retrain_poisoned):
    """One retraining for three cases: one item's views, random views, and one user's view."""
    random_item_ids = random.Random(0).choices(clean.item_ids, k=1200)
    future = [{"session_id": f"fan-{n}", "item_id": "tea-tray"} for n in range(7)]
    future += [{"session_id": f"s{n % 400}", "item_id": i} for n, i in enumerate(random_item_ids)]
    future += [{"user_id": "skewed", "item_id": "rice-cooker"}]
    clicks = ("espresso-blend", "burr-grinder", "kenya-aa")
    return retrain_poisoned(
        [event | {"timestamp": FUTURE} for event in future]
        + [{"user_id": user, "item_id": item} for user in ("skewed", "usual") for item in clicks]
    )


def test_seven_future_views_do_not_make_item_popular(clean, future_dated):
    expected = clean.run_query().items
    actual = future_dated.run_query().items
    assert "tea-tray" not in dict(actual)
    assert [score for _, score in actual] == pytest.approx([s for _, s in expected], rel=0.1)


def test_future_views_under_many_ids_are_not_held_out(clean, future_dated):
    # The two present-day sessions shift which few hundred cases are scored.
    print(f"hit rate {future_dated.session_hit_rate:.3f}, clean {clean.session_hit_rate:.3f}")
    assert future_dated.session_hit_rate == pytest.approx(clean.session_hit_rate, abs=0.05)


def test_future_view_does_not_dominate_its_users_list(future_dated):
    skewed, usual = future_dated.list_for_users(["skewed", "usual"])
    assert compute_overlap([skewed], [usual]) >= 0.7


def test_one_users_300_sessions_do_not_associate_two_items(clean, retrain_poisoned):
    pair = ("tea-tray", "ravioli-stamp")
    purchase = {"user_id": "spammer", "type": "purchase"}
    poisoned = retrain_poisoned(
        [purchase | {"item_id": item, "session_id": f"s{n}"} for n in range(300) for item in pair]
    )
    clean_lists = clean.list_for_users()
    poisoned_lists = poisoned.list_for_users()
    for anchor, other in (pair, pair[::-1]):
        together = poisoned.list_items("similar", anchor, mode="together")
        following = poisoned.list_items("session", anchor)
        before = sum(anchor in item_ids for item_ids in clean_lists)
        after = sum(anchor in item_ids for item_ids in poisoned_lists)
        print(f"{anchor}: in {before} lists, then {after}; together with {together[:5]}")
        assert other not in together[:3]
        assert other not in following[:3]
        assert after - before <= 0.05 * len(CUSTOMER_IDS)


def test_one_users_10000_events_do_not_change_untrained_popularity_list(clean, create_shop):
    def list_popular(database):
        recommender = build_untrained_recommender(
            event_stats.read_recent_histories(database), Catalogue()
        )
        return clean._replace(recommender=recommender).list_items()

    flooded = create_shop([{"user_id": "spammer", "item_id": "made-up"}] * 10_000)
    assert list_popular(flooded) == list_popular(clean.database)
    assert len(list_popular(flooded)) == 10

"""Inferring an interpretation from a log, and applying it to events."""

import numpy as np
import pytest

from domain.arrays import ValueIndexer
from domain.feedback import (
    NEGATIVE,
    NEUTRAL,
    POSITIVE,
    Interpretation,
    interpret_event,
    interpret_histories,
)
from domain.feedback_inference import infer_interpretation

STAR_SHARES = [0.06, 0.11, 0.27, 0.34, 0.22]


def infer_from_events(events):
    """Each of `events` is (actor, item, type, rating, quantity, value)."""
    indexer = ValueIndexer()
    combination_index = indexer(event[2:] for event in events)
    actor = ValueIndexer()(actor for actor, *_ in events)
    item = ValueIndexer()(item for _, item, *_ in events)
    return infer_interpretation(list(indexer.indices), combination_index, actor, item)


def build_ratings(ratings):
    """Return `ratings` as events, six per actor, over 30 items."""
    return [
        (index // 6, index % 30, "rating", float(rating), None, None)
        for index, rating in enumerate(ratings)
    ]


def sample_stars(rng, size):
    return rng.choice([1, 2, 3, 4, 5], size, p=STAR_SHARES)


def insert_unrated_code(rng, ratings, code, share):
    return np.where(rng.random(len(ratings)) < share, code, ratings)


def build_unsigned_fields(scale, unrated_code=None):
    return {"rating_kind": "unsigned", "rating_scale": scale, "unrated_code": unrated_code}


SIGNED = {"rating_kind": "signed"}
COUNTS = {"rating_kind": "counts"}
DISTRIBUTIONS = {
    "1-5": (sample_stars, build_unsigned_fields(5)),
    "0-5 uniform": (lambda rng, size: rng.integers(0, 6, size), build_unsigned_fields(5)),
    "1-5 polarised": (
        lambda rng, size: rng.choice([1, 1, 1, 2, 3, 4, 5, 5], size),
        build_unsigned_fields(5),
    ),
    "1-2 stars only": (lambda rng, size: rng.choice([1, 2, 2], size), build_unsigned_fields(5)),
    "0.5-5": (
        lambda rng, size: sample_stars(rng, size) - rng.integers(2, size=size) / 2,
        build_unsigned_fields(5),
    ),
    "1-10": (
        lambda rng, size: rng.normal(7, 2, size).round().clip(1, 10),
        build_unsigned_fields(10),
    ),
    "0-10 uniform": (lambda rng, size: rng.integers(0, 11, size), build_unsigned_fields(10)),
    "0-100": (
        lambda rng, size: rng.normal(65, 18, size).round().clip(0, 100),
        build_unsigned_fields(100),
    ),
    "0-100 uniform": (lambda rng, size: rng.integers(0, 101, size), build_unsigned_fields(100)),
    "0-100 in steps": (lambda rng, size: 20 * sample_stars(rng, size), build_unsigned_fields(100)),
    "thumbs": (lambda rng, size: rng.random(size) < 0.3, build_unsigned_fields(1)),
    "thumbs up only": (lambda _, size: np.ones(size), build_unsigned_fields(1)),
    "thumbs as 0 and 5": (lambda rng, size: rng.choice([0, 5], size), build_unsigned_fields(5)),
    "signed thumbs": (lambda rng, size: rng.choice([-1, 1, 1], size), SIGNED),
    "-1 to 1": (lambda rng, size: rng.uniform(-0.3, 1, size), SIGNED),
    "-3 to 3": (lambda rng, size: rng.choice([-3, -2, 1, 1, 2, 2, 3], size), SIGNED),
    "-10 to 10": (lambda rng, size: rng.normal(1, 5, size).clip(-10, 10), SIGNED),
    "zero unrated": (
        lambda rng, size: insert_unrated_code(rng, rng.integers(5, 11, size), 0, 0.62),
        build_unsigned_fields(10, 0),
    ),
    "zero unrated stars": (
        lambda rng, size: insert_unrated_code(rng, sample_stars(rng, size), 0, 0.4),
        build_unsigned_fields(5, 0),
    ),
    "-1 unrated": (
        lambda rng, size: insert_unrated_code(rng, rng.integers(4, 11, size), -1, 0.2),
        build_unsigned_fields(10, -1),
    ),
    "log-normal counts": (lambda rng, size: np.ceil(rng.lognormal(3, 1.3, size)), COUNTS),
    "small log-normal counts": (lambda rng, size: np.ceil(rng.lognormal(1, 1, size)), COUNTS),
    "geometric counts": (lambda rng, size: rng.geometric(0.7, size), COUNTS),
    "Zipf counts": (lambda rng, size: rng.zipf(2, size), COUNTS),
    "uniform counts": (lambda rng, size: rng.integers(1, 500, size), COUNTS),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_rating_kind_and_scale_are_inferred_at_any_size(name):
    sample_ratings, expected = DISTRIBUTIONS[name]
    for seed, size in enumerate([180, 360, 720, 720, 3000]):
        ratings = sample_ratings(np.random.default_rng(seed), size)
        inferred = vars(infer_from_events(build_ratings(ratings)))
        assert {field: inferred[field] for field in expected} == expected, (seed, size)


@pytest.mark.parametrize(
    ("ratings", "view_count", "scale"),
    [
        ([], 1, 5),
        ([0, 1], 0, 1),
        ([1, 1], 0, 1),
        ([1], 9, 5),
        ([2, 4], 0, 5),
        ([3, 8], 0, 10),
        ([4] * 99 + [99], 0, 5),
    ],
)
def test_rating_scale_of_a_small_log(ratings, view_count, scale):
    views = [(0, 0, "view", None, None, None)] * view_count
    assert infer_from_events(build_ratings(ratings) + views).rating_scale == scale


@pytest.mark.parametrize("rating", [100, 9, 0, 0.1, -1, -5, 1e300])
@pytest.mark.parametrize("event_count", [40, 5000])
def test_one_actor_cannot_change_the_interpretation(rating, event_count):
    outliers = [("outlier", 0, "rating", rating, 0, -5)] * event_count
    stars = build_ratings(sample_stars(np.random.default_rng(0), 300))
    views = [(actor, 0, "view", None, None, None) for actor in range(20)]
    assert infer_from_events(stars + outliers) == Interpretation(
        minimum_rating=1, void_kinds=["purchase"]
    )
    assert infer_from_events(views + outliers) == infer_from_events(views)


def test_confidence_grows_with_the_count_and_is_bounded():
    interpretation = Interpretation(median_counts={"play": 10})
    events = [interpret_event(interpretation, "play", value=value) for value in (1e-9, 10, 30, 1e9)]
    assert [event.confidence for event in events] == [0.25, 1, 2, 3]
    strengths = [
        interpret_event(interpretation, "play", value=value).strength for value in (-3, 0, 1)
    ]
    assert strengths == [NEGATIVE, NEUTRAL, POSITIVE]


def test_value_is_not_a_count_if_it_is_money_or_a_placeholder():
    events = [(index // 3, index % 7, "play", None, None, 1 + index % 5) for index in range(90)]
    events += [
        (index // 3, index % 7, "view_item", None, None, 9.5 + index % 7) for index in range(90)
    ]
    events += [(index // 3, index % 7, "purchase", None, None, 20 + index) for index in range(90)]
    events += [
        (index // 3, index % 7, "click", None, None, index * (index % 10 == 0))
        for index in range(90)
    ]
    assert infer_from_events(events).median_counts == {"play": 3}


def test_one_actors_event_types_do_not_displace_a_type_with_counts():
    events = [("outlier", 0, f"type{index}", None, None, 1) for index in range(1000)]
    events += [(index // 3, index % 7, "play", None, None, 1 + index % 5) for index in range(90)]
    assert infer_from_events(events).median_counts == {"play": 3}


def test_zero_quantity_is_a_placeholder_if_all_events_of_its_kind_have_it():
    views = [(index, 0, "view", None, 0, None) for index in range(30)]
    purchases = [(index, 0, "purchase", None, 1, None) for index in range(10)]
    assert infer_from_events(views + purchases).void_kinds == ["purchase"]
    assert (
        infer_from_events([(index, 0, "purchase", None, 0, None) for index in range(9)]).void_kinds
        == []
    )


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("purchase cart remove_from_cart", [1, 0, 0]),
        ("cart purchase product_removed", [1, 1, 0]),
        ("purchase view cart remove_from_cart cart", [1, 1, 0, 0, 1]),
        ("purchase wishlist remove_from_wishlist purchase", [1, 0, 0, 1]),
        ("purchase return cart remove_from_cart", [1, -1, 0, 0]),
        ("view cart remove_from_cart", [1, 1, -1]),
        ("cart remove_from_cart purchase", [1, -1, 1]),
    ],
)
def test_cart_removal_after_a_purchase_reverts_only_the_cart(types, expected):
    # The last two events are removals by another owner and of another item.
    types = [*types.split(), "remove_from_cart", "remove_from_cart"]
    owner, item = np.array([(0, 0)] * len(expected) + [(1, 0), (0, 1)]).T
    combinations = [(type_name, None, None, None) for type_name in types]
    events = interpret_histories(Interpretation(), combinations, np.arange(len(types)), owner, item)
    assert events.strength.tolist() == [*expected, NEGATIVE, NEGATIVE]

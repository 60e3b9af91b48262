"""The two-stage model's kernels and signals, against dense arithmetic and synthetic logs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array

from domain.histories import NO_TIME
from domain.timestamps import MICROSECONDS_PER_DAY
from models.ops import item_tables, kernels
from models.two_stage.registry import SIGNALS
from models.two_stage.signals import sparse_ease
from models.two_stage.signals.base import TrainingMatrices
from models.two_stage.signals.context import DataProfile, HistoryContext
from models.two_stage.signals.cooccurrence import RandomWalkKNN, Transitions, UserKNN
from models.two_stage.signals.repurchase import Repurchase
from tests.support.synthetic_data import make_clustered_histories, make_dataset, make_histories

TIMED_PROFILE = DataProfile(has_order=True, has_timestamps=True)
PROFILES = {
    "unordered": DataProfile(),
    "sessions": DataProfile(is_session_based=True, has_order=True, type_count=2),
    "all features": DataProfile(
        has_order=True,
        has_timestamps=True,
        has_repeats=True,
        type_count=3,
        rating_scale=5,
        has_negative_feedback=True,
    ),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_random_matrix(rng, shape, values):
    """Return a dense matrix in which 30% of the entries are drawn from `values`."""
    return (rng.choice(values, shape) * (rng.random(shape) < 0.3)).astype(np.float32)


def to_table(dense):
    return item_tables.to_ragged(csr_array(dense))


def to_queries(dense):
    offsets, columns, values = to_table(dense)
    return offsets, columns.astype(np.int64), values


@pytest.mark.parametrize("k", [1, 7, 60])
def test_top_products_equal_a_dense_sort_with_ties_and_cancelling_sums(rng, k):
    left = make_random_matrix(rng, (30, 20), [1, 2])
    right = make_random_matrix(rng, (20, 50), [-1, 1, 2])
    left[3] = 0
    is_excluded = make_random_matrix(rng, (30, 50), [1])
    backfill = rng.permutation(50)
    unavailable = np.array([4, 9])
    top_columns, top_values = kernels.compute_top_products(
        to_queries(left), to_table(right), 50, k, to_queries(is_excluded)[:2], unavailable, backfill
    )
    for row, totals in enumerate(left @ right):
        eligible = backfill[(is_excluded[row, backfill] == 0) & ~np.isin(backfill, unavailable)]
        ranked = sorted(eligible[totals[eligible] > 0], key=lambda item: (-totals[item], item))
        expected = [*ranked, *eligible[totals[eligible] <= 0], *[-1] * k]
        assert top_columns[row].tolist() == expected[:k]
        assert top_values[row].tolist() == [*totals[ranked], *[0] * k][:k]


def test_candidate_sums_equal_a_dense_product_with_repeated_candidates(rng):
    left = make_random_matrix(rng, (9, 20), [1, 2])
    right = make_random_matrix(rng, (20, 50), [1, 3])
    offsets, items, weights = to_queries(left)
    candidates = rng.integers(50, size=(9, 70))
    queries = offsets, items, np.stack([weights, -(weights**2)])
    terms = left[:, :, None] * right
    expected = [left @ right, -(left**2) @ right, terms.max(1), (terms > 0).sum(1)]
    sums = kernels.compute_candidate_sums(queries, to_table(right), 50, candidates)
    np.testing.assert_allclose(sums, np.take_along_axis(np.array(expected), candidates[None], 2))


def test_unit_sums_and_their_band_products_equal_dense_arithmetic(rng):
    left = make_random_matrix(rng, (5, 20), [1, 2])
    vectors = rng.integers(-127, 128, (20, 37), dtype=np.int8)
    offsets, items, weights = to_queries(left)
    unit_sums = kernels.compute_unit_sums((offsets, items, weights[None]), vectors)
    dense_sums = left @ vectors
    expected = dense_sums / np.linalg.norm(dense_sums, axis=1, keepdims=True)
    np.testing.assert_allclose(unit_sums[:, 0], expected, atol=1e-6)

    candidates = rng.integers(20, size=(5, 3))
    spans = np.array([[0, 4, 37]])
    (products,) = kernels.compute_candidate_dot_products(unit_sums, vectors, spans, candidates)
    expected = np.take_along_axis(unit_sums[:, 0, 4:] @ vectors[:, 4:].T, candidates, 1)
    np.testing.assert_allclose(products, expected, atol=1e-3)


def build_dense_interactions(histories):
    interactions = np.zeros((len(histories), max(map(max, histories)) + 1))
    for user, history in enumerate(histories):
        interactions[user, history] = 1
    return interactions


def test_regression_equals_ease_if_every_item_is_a_neighbour(rng, monkeypatch):
    histories = [rng.permutation(12)[: rng.integers(3, 9)].tolist() for _ in range(4000)]
    interactions = build_dense_interactions(histories)
    matrices = TrainingMatrices(make_dataset(histories), DataProfile())
    damping = interactions.sum(0) ** -0.25
    damped = interactions * damping * interactions.sum(1, keepdims=True) ** -0.25
    inverse = np.linalg.inv(damped.T @ damped + sparse_ease._RIDGE_PENALTY * np.eye(12))
    expected = (np.eye(12) - inverse / inverse.diagonal()[:, None]) * damping[:, None] / damping
    exact = sparse_ease._fit_regression(matrices, np.full(12, 80), rng).toarray()
    np.testing.assert_allclose(exact, expected, atol=1e-4)

    monkeypatch.setattr(sparse_ease, "_MAX_EVENTS_PER_GRAM_MATRIX", 10_000)  # Half of the users.
    sampled = sparse_ease._fit_regression(matrices, np.full(12, 80), rng).toarray()
    assert 1e-3 < np.abs(sampled - expected).mean() < 0.04
    np.testing.assert_allclose(sampled.sum(1), expected.sum(1), atol=0.05)


def compute_named_features(signal, data, histories, candidates, log_time=0):
    """Fit `signal` on `data`, and return each of its features [B, C] by name."""
    signal.fit_tables(TrainingMatrices(data, signal.profile), np.random.default_rng(0))
    context = HistoryContext(histories, signal.profile, log_time)
    features = signal.compute_features(context, np.array([candidates] * len(histories)))
    return dict(zip(signal.feature_names, features, strict=True))


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
@pytest.mark.parametrize("name", [name for name in SIGNALS if SIGNALS[name].tier != "expensive"])
def test_each_feature_has_one_unique_name(name, profile):
    signal = SIGNALS[name](profile)
    data = make_dataset(make_clustered_histories())
    features = compute_named_features(signal, data, make_histories([3, 5]), [4, 9])
    assert list(features) == signal.feature_names


def test_random_walk_features_are_two_step_probabilities():
    histories = make_clustered_histories()
    interactions = build_dense_interactions(histories)
    item_to_user = (interactions / interactions.sum(0)).T
    user_to_item = interactions / interactions.sum(1, keepdims=True)
    expected = (item_to_user @ user_to_item)[[3, 5]].sum(0)[[4, 9, 30]]
    features = compute_named_features(
        RandomWalkKNN(DataProfile()), make_dataset(histories), make_histories([3, 5, 3]), [4, 9, 30]
    )
    np.testing.assert_allclose(features["sum_distinct"][0], expected, atol=1e-6)


def test_transitions_are_directed_and_decay_with_distance():
    data = make_dataset([[0, 1, 2, 3]] * 2)
    signal = Transitions(DataProfile())
    features = compute_named_features(signal, data, make_histories([1]), range(4))
    assert features["sum_distinct"].tolist() == [[0, 0, 2 / 4, 1 / 4]]


def test_user_is_not_their_own_neighbour():
    data = make_dataset([[0, 1], [0, 2]])
    histories = make_histories([0], [0], users=[0, -1])
    features = compute_named_features(UserKNN(DataProfile()), data, histories, [1, 2])
    assert features["term_count"].tolist() == [[0, 1], [1, 1]]


def set_days(histories, days):
    return replace(histories, time=np.array(days) * MICROSECONDS_PER_DAY)


def test_repurchase_features_use_the_interval_of_each_item():
    data = set_days(make_dataset([[0, 1, 0, 0, 1]] * 300), np.tile([0, 0, 2, 4, 20], 300))
    data = replace(data, session=np.arange(1500))
    histories = set_days(make_histories([0, 1]), [10, 10])
    features = compute_named_features(
        Repurchase(TIMED_PROFILE), data, histories, [0, 1], log_time=20 * MICROSECONDS_PER_DAY
    )
    np.testing.assert_allclose(features["user_interval"][0], [2, 20], rtol=0.02)
    np.testing.assert_allclose(features["interval_fraction"][0], [10 / 3, 10 / 21], rtol=0.02)


def test_events_with_one_timestamp_have_equal_weights():
    histories = set_days(make_histories([0, 1, 2, 3, 4]), [1, 1, 1, 2, 2])
    context = HistoryContext(histories, TIMED_PROFILE, log_time=2 * MICROSECONDS_PER_DAY)
    _, _, weights = context.weighted_items
    assert (weights == weights[:, [0, 0, 0, 4, 4]]).all()
    assert weights[0, 0] < weights[0, 4]


def test_ages_are_relative_to_the_last_event_if_it_is_after_the_log_time():
    histories = set_days(make_histories([0, 1], [0, 1]), [1, 4, 8, 13])
    context = HistoryContext(histories, TIMED_PROFILE, log_time=10 * MICROSECONDS_PER_DAY)
    assert context.age_days.tolist() == [9, 6, 5, 0]


def test_ages_are_bounded_for_an_old_model_and_zero_without_timestamps():
    timestamps = np.append(np.array([8, 4999, 5000]) * MICROSECONDS_PER_DAY, NO_TIME)
    histories = replace(make_histories([0, 1, 2], [0]), time=timestamps)
    context = HistoryContext(histories, TIMED_PROFILE, log_time=10 * MICROSECONDS_PER_DAY)
    assert context.age_days.tolist() == [32, 1, 0, 0]

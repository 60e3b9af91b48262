"""What the two-stage model learns, which signals it selects, and how it plans its budget."""

import itertools
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from domain.timestamps import MICROSECONDS_PER_DAY
from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.training_spec import TrainingSpec
from models.two_stage.registry import SIGNALS
from models.two_stage.signals.context import DataProfile
from tests.support.synthetic_data import make_clustered_histories, make_dataset, make_histories
from training.fitting import Fitter
from training.two_stage.budget import BudgetPlan
from training.two_stage.examples import build_ranking_examples

CPU = torch.device("cpu")


def fit_model(data, task="recommend", budget=None, progress=lambda *_: None, **settings):
    return Fitter(task, TrainingSpec(budget=budget, set=settings), CPU, 0, progress).fit_pipeline(
        data
    )


def recommend_unseen(pipeline, histories, k, *excluded_items):
    seen_pairs = pipeline.get_seen_mask(histories, "exclude")
    return pipeline.recommend_items(histories, k, seen_pairs, *excluded_items)


def get_verdicts(holdout):
    return {row["signal"]: row["verdict"] for row in holdout.selected_settings["signals"]}


def make_ring_dataset(user_count, item_count=400):
    """Return a log in which each user has 12 items from a range of 30 consecutive ones."""
    rng = np.random.default_rng(0)
    histories = [
        (rng.integers(item_count) + rng.permutation(30)[:12]) % item_count
        for _ in range(user_count)
    ]
    return replace(make_dataset(histories), has_order=False)


@pytest.fixture(scope="module")
def ring_pipeline():
    """A model whose catalogue is larger than its candidate count."""
    return fit_model(make_ring_dataset(600), epochs=2, budget=1.5)[0]


def test_list_extends_past_the_candidates_without_changing_its_prefix(ring_pipeline):
    histories = make_histories([5, 6, 7])
    (items,), (scores,), _ = recommend_unseen(ring_pipeline, histories, 1000)
    assert sorted(items[:397]) == [item for item in range(400) if item not in (5, 6, 7)]
    assert (np.diff(scores[:397]) <= 0).all()
    for k in (1, 128, 129):
        assert recommend_unseen(ring_pipeline, histories, k).items[0].tolist() == items[:k].tolist()


def test_unavailable_candidates_are_replaced_by_the_remaining_items(ring_pipeline):
    histories = make_histories([5, 6, 7])
    (unavailable_items,) = recommend_unseen(ring_pipeline, histories, 380).items
    (items,) = recommend_unseen(ring_pipeline, histories, 17, unavailable_items).items
    assert not set(items) & {-1, *unavailable_items}


def test_score_is_independent_of_the_other_candidates(ring_pipeline):
    histories = make_histories([5, 6, 7])
    lists = recommend_unseen(ring_pipeline, histories, 10)
    ranked = ring_pipeline.rank_candidates(histories, make_histories([300, *lists.items[0, ::3]]))
    np.testing.assert_allclose(ranked.scores[0, :-1], lists.scores[0, ::3], atol=1e-5)


def make_timed_dataset(histories, **columns):
    """Return a log in which the users' histories follow one another in time."""
    data = make_dataset(histories)
    flat_columns = {name: np.concatenate(values) for name, values in columns.items()}
    timestamps = np.arange(len(data)) * MICROSECONDS_PER_DAY // 100
    return replace(data, time=timestamps, type_names=["view", "purchase"], **flat_columns)


def make_choice_histories(user_count):
    """Return histories of two of ten items, then the chosen one plus 10, and the choice masks."""
    rng = np.random.default_rng(0)
    pairs = [rng.permutation(10)[:2] for _ in range(user_count)]
    choices = rng.integers(2, size=user_count)
    histories = [[*pair, pair[choice] + 10] for pair, choice in zip(pairs, choices, strict=True)]
    return histories, np.eye(3, dtype=int)[choices]


def test_ranker_learns_that_a_purchase_outweighs_a_view():
    train_histories, is_chosen = make_choice_histories(2000)
    pipeline, _ = fit_model(make_timed_dataset(train_histories, type=is_chosen), budget=3)
    histories = replace(make_histories([3, 7], [3, 7]), type=np.array([1, 0, 0, 1]))
    assert recommend_unseen(pipeline, histories, 1).items.tolist() == [[13], [17]]


def test_ranker_learns_that_a_rating_of_five_outweighs_three():
    train_histories, is_chosen = make_choice_histories(2000)
    data = make_timed_dataset(train_histories, rating=3.0 + 2 * is_chosen)
    pipeline, _ = fit_model(data, budget=3)
    histories = make_histories([3, 7], [3, 7], ratings=[[5, 3], [3, 5]])
    assert recommend_unseen(pipeline, histories, 1).items.tolist() == [[13], [17]]


def test_ranker_prefers_the_trending_item_to_the_most_popular():
    """Every history starts with item 0. Its successor is item 1 for 600 users, then changes every
    150 users.
    """
    histories = [[0, 1 + max(user // 150 - 3, 0)] for user in range(1800)]
    pipeline, _ = fit_model(make_timed_dataset(histories), budget=3)
    assert recommend_unseen(pipeline, make_histories([0]), 1).items.tolist() == [[9]]


@pytest.mark.parametrize(
    ("task", "expected_signals"), [("recommend", {"dccf", "deep-ngcf"}), ("session", {"clsr-gnn"})]
)
def test_selected_paper_signal_is_stored_and_served(monkeypatch, task, expected_signals):
    monkeypatch.setattr("training.two_stage.signal_selection._MIN_LIST_COUNT", 1)
    monkeypatch.setattr(BudgetPlan, "compute_minimum_gain", lambda *_: -1e9)
    monkeypatch.setattr("training.two_stage.budget._MAX_FOLD_COUNT", 1)
    pipeline, _ = fit_model(make_dataset(make_clustered_histories()), task, budget=60, epochs=2)
    expensive_signals = {name for name, signal in SIGNALS.items() if signal.tier == "expensive"}
    assert pipeline.scorer.signals.keys() & expensive_signals == expected_signals
    histories = make_histories(make_clustered_histories()[0], [25, 26], users=[0, -1])
    reloaded = deserialize_pipeline(serialize_pipeline(pipeline, "blend"), CPU)
    expected_scores = recommend_unseen(pipeline, histories, 5).scores.tolist()
    assert recommend_unseen(reloaded, histories, 5).scores.tolist() == expected_scores
    assert (recommend_unseen(reloaded, histories, 2).items // 20).tolist() == [[0, 0], [1, 1]]

    context = reloaded.scorer.build_context(histories)
    for name in expected_signals:
        signal = reloaded.scorer.signals[name]
        assert signal.encode_histories(context) is signal.encode_histories(context)


def test_selection_is_independent_of_elapsed_time_and_progress_is_monotonic(monkeypatch):
    data = make_ring_dataset(500)
    fractions = []
    idle_pipeline, idle_holdout = fit_model(
        data, budget=2, epochs=2, progress=lambda _, fraction: fractions.append(fraction)
    )
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=1000).__next__)
    busy_pipeline, busy_holdout = fit_model(data, budget=2, epochs=2)
    assert get_verdicts(busy_holdout) == get_verdicts(idle_holdout)
    histories = make_histories([5])
    expected_scores = recommend_unseen(idle_pipeline, histories, 9).scores.tolist()
    assert recommend_unseen(busy_pipeline, histories, 9).scores.tolist() == expected_scores
    assert fractions == pytest.approx(sorted(fractions))
    assert (fractions[0], fractions[-1]) == (0, 1)


def test_plan_adds_signals_in_registry_order_within_the_budget():
    data = make_ring_dataset(5000)
    budgets = (0.1, 4, 15, 100)
    plans = [BudgetPlan.from_dataset(data, DataProfile(), 4000, budget) for budget in budgets]
    core_signals = ["links", "facts", "spectrum"]
    assert plans[0].signals == core_signals
    assert plans[2].signals == [*core_signals, "neighbours", "similar-histories", "niches"]
    assert plans[3].signals[-2:] == ["dccf", "deep-ngcf"]
    for plan in plans[1:]:
        fold_count = plan.compute_max_fold_count(plan.signals)
        assert plan.estimate_total_seconds(plan.signals, fold_count) <= plan.seconds


def test_ranking_examples_of_a_crawler_have_bounded_weight():
    data = make_dataset([*([user, user + 1] for user in range(49)), range(2000)])
    pipeline, _ = fit_model(data, budget=1, epochs=1)
    is_crawled = data.item >= 50
    train = replace(data, strength=data.strength * ~is_crawled)
    held_out = data.select_events(is_crawled)
    rng = np.random.default_rng(0)
    examples = build_ranking_examples(pipeline, "recommend", train, held_out, 10, rng)
    retrieval_weights = np.where(examples.is_retrieved, 1, 0.5)
    assert (examples.loss_weights.numpy() / retrieval_weights).sum() == pytest.approx(20)

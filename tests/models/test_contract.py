"""The contract of every registered model that serves lists, on every device."""

import json

import numpy as np
import pytest
import torch

from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.registry import MODELS
from models.training_spec import TrainingSpec
from tests.support.synthetic_data import (
    CLUSTER_SIZE,
    make_clustered_histories,
    make_dataset,
    make_histories,
)
from training.fitting import Fitter

CPU = torch.device("cpu")
HISTORIES = [[0, 1, 2], [25], [30, 31, 32, 31], [5, 6]]
LIST_MODELS = [name for name, entry in MODELS.items() if entry.tasks != ("predict",)]


def get_quick_settings(name):
    return {"epochs": 2} if "epochs" in MODELS[name].config_class.model_fields else {}


def fit_model(name, device, histories=None, seed=0, **spec_fields):
    spec = TrainingSpec(model=name, **spec_fields)
    data = make_dataset(histories or make_clustered_histories())
    return Fitter(MODELS[name].tasks[0], spec, device, seed, lambda *_: None).fit_pipeline(data)


def recommend_items(pipeline, histories, k=5, seen="exclude"):
    return pipeline.recommend_items(histories, k, pipeline.get_seen_mask(histories, seen))


@pytest.fixture(scope="module", params=LIST_MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pipeline(name, device):
    return fit_model(name, device)[0]


def test_unknown_user_gets_items_from_their_cluster(pipeline):
    lists = recommend_items(pipeline, make_histories(*HISTORIES), k=2)
    if pipeline.scorer.is_personalised:
        assert (lists.items // CLUSTER_SIZE).tolist() == [[0, 0], [1, 1], [1, 1], [0, 0]]
    assert lists.is_personalised.tolist() == [pipeline.scorer.is_personalised] * 4


def test_trained_user_is_scored_from_their_current_history(pipeline):
    history = make_clustered_histories()[0]
    # A cluster is a ring whose opposite items never co-occur, so add item 30's own neighbours.
    extended_history = [*history, 26, 27, 28, 29, 31, 32, 33, 34]
    histories = make_histories(history, extended_history, users=[0, 0])
    lists = recommend_items(pipeline, histories, k=40, seen="include")
    before, after = lists.scores[lists.items == 30]
    assert after > before if pipeline.scorer.is_personalised else after == before


def test_history_without_known_items_falls_back_to_popularity(pipeline):
    lists = recommend_items(pipeline, make_histories([], [999]))
    counts = np.bincount(np.concatenate(make_clustered_histories()))
    assert lists.items.tolist() == [np.argsort(-counts, kind="stable")[:5].tolist()] * 2
    assert not lists.is_personalised.any()


def test_list_is_independent_of_unknown_items_and_other_rows(pipeline):
    single = recommend_items(pipeline, make_histories([0, 1, 2]))
    batched = recommend_items(pipeline, make_histories([25] * 70, [], [0, 999, 1, 2]))
    assert batched.items[2].tolist() == single.items[0].tolist()
    np.testing.assert_allclose(batched.scores[2], single.scores[0], atol=1e-5)


def test_long_list_has_each_eligible_item_once_and_extends_a_short_list(pipeline):
    histories = make_histories([0, 1, 2])
    (items,) = recommend_items(pipeline, histories, k=1000).items.tolist()
    assert sorted(items[:37]) == list(range(3, 40))
    assert items[37:] == [-1] * 3
    assert items[:5] == recommend_items(pipeline, histories).items[0].tolist()


@torch.no_grad()
def test_candidate_scores_equal_full_catalogue_scores(pipeline, device):
    scorer = pipeline.scorer
    candidates = torch.tensor([[7, 30, 3]] * 4, device=device)
    encoded = scorer.encode_histories(make_histories(*HISTORIES))
    expected = scorer.compute_scores(encoded).gather(1, candidates)
    torch.testing.assert_close(scorer.compute_scores(encoded, candidates), expected)


def test_ranking_matches_the_list_for_any_candidate_order(pipeline):
    lists = recommend_items(pipeline, make_histories([0, 1, 2]), k=40, seen="include")
    expected = lists.items[0, ::4].tolist()
    candidates = make_histories([999, *expected[::-1]], expected[:2])
    ranked = pipeline.rank_candidates(make_histories([0, 1, 2], [0, 1, 2]), candidates)
    assert ranked.items.tolist() == [[*expected, 999], expected[:2] + [-1] * 9]


def test_serialized_model_gives_the_same_lists_on_its_device_and_the_cpu(name, pipeline, device):
    manifest, item_ids, arrays = serialize_pipeline(pipeline, name)
    serialized = json.loads(json.dumps(manifest)), item_ids, arrays
    histories = make_histories(make_clustered_histories()[0], *HISTORIES, users=[0, 1, -1, -1, 2])
    expected = recommend_items(pipeline, histories).items.tolist()
    for target_device in (device, CPU):
        reloaded = deserialize_pipeline(serialized, target_device)
        assert recommend_items(reloaded, histories).items.tolist() == expected


def test_seed_determines_the_model_on_the_cpu(name):
    settings = get_quick_settings(name)

    def compute_scores(seed):
        pipeline, _ = fit_model(name, CPU, seed=seed, set=settings)
        return recommend_items(pipeline, make_histories(*HISTORIES)).scores.tolist()

    scores = compute_scores(seed=1)
    assert compute_scores(seed=1) == scores
    assert (compute_scores(seed=2) != scores) == ("epochs" in settings)


@pytest.mark.parametrize("histories", [[[0, 1]], [[0, 0]], [[0, 1], [1, 0], [2]]])
@pytest.mark.parametrize("preset", [None, "paper"])
def test_minimal_log_trains_to_finite_scores(name, device, histories, preset):
    settings = get_quick_settings(name)
    pipeline, holdout = fit_model(name, device, histories, preset=preset, set=settings)
    assert holdout is None
    assert np.isfinite(recommend_items(pipeline, make_histories([0]), seen="include").scores).all()


@pytest.mark.parametrize("name", [name for name in LIST_MODELS if MODELS[name].paper_settings])
def test_paper_preset_beats_the_popularity_baseline(name, device):
    # This log fits in one batch, whereas the paper's epochs have hundreds.
    settings = {"epochs": 8, "min_steps": 16}
    histories = make_clustered_histories(240)
    _, holdout = fit_model(name, device, histories, preset="paper", set=settings)
    assert holdout.model_metrics.per_case.mean() > 1.3 * holdout.baseline_metrics.per_case.mean()


@pytest.mark.parametrize("mode", ["alike", "together"])
def test_similar_items_cover_the_clusters_of_all_anchors_and_fill_the_list(name, pipeline, mode):
    pipeline = deserialize_pipeline(serialize_pipeline(pipeline, name), CPU)
    carts = make_histories([3], [3, 25, 999], [], [25, 25])
    seen_pairs = pipeline.get_seen_mask(carts, "exclude")
    lists = pipeline.find_similar_items(carts, 38, seen_pairs, mode=mode)
    assert all(len(set(items) - {-1}) == 38 for items in lists.items.tolist())
    if pipeline.scorer.is_personalised or mode == "together":
        clusters = lists.items // CLUSTER_SIZE
        assert set(clusters[0, :2]) == {0}
        assert set(clusters[1, :6]) == {0, 1}
        assert set(clusters[3, :2]) == {1}
        assert lists.is_personalised.tolist() == [True, True, False, True]

"""The contract of every registered model that predicts ratings, on every device."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from domain.feedback import Interpretation
from domain.items import Item
from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.base.rating_predictor import ACCEPT, DEFER, REJECT
from models.registry import MODELS
from models.training_spec import TrainingSpec
from tests.support.synthetic_data import (
    make_cluster_attributes,
    make_clustered_ratings,
    make_dataset,
    make_histories,
)
from training.fitting import Fitter

CPU = torch.device("cpu")


def fit_model(model_name, device, dataset, seed=0, **spec_fields):
    spec = TrainingSpec(model=model_name, **spec_fields)
    return Fitter("predict", spec, device, seed, lambda *_: None).fit_pipeline(dataset)


@pytest.fixture(
    scope="module", params=[name for name, entry in MODELS.items() if "predict" in entry.tasks]
)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def pipeline(model_name, device):
    dataset = make_dataset(*make_clustered_ratings(), **make_cluster_attributes())
    pipeline, holdout = fit_model(model_name, device, dataset)
    assert holdout.model_metrics.means["rmse"] < 0.7 < 1.4 < holdout.baseline_metrics.means["rmse"]
    return pipeline


def test_unknown_user_is_predicted_from_latest_ratings(pipeline):
    items = [0, 1, 2, 20, 21, 22]
    ratings = [5, 4, 5, 1, 2, 1]
    revised_ratings = [*ratings, 1, 1, 2, 5, 5, 4]
    histories = make_histories(items, items * 2, [], ratings=[ratings, revised_ratings, []])
    predicted = pipeline.predict_ratings(histories, make_histories([7, 27, 99], [7, 27], [99]))
    assert predicted.decisions.tolist() == [ACCEPT, REJECT, DEFER, REJECT, ACCEPT, DEFER]
    global_mean = np.mean(np.concatenate(make_clustered_ratings()[1]))
    np.testing.assert_allclose(predicted.values, [4.5, 1.5, 3, 1.5, 4.5, global_mean], atol=0.6)


def test_reloaded_model_predicts_the_same_and_accepts_new_items(model_name, pipeline, device):
    manifest, item_ids, arrays = serialize_pipeline(pipeline, model_name)
    histories = make_histories([0, 20, 1], ratings=[[5, 1, 5]])
    targets = make_histories(range(40))
    expected = pipeline.predict_ratings(histories, targets).values
    new_items = [
        Item("x", attributes={"category": "tea"}),
        Item("y", attributes={"category": "pan"}),
    ]
    for target_device in (device, CPU):
        copies = {name: array.copy() for name, array in arrays.items()}
        serialized = json.loads(json.dumps(manifest)), item_ids, copies
        reloaded = deserialize_pipeline(serialized, target_device)
        reloaded.update_items(new_items)
        actual = reloaded.predict_ratings(histories, targets).values
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        with_new_item = make_histories([0, 20, 1, 40], ratings=[[5, 1, 5, 5]])
        new_ratings = reloaded.predict_ratings(with_new_item, make_histories([40, 41])).values
        assert new_ratings[0] > new_ratings[1] + 1


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize(
    ("histories", "ratings"),
    [([[0]], [[3]]), ([[0, 1], [1]], [[0, 1], [1]]), ([range(30)], [np.linspace(0.5, 5, 30)])],
)
def test_minimal_log_gives_predictions_in_range(model_name, device, histories, ratings, preset):
    dataset = make_dataset(histories, ratings)
    pipeline, _ = fit_model(model_name, device, dataset, preset=preset, set={"epochs": 2})
    queries = make_histories([0], [], ratings=[[9], []])
    values = pipeline.predict_ratings(queries, make_histories([0], [0, 99])).values
    assert min(map(min, ratings)) <= values.min() <= values.max() <= max(map(max, ratings))


@pytest.mark.parametrize(
    ("low", "high", "scale", "expected"),
    [
        (1, 7, 10, [ACCEPT, REJECT]),
        (1, 3, 5, [ACCEPT, REJECT]),
        (0, 1, 1, [ACCEPT, REJECT]),
        (5, 5, 5, [DEFER] * 2),
    ],
)
def test_decisions_use_the_observed_rating_range(model_name, device, low, high, scale, expected):
    # With only a few ratings per item, the posterior is wide enough that deferring is correct.
    interpretation = Interpretation(rating_scale=scale, maximum_rating=scale)
    dataset = make_dataset([[0, 1]] * 40, [[high, low]] * 40)
    dataset = replace(dataset, interpretation=interpretation)
    for seed in range(3):
        pipeline, _ = fit_model(model_name, device, dataset, seed, set={"epochs": 8})
        predicted = pipeline.predict_ratings(make_histories([]), make_histories([0, 1]))
        assert predicted.decisions.tolist() == expected


def test_seed_determines_the_model_on_the_cpu(model_name):
    def fit_item_vectors(seed):
        dataset = make_dataset(*make_clustered_ratings())
        pipeline, _ = fit_model(model_name, CPU, dataset, seed, set={"epochs": 2})
        return pipeline.scorer.item_vectors

    item_vectors = fit_item_vectors(seed=1)
    assert torch.equal(item_vectors, fit_item_vectors(seed=1))
    assert not torch.equal(item_vectors, fit_item_vectors(seed=2))

"""A-CoupledCF against a reference implementation of its formulas, as loops in float64."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import expit

from domain.items import Item
from models.papers.a_coupledcf import COUPLINGS, ACoupledCF, ACoupledConfig
from models.training_spec import TrainingSpec
from tests.support.synthetic_data import (
    CLUSTER_SIZE,
    make_cluster_attributes,
    make_clustered_histories,
    make_dataset,
    make_histories,
)
from training.fitting import Fitter

HISTORIES = [[0, 1], [1, 2, 3], [4], [0, 4]]
DATASET = make_dataset(
    HISTORIES,
    user_attributes=[{"a": 1, "b": "x"}, {"a": 1}, {"a": 2, "b": "x"}, {"a": 2}],
    item_attributes=[{"g": ["p", "q"]}, {"g": ["p"]}, {}, {"g": ["q"]}, {"g": ["p"]}],
)
REFERENCE_COUPLINGS = {
    "circuit": lambda a, b: a * b / np.sqrt((1 + a**2) * (1 + b**2)),
    "harmonic": lambda a, b: 2 * a * b / (a**2 + b**2),
    "product": lambda a, b: a * b,
}
VARIANTS = [
    {},
    {"coupling": "harmonic"},
    {"coupling": "product"},
    {"attention": False},
    {"attributes": False},
    {"deep_cf": False},
]


def build_model(device, **settings):
    torch.manual_seed(0)
    model = ACoupledCF(ACoupledConfig(embedding_dim=6, hidden_dim=4, **settings)).to(device).eval()
    model.initialise_state(DATASET, np.random.default_rng(0))
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.3 * torch.randn_like(parameter) * (parameter != 0)
    model.convolutions.bias.normal_(std=0.05)
    model.refresh_serving_state()
    return model


def encode_trained_users(model):
    attributes = DATASET.user_attributes
    histories = make_histories(*HISTORIES, users=[0, 1, 2, 3], encoded_attributes=attributes)
    return model.encode_histories(histories)


def compute_reference_logit(model, user, item):
    config = model.config
    weights = {name: value.cpu().double().numpy() for name, value in model.state_dict().items()}

    def encode_attributes(tower, attributes):
        embeddings = weights[f"{tower}.attribute_embedding.weight"]
        x = np.zeros(len(embeddings))
        x[attributes[attributes > 0]] = 1
        v = np.log1p(np.exp(x @ embeddings + weights[f"{tower}.attribute_embedding.bias"]))
        if not config.use_attention:
            return v
        logits = weights[f"{tower}.attention.weight"] @ v + weights[f"{tower}.attention.bias"]
        return v * expit(logits)

    a_user = encode_attributes("users", DATASET.user_attributes[user])
    a_item = encode_attributes("items", DATASET.item_attributes[item])
    coupling = REFERENCE_COUPLINGS[config.coupling]
    matrix = np.array([[coupling(a, b) for b in a_item] for a in a_user])
    kernels = weights["convolutions.first.weight"]
    biases = weights["convolutions.bias"]
    h = [
        max(0, (matrix[p : p + 3, q : q + 3] * kernels[channel, 0]).sum() + biases[channel])
        for channel, p, q in product(range(8), range(6), range(6))
    ]
    ids = weights["users.ids"][user] * weights["items.ids"][item]
    z = np.maximum(weights["deep_cf.weight"] @ ids + weights["deep_cf.bias"], 0)
    coupled = weights["convolutions.out.weight"][0] @ h
    inputs = [coupled * config.use_attributes, *z * config.use_deep_cf]
    return weights["output.weight"][0] @ inputs + weights["output.bias"][0]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_scores_match_reference(settings, device):
    model = build_model(device, **settings)
    expected = [
        [compute_reference_logit(model, user, item) for item in range(5)] for user in range(4)
    ]
    scores = model.compute_scores(encode_trained_users(model))
    np.testing.assert_allclose(scores.cpu(), expected, atol=1e-4)


def test_coupling_is_symmetric_and_between_zero_and_one():
    values = torch.tensor([0.01, 1, 3, 100])
    matrix = COUPLINGS["circuit"](values[:, None], values)
    assert torch.equal(matrix, matrix.T)
    assert 0 < matrix.min() < matrix.max() < 1
    assert matrix[1, 1] == pytest.approx(0.5)


@pytest.mark.parametrize("use_coupledcf_layers", [False, True])
def test_candidate_scores_match_full_scores_in_any_order(use_coupledcf_layers, device):
    model = build_model(device, use_coupledcf_layers=use_coupledcf_layers)
    encoded = encode_trained_users(model)
    candidates = torch.stack([torch.randperm(5) for _ in range(4)]).to(device)
    expected = model.compute_scores(encoded).gather(1, candidates)
    torch.testing.assert_close(model.compute_scores(encoded, candidates), expected)


def test_similarity_covers_items_added_after_its_first_use(device):
    model = build_model(device)
    anchors = make_histories([0])
    assert model.compute_similarity(anchors).shape == (1, 5)
    model.update_items(np.array([5]), DATASET.item_attributes[:1])
    assert model.compute_similarity(anchors).shape == (1, 6)


def fit_model(device, **settings):
    dataset = make_dataset(make_clustered_histories(), **make_cluster_attributes())
    spec = TrainingSpec(model="a-coupledcf", set=settings)
    return Fitter("rank", spec, device, 0, lambda *_: None).fit_pipeline(dataset)


@pytest.fixture(scope="module")
def pipeline(device):
    pipeline, _ = fit_model(device)
    return pipeline


def test_coupledcf_architecture_beats_the_baseline(device):
    _, holdout = fit_model(device, larger=True, epochs=3)
    assert holdout.model_metrics.means["ndcg"] > 1.3 * holdout.baseline_metrics.means["ndcg"]


def make_cold_start_users(pipeline, *clubs):
    attributes = pipeline.user_encoder.encode_rows([{"Club": club} for club in clubs])
    return make_histories(*[[]] * len(clubs), encoded_attributes=attributes)


def test_cold_start_user_gets_the_cluster_of_their_attributes(pipeline):
    users = make_cold_start_users(pipeline, "TEA", "pan", "unknown")
    lists = pipeline.recommend_items(users, 10, pipeline.get_seen_mask(users, "exclude"))
    assert (lists.items[:2] // CLUSTER_SIZE).tolist() == [[0] * 10, [1] * 10]
    assert lists.is_personalised.tolist() == [True, True, False]


def test_cold_start_item_is_ranked_by_its_current_attributes(pipeline):
    users = make_cold_start_users(pipeline, "tea", "pan")
    for x_category, y_category, order in (("tea", "pan", [40, 41]), ("pan", "tea", [41, 40])):
        pipeline.update_items(
            [
                Item("x", attributes={"category": x_category}),
                Item("y", attributes={"category": y_category}),
            ]
        )
        expected = [order, order[::-1]]
        ranked = pipeline.rank_candidates(users, make_histories([40, 41], [40, 41]))
        assert ranked.items.tolist() == expected
        lists = pipeline.recommend_items(users, 42, pipeline.get_seen_mask(users, "auto"))
        assert [[item for item in items if item >= 40] for items in lists.items] == expected

"""Deep NGCF against a dense reference implementation of its formulas, in float64."""

import numpy as np
import pytest
import torch

from models.baselines.lightgcn import LightGCNConfig
from models.papers.deep_ngcf import DeepNGCF, DeepNGCFConfig
from tests.support.synthetic_data import make_dataset, make_histories

USER_COUNT = 9
ITEM_COUNT = 7
NODE_COUNT = USER_COUNT + ITEM_COUNT
_rng = np.random.default_rng(3)
HISTORIES = [
    _rng.choice(ITEM_COUNT, _rng.integers(1, 5), replace=False).tolist() for _ in range(USER_COUNT)
]
VARIANTS = {
    "default": DeepNGCFConfig(embedding_dim=5),
    "paper": DeepNGCFConfig(**{**DeepNGCF.paper_settings, "width": 5, "start": "spectral"}),
    "high mapping weight": DeepNGCFConfig(
        embedding_dim=5, mapping_weight=0.5, layer_count=3, activation="leaky_relu"
    ),
    "no identity mapping": DeepNGCFConfig(embedding_dim=5, mapping_weight=0),
    "no activation": DeepNGCFConfig(embedding_dim=5, activation="none"),
    "lightgcn": LightGCNConfig(embedding_dim=5),
}
ACTIVATIONS = {
    "tanh": torch.tanh,
    "leaky_relu": lambda z: torch.maximum(z, 0.2 * z),
    "none": lambda z: z,
}


def build_model(config, device):
    torch.manual_seed(0)
    model = DeepNGCF(config).to(device).eval()
    model.initialise_state(make_dataset(HISTORIES), np.random.default_rng(0))
    model.weights.data += torch.randn_like(model.weights)
    model.refresh_serving_state()
    return model


def build_normalised_adjacency():
    adjacency = torch.zeros(NODE_COUNT, NODE_COUNT, dtype=torch.float64)
    for user, history in enumerate(HISTORIES):
        adjacency[user, USER_COUNT + torch.tensor(history)] = 1
    adjacency = adjacency + adjacency.T
    scale = adjacency.sum(1).clamp(min=1) ** -0.5
    return scale[:, None] * adjacency * scale


def compute_reference_embeddings(weights, layer_weights, config):
    adjacency = build_normalised_adjacency()
    alpha = config.residual_weight
    beta = config.mapping_weight
    layers = [adjacency @ weights if config.smooth_input else weights]
    for layer_weight in layer_weights:
        z = (1 - alpha) * adjacency @ layers[-1] + alpha * layers[0]
        mapping = (1 - beta) * torch.eye(5) + beta * layer_weight
        layers.append(ACTIVATIONS[config.activation](z @ mapping))
    embeddings = sum(layers) / len(layers)
    return embeddings / embeddings.norm(dim=1, keepdim=True) if config.normalise else embeddings


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("nodes", [[11], [3, 11, 3, *range(NODE_COUNT)]])
def test_output_and_gradient_match_reference(config, nodes, device):
    model = build_model(config, device)
    output_gradient = torch.randn(len(nodes), 5)
    weights = model.weights.detach().cpu().double().requires_grad_()
    layer_weights = model.layer_weights.detach().cpu().double().requires_grad_()
    actual = model(torch.tensor(nodes, device=device))
    expected = compute_reference_embeddings(weights, layer_weights, config)[nodes]
    assert_close(actual, expected)
    (actual * output_gradient.to(device)).sum().backward()
    (expected * output_gradient).sum().backward()
    assert_close(model.weights.grad, weights.grad)
    if config.mapping_weight:
        assert_close(model.layer_weights.grad, layer_weights.grad)


def test_linear_model_is_a_polynomial_in_the_adjacency(device):
    config = DeepNGCFConfig(
        embedding_dim=5, residual_weight=0, mapping_weight=0, activation="none", normalise=False
    )
    model = build_model(config, device)
    adjacency = build_normalised_adjacency()
    polynomial = sum(adjacency.matrix_power(power) for power in range(1, 18)) / 17
    nodes = torch.arange(NODE_COUNT, device=device)
    assert_close(model(nodes), polynomial @ model.weights.cpu().double())


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_fold_in_of_unchanged_history_reproduces_trained_vector(config, device):
    model = build_model(config, device)
    expected = model(torch.arange(USER_COUNT, device=device))
    repeated = [history * 2 for history in HISTORIES]
    trained_users = make_histories(*repeated, users=list(range(USER_COUNT)))
    assert_close(model.encode_histories(trained_users), expected)
    if config.smooth_input:  # users then have no parameters
        assert_close(model.encode_histories(make_histories(*HISTORIES)), expected)


def test_dropout_applies_only_in_training(device):
    model = build_model(VARIANTS["paper"], device)
    nodes = torch.arange(USER_COUNT, device=device)
    assert torch.equal(model(nodes), model(nodes))
    assert not torch.equal(model.train()(nodes), model(nodes))

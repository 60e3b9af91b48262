"""DCCF against a dense reference implementation of the paper's formulas, in float64."""

import numpy as np
import pytest
import torch

from models import stored_names
from models.ops.graph import build_binary_matrix, build_bipartite_adjacency
from models.papers.dccf import DCCF, DCCFConfig
from tests.support.synthetic_data import make_dataset, make_histories

USER_COUNT = 14
ITEM_COUNT = 11
NODE_COUNT = USER_COUNT + ITEM_COUNT
_rng = np.random.default_rng(3)
HISTORIES = [
    _rng.choice(ITEM_COUNT, _rng.integers(1, 6), replace=False).tolist() for _ in range(USER_COUNT)
]
SMALL_MODEL_SETTINGS = {"width": 6, "clusters": 3, "neighbours": 4}
VARIANTS = {
    "paper": dict(DCCF.paper_settings),
    "low threshold": {**DCCF.paper_settings, "threshold": 0.071},
    "relative": {"select": "relative", "threshold": 0.43, "beam": 0},
    "all multi-hop neighbours": {"top": 99},
    "local only": {"top": 99, "global_channel": False},
    "one hop": {"orders": 1},
    "four hops": {"top": 99, "orders": 4},
    "linear map and activation": {"top": 99, "linear_map": True, "activation": True},
}


def build_model(device, histories=HISTORIES, **settings):
    torch.manual_seed(0)
    model = DCCF(DCCFConfig(**{**settings, **SMALL_MODEL_SETTINGS})).to(device)
    rng = np.random.default_rng(0)
    model.initialise_state(make_dataset(histories), rng)
    model.weights.data += 0.1 * torch.randn_like(model.weights)
    model.start_epoch(0, rng)
    model.refresh_serving_state()
    return model.eval()


def build_adjacency():
    adjacency = np.zeros((NODE_COUNT, NODE_COUNT))
    for user, history in enumerate(HISTORIES):
        adjacency[user, USER_COUNT + np.array(history)] = 1
    return adjacency + adjacency.T


def compute_degrees(matrix):
    return np.maximum(matrix.sum(1), 1)


def normalise_matrix(matrix):
    return matrix / np.sqrt(np.outer(compute_degrees(matrix), compute_degrees(matrix)))


def compute_walk_probabilities(adjacency, hop_count):
    return np.linalg.matrix_power(adjacency / compute_degrees(adjacency)[:, None], hop_count)


def compute_reference_q(adjacency, hop_count, config):
    probabilities = compute_walk_probabilities(adjacency, hop_count)
    if config.selection == "threshold":
        return 1.0 * (probabilities > config.threshold + 1e-9)
    probabilities[(adjacency + np.eye(NODE_COUNT)) > 0] = 0
    if config.selection == "relative":
        return 1.0 * (probabilities > config.threshold * probabilities.max(1, keepdims=True))
    return 1.0 * (probabilities > 0)


def compute_reference_h(x, adjacency, clusters, neighbour_count):
    features = np.hstack([x, normalise_matrix(adjacency) @ x])
    h = np.zeros_like(adjacency)
    for node in range(NODE_COUNT):
        neighbours = [
            other for other in np.flatnonzero(clusters == clusters[node]) if other != node
        ]
        neighbours.sort(key=lambda other: np.linalg.norm(features[node] - features[other]))
        h[node, neighbours[:neighbour_count]] = 1
    return h


def compute_reference_embeddings(model, x):
    config = model.config
    adjacency = build_adjacency()
    multi_hop = [
        compute_reference_q(adjacency, hop_count, config)
        for hop_count in range(2, config.hop_count + 1)
    ]
    local_channel = sum(map(normalise_matrix, [adjacency, *multi_hop])) / config.hop_count
    inputs = x
    aggregated = torch.tensor(local_channel) @ x
    if config.use_global_channel:
        clusters = model.tables[stored_names.NODE_CLUSTERS]
        h = compute_reference_h(x.detach().numpy(), adjacency, clusters, config.neighbour_count)
        inputs = inputs + x
        aggregated = aggregated + torch.tensor(normalise_matrix(h)) @ x
    if config.use_linear_map:
        aggregated = aggregated @ model.transform[0].weight.detach().cpu().double().T
    if config.use_activation:
        aggregated = torch.maximum(aggregated, 0.2 * aggregated)
    embeddings = inputs + aggregated
    return embeddings / embeddings.norm(dim=1, keepdim=True) if config.normalise else embeddings


def compute_reference_inputs(model):
    """Return a float64 copy of the weights of `model`, and X as a function of it."""
    weights = model.weights.detach().cpu().double().requires_grad_()
    user_inputs = weights[:USER_COUNT] * model.config.user_scale
    return weights, torch.cat([user_inputs, weights[USER_COUNT:]])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("nodes", [list(range(NODE_COUNT)), [20, 3]], ids=["all", "subset"])
def test_output_and_gradient_match_reference(device, variant, nodes):
    model = build_model(device, **VARIANTS[variant])
    weights, x = compute_reference_inputs(model)
    actual = model(torch.tensor(nodes, device=device))
    expected = compute_reference_embeddings(model, x)[nodes]
    assert_close(actual, expected)
    for embeddings in (actual, expected):
        (embeddings**3).sum().backward()
    assert_close(model.weights.grad, weights.grad)


@pytest.mark.parametrize("settings", [{"top": 3, "beam": 4}, *VARIANTS.values()])
@torch.no_grad()
def test_fold_in_of_unchanged_history_reproduces_trained_vector(device, settings):
    model = build_model(device, **settings)
    vectors = model.fold_in(make_histories(*HISTORIES, users=list(range(USER_COUNT))))
    torch.testing.assert_close(vectors, model.user_vectors)


@torch.no_grad()
def test_unknown_user_has_no_embedding_or_cluster(device):
    model = build_model(device, top=99)
    adjacency = build_adjacency()
    is_adjacent = np.isin(np.arange(NODE_COUNT), np.array([2, 7]) + USER_COUNT)
    row = is_adjacent / np.sqrt(2 * compute_degrees(adjacency))
    walk = is_adjacent / 2
    for hop_count in (2, 3):
        walk = walk @ compute_walk_probabilities(adjacency, 1)
        is_reached = (walk > 0) & ~is_adjacent
        degrees = compute_degrees(compute_reference_q(adjacency, hop_count, model.config))
        row = row + is_reached / np.sqrt(is_reached.sum() * degrees)
    _, x = compute_reference_inputs(model)
    expected = torch.tensor(row) @ x
    assert_close(model.encode_histories(make_histories([2, 7, 2]))[0], expected / expected.norm())


def find_multi_hop_neighbours(model, histories):
    user_items = build_binary_matrix(make_histories(*histories), model.item_vectors.shape[1])
    adjacency = build_bipartite_adjacency(user_items)
    return list(model._iterate_multi_hop_neighbours(adjacency, np.arange(adjacency.shape[0])))


def test_paper_threshold_selects_almost_no_neighbours(device):
    histories = [[0, 1], [1, 2]]  # nodes: users 0 and 1, then items 0, 1 and 2
    model = build_model(device, histories, **DCCF.paper_settings)
    q2, q3 = find_multi_hop_neighbours(model, histories)
    assert np.argwhere(q2.toarray()).tolist() == [[0, 0], [1, 1]]
    assert np.argwhere(q3.toarray()).tolist() == [[2, 0], [4, 1]]


def test_default_selects_most_probable_nonadjacent_nodes(device):
    adjacency = build_adjacency()
    model = build_model(device, top=3)
    for hop_count, q in enumerate(find_multi_hop_neighbours(model, HISTORIES), 2):
        probabilities = compute_walk_probabilities(adjacency, hop_count)
        probabilities[(adjacency + np.eye(NODE_COUNT)) > 0] = 0
        selected = np.sort(probabilities * (q.toarray() > 0))[:, -4:]
        np.testing.assert_allclose(selected[:, 1:], np.sort(probabilities)[:, -3:], atol=1e-6)
        assert not selected[:, 0].any()


def test_global_neighbours_are_in_the_same_cluster(device):
    model = build_model(device)
    clusters = model.tables[stored_names.NODE_CLUSTERS]
    nodes = np.arange(NODE_COUNT)
    h = model._find_global_neighbours(nodes, clusters, model.cluster_features).toarray()
    rows, columns = np.nonzero(h)
    assert len(set(clusters)) > 1
    assert (clusters[rows] == clusters[columns]).all()
    assert (rows != columns).all()
    assert h.sum(1).tolist() == np.minimum(np.bincount(clusters)[clusters] - 1, 4).tolist()


def test_bpr_loss_pairs_each_positive_with_an_unobserved_item(device):
    # Each user has exactly one unobserved item.
    model = build_model(device, [[0, 1], [1, 2]], **DCCF.paper_settings)
    scores = (model.user_vectors @ model.item_vectors).cpu().double()
    margins = torch.cat([scores[0, [0, 1]] - scores[0, 2], scores[1, [1, 2]] - scores[1, 0]])
    loss = model.compute_loss(np.arange(4), np.random.default_rng(0))
    assert_close(loss, -margins.sigmoid().log().mean())


def test_softmax_loss_matches_reference(device):
    model = build_model(device, temperature=0.2, popularity_exponent=0)
    exponentials = ((model.user_vectors @ model.item_vectors).cpu().double() / 0.2).exp()
    probabilities = [
        exponentials[user, item] / (exponentials[user, item] + exponentials[user].sum())
        for user, items in enumerate(HISTORIES)
        for item in items
    ]
    loss = model.compute_loss(np.arange(len(probabilities)), np.random.default_rng(0))
    assert_close(loss, -torch.stack(probabilities).log().mean())


def test_item_vectors_are_scaled_by_degree(device):
    model = build_model(device, top=99, popularity_exponent=0.5)
    degrees = compute_degrees(build_adjacency())[USER_COUNT:]
    _, x = compute_reference_inputs(model)
    embeddings = compute_reference_embeddings(model, x)[USER_COUNT:]
    assert_close(model.item_vectors, embeddings.T * torch.tensor(np.sqrt(degrees / degrees.max())))

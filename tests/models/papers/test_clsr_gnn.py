"""CLSR-GNN against a dense reference implementation of one session at a time, in float64."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

from models.papers.clsr_gnn import CLSRGNN, CLSRConfig, average_neighbours, denoise_weights
from tests.support.synthetic_data import make_dataset, make_histories

SESSIONS = [[1, 2, 3, 2, 4], [5], [0, 0, 6], [3, 1, 3, 1, 3, 2, 6, 5]]
VARIANTS = {
    "default": {},
    "paper": dict(CLSRGNN.paper_settings),
    "two steps, a high threshold": {"steps": 2, "threshold": 0.9},
    "no graph": {"steps": 0},
}


def build_model(device, **settings):
    torch.manual_seed(0)
    model = CLSRGNN(CLSRConfig(**{**settings, "width": 5})).to(device)
    model.initialise_state(make_dataset(SESSIONS), np.random.default_rng(0))
    for parameter in model.parameters():
        parameter.data.normal_()
    model.attention.weight.data *= 5  # uneven attention, so that denoising drops some clicks
    model.refresh_serving_state()
    return model.eval()


def compute_reference_views(model, clicks):
    """Return the item scores, the full view and the denoised view of the session `clicks`."""
    config = model.config
    weights = {name: value.cpu().double().numpy() for name, value in model.state_dict().items()}

    def apply_linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def normalise_rows(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True) if config.normalise else x

    def compute_gru_terms(suffix, x):
        terms = x @ weights[f"update.weight_{suffix}"].T + weights[f"update.bias_{suffix}"]
        return np.split(terms, 3, axis=1)

    nodes = list(dict.fromkeys(clicks))
    edges = np.zeros((len(nodes), len(nodes)))
    for source, target in pairwise(clicks):
        edges[nodes.index(source), nodes.index(target)] += 1
    m_out = edges / np.maximum(edges.sum(1, keepdims=True), 1)
    m_in = edges.T / np.maximum(edges.T.sum(1, keepdims=True), 1)
    h = normalise_rows(weights["items"][nodes])
    for _ in range(config.propagation_steps):
        messages = [apply_linear("incoming", m_in @ h), apply_linear("outgoing", m_out @ h)]
        r_input, z_input, n_input = compute_gru_terms("ih", np.hstack(messages))
        r_hidden, z_hidden, n_hidden = compute_gru_terms("hh", h)
        z = expit(z_input + z_hidden)
        h = (1 - z) * np.tanh(n_input + expit(r_input + r_hidden) * n_hidden) + z * h
    h = h[[nodes.index(click) for click in clicks]]
    hidden = expit(apply_linear("attention_query", h[-1]) + apply_linear("attention_key", h))
    position_bias = config.use_position_bias * weights["position_bias"][: len(h)][::-1]
    attention = softmax(apply_linear("attention", hidden)[:, 0] + position_bias)
    denoised = np.where(attention > config.denoising_threshold * attention.mean(), attention, 0) @ h
    gate = expit(apply_linear("gate", np.append(denoised, h[-1])))
    session = normalise_rows(gate * denoised + (1 - gate) * h[-1])
    return session @ normalise_rows(weights["items"]).T, attention @ h, denoised


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_ragged_batch_matches_reference(device, variant):
    model = build_model(device, **VARIANTS[variant])
    views = model(make_histories(*SESSIONS))
    outputs = (model.compute_scores(views.session), views.full, views.denoised)
    references = zip(*(compute_reference_views(model, clicks) for clicks in SESSIONS), strict=True)
    for actual, expected in zip(outputs, references, strict=True):
        np.testing.assert_allclose(actual.cpu(), expected, atol=1e-4)
    assert not torch.allclose(views.full, views.denoised)


def test_paper_loss_is_cross_entropy_plus_contrastive_loss(device):
    model = build_model(device, **CLSRGNN.paper_settings)
    prefixes = [clicks[:length] for clicks in SESSIONS for length in range(1, len(clicks))]
    targets = [item for clicks in SESSIONS for item in clicks[1:]]
    references = [compute_reference_views(model, prefix) for prefix in prefixes]
    scores, full, denoised = map(np.array, zip(*references, strict=True))
    cross_entropy = -log_softmax(scores, axis=1)[range(len(targets)), targets].mean()
    rng = np.random.default_rng(1)
    shuffled = full[rng.permutation(len(targets))][:, rng.permutation(5)]
    contrastive = -np.log(expit((full * denoised).sum(1)) * expit(-(shuffled * denoised).sum(1)))

    loss = model.compute_loss(model.start_epoch(0, rng), np.random.default_rng(1))
    assert loss.item() == pytest.approx(cross_entropy + 0.001 * 100 * contrastive.mean(), rel=1e-4)


def test_edge_weights_are_normalised_by_node_degree():
    # The edges of the clicks 1, 2, 3, 2, 4.
    source = torch.tensor([1, 2, 3, 2])
    target = torch.tensor([2, 3, 2, 4])
    assert average_neighbours(torch.eye(5), source, target)[2].tolist() == [0, 0, 0, 0.5, 0.5]
    assert average_neighbours(torch.eye(5), target, source)[2].tolist() == [0, 0.5, 0, 0.5, 0]


def test_denoising_zeroes_weights_without_renormalising():
    weights = torch.tensor([0.6, 0.3, 0.1])
    lengths = torch.tensor([3, 3, 3])
    assert denoise_weights(weights, lengths, 0.5).tolist() == pytest.approx([0.6, 0.3, 0])
    assert torch.equal(denoise_weights(weights, lengths, 0), weights)


@torch.no_grad()
def test_session_is_truncated_to_max_length(device):
    model = build_model(device, max_length=3)
    encoded = model.encode_histories(make_histories([6, 5, 1, 2, 3], [1, 2, 3]))
    torch.testing.assert_close(encoded[0], encoded[1])


def test_long_session_is_subsampled():
    model = CLSRGNN(CLSRConfig())
    rng = np.random.default_rng(0)
    model.initialise_state(make_dataset([[0, 1, 2], [0, 1] * 5000]), rng)
    examples = model.start_epoch(0, rng)
    assert examples[:2].tolist() == [1, 2]
    assert 5 < len(examples) < 40

"""TWD-GNN against a reference implementation of its formulas, as loops in float64."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from models import stored_names
from models.base.rating_predictor import ACCEPT, DEFER, REJECT
from models.errors import TrainingSpecError
from models.papers.twd_gnn import TWDGNN, TWDConfig
from models.training_spec import plan_training
from tests.support.synthetic_data import make_dataset, make_histories

USER_COUNT = 24
ITEM_COUNT = 9
USERS = range(USER_COUNT)
ITEMS = range(ITEM_COUNT)
_rng = np.random.default_rng(5)
MATRIX = _rng.integers(1, 6, (USER_COUNT, ITEM_COUNT))  # of ratings, where 0 is unrated
MATRIX *= _rng.random(MATRIX.shape) < 0.5
MATRIX[:8] = np.where(MATRIX[:8], np.maximum(MATRIX[:8], 4), 0)
MATRIX[:, 0] = np.maximum(MATRIX[:, 0], 2)
RATINGS = [row[row > 0].tolist() for row in MATRIX]
GENRES = [["a"], ["a"], ["a", "b"], ["b"], ["b"], ["a"], ["b"], [], []]
DATASET = make_dataset(
    [np.flatnonzero(row).tolist() for row in MATRIX],
    RATINGS,
    user_attributes=[{"age": user % 3} for user in USERS],
    item_attributes=[{"genres": genres} for genres in GENRES],
)
ITEMS_BY_GENRE = [
    [item for item in ITEMS if genre in (GENRES[item] or ["other"])]
    for genre in ("a", "b", "other")
]
ALL_PAIRS = make_histories(*[ITEMS] * USER_COUNT)


def build_model(device, **settings):
    torch.manual_seed(0)
    config = TWDConfig(**{"similarity": 0.71, **settings, "width": 5, "hidden": 3})
    model = TWDGNN(config).to(device).eval().requires_grad_(False)
    model.initialise_state(DATASET, np.random.default_rng(0))
    for encoder in (model.users, model.items):
        encoder.messages *= 30
    model.refresh_serving_state()
    return model


def compute_cosine(user, other_user, items):
    a = MATRIX[user, items]
    b = MATRIX[other_user, items]
    return a @ b / np.sqrt((a @ a) * (b @ b)) if a.any() and b.any() else 0


def compute_label(user, items):
    ratings = MATRIX[user, items]
    positive_fraction = np.mean(ratings[ratings > 0] >= 4)
    if positive_fraction >= 0.6:
        return "positive"
    return "uncertain" if positive_fraction >= 0.4 else "negative"


def compute_region(user, item, config):
    fractions = []
    for items in ITEMS_BY_GENRE:
        if item not in items or not MATRIX[user, items].any():
            continue
        neighbours = [
            other for other in USERS if compute_cosine(user, other, items) >= config.min_similarity
        ]
        target = compute_label(user, items) if config.target_label == "own" else "positive"
        fractions.append(np.mean([compute_label(other, items) == target for other in neighbours]))
    probability = round(np.mean(fractions), 6) if fractions else 0.5
    if probability >= 0.8:
        return ACCEPT
    return REJECT if probability <= 0.4 else DEFER


def compute_regions(config):
    return np.array([[compute_region(user, item, config) for item in ITEMS] for user in USERS])


def compute_neighbour_mean(user, item, config):
    weights = np.zeros(USER_COUNT)
    for items in (items for items in ITEMS_BY_GENRE if item in items):
        for other_user in set(np.flatnonzero(MATRIX[:, item])) - {user}:
            cosine = compute_cosine(user, other_user, items)
            weights[other_user] += cosine * (cosine >= config.min_similarity)
    return weights @ MATRIX[:, item] / weights.sum() if weights.any() else np.mean(RATINGS[user])


def compute_rating_probabilities(model, input_matrix, gates):
    """Return p(r | u, i) from a loop over the edges of `input_matrix`."""
    config = model.config
    weights = {name: value.cpu().double().numpy() for name, value in model.state_dict().items()}

    def encode_node(encoder, ratings, attributes, gate):
        def get_weight(name):
            return weights[f"{encoder}.{name}"]

        h = np.zeros((5, 3))
        for sender in np.flatnonzero(ratings):
            messages = get_weight("messages")[sender]
            level = ratings[sender] - 1
            message = (
                messages[: level + 1].sum(0) if config.use_ordinal_weights else messages[level]
            )
            h[level] += message / (np.count_nonzero(ratings) + config.degree_shrinkage)
        embedded = get_weight("attribute_embedding.weight")[attributes].sum(0)
        activations = np.maximum(embedded + get_weight("attribute_embedding.bias"), 0)
        projected = get_weight("attribute_projection.weight") @ (gate * activations)
        projected += get_weight("attribute_projection.bias")
        return np.maximum(h, 0).ravel() @ get_weight("dense") + projected

    z_users = [
        encode_node("users", input_matrix[user], DATASET.user_attributes[user], gates[user])
        for user in USERS
    ]
    z_items = [
        encode_node("items", input_matrix[:, item], DATASET.item_attributes[item], 1)
        for item in ITEMS
    ]
    bases = np.split(weights["bases"], config.basis_count, axis=1)
    decoders = np.einsum("sr,sab->rab", weights["basis_weights"], bases)
    return softmax(np.einsum("ua,rab,ib->uir", z_users, decoders, z_items), axis=2)


def test_paper_costs_give_paper_thresholds():
    config = TWDConfig()
    assert (config.alpha, config.beta) == pytest.approx((0.8, 0.4))
    probabilities = np.array([0.8, 2 / 3, 0.4, np.nan], dtype=np.float32)
    assert config.select_decisions(probabilities).tolist() == [ACCEPT, DEFER, REJECT, DEFER]
    with pytest.raises(TrainingSpecError, match=r"defer_liked=44.* deferring would never"):
        plan_training("twd-gnn", None, {"defer_liked": 44}, {})


@pytest.mark.parametrize("target_label", ["likes", "own"])
def test_partition_matches_reference(target_label, device):
    model = build_model(device, target_label=target_label, decision_source="neighbours")
    expected = compute_regions(model.config).ravel().tolist()
    assert set(expected) == {ACCEPT, DEFER, REJECT}
    assert model.predict_ratings(DATASET.group_by_user(), ALL_PAIRS).decisions.tolist() == expected


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "off"}, dict(TWDGNN.paper_settings), {"mode": "neighbours"}], ids=str
)
def test_predictions_match_reference(settings, device):
    model = build_model(device, **settings)
    config = model.config
    is_deferred = compute_regions(config) == DEFER
    fractions = (is_deferred & (MATRIX > 0)).sum(1) / (MATRIX > 0).sum(1)
    gates = {"gate": fractions, "off": np.ones(USER_COUNT)}.get(config.mode, fractions > 0)
    input_matrix = MATRIX * is_deferred if config.mode == "literal" else MATRIX
    probabilities = compute_rating_probabilities(model, input_matrix, gates)
    expected = probabilities @ np.arange(1, 6)
    if config.mode in ("literal", "neighbours"):
        means = [[compute_neighbour_mean(user, item, config) for item in ITEMS] for user in USERS]
        expected = np.where(is_deferred & (config.mode == "literal"), expected, means)
    predicted = model.predict_ratings(DATASET.group_by_user(), ALL_PAIRS)
    np.testing.assert_allclose(predicted.values, expected.ravel(), atol=1e-4)
    if config.mode == "gate":
        expected_decisions = config.select_decisions(probabilities[..., 3:].sum(2))
        assert predicted.decisions.tolist() == expected_decisions.ravel().tolist()


def test_fold_in_of_unchanged_ratings_reproduces_trained_vector(device):
    model = build_model(device)
    expected = model.encode_histories(DATASET.group_by_user())
    model.tables["fingerprints"] += 1
    model.tables[stored_names.GENRE_PROBABILITIES][:] = 0.5
    torch.testing.assert_close(model.encode_histories(DATASET.group_by_user()), expected)

"""Item-kNN against closed-form cosines."""

import numpy as np
import pytest

from models.baselines.item_knn import ItemKNN, ItemKNNConfig
from tests.support.synthetic_data import make_dataset, make_histories

COSINE_0_1 = 2 / np.sqrt(6)
COSINE_0_2 = 1 / np.sqrt(3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1 + COSINE_0_1, 1 + COSINE_0_1, COSINE_0_2]),
        ({"latest": 1}, [1, COSINE_0_1, COSINE_0_2]),
        ({"latest": 1, "itself": False, "neighbours": 1}, [0, COSINE_0_1, 0]),
    ],
)
def test_scores_are_sums_of_cosines(settings, expected, device):
    model = ItemKNN(ItemKNNConfig(**settings)).to(device)
    model.initialise_state(make_dataset([[0, 1], [0, 1, 1], [0, 2]]), None)
    scores = model.compute_scores(model.encode_histories(make_histories([1, 0])))
    np.testing.assert_allclose(scores.cpu(), [expected], rtol=1e-6)

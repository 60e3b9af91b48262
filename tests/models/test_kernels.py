"""Top-k selection, the truncated SVD and history fingerprints, against reference results."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from models.ops.sparse import SparseMatrix, compute_singular_vectors
from models.ops.topk import select_top_columns
from tests.support.synthetic_data import make_histories


@pytest.mark.parametrize(
    ("column_count", "k"), [(5, 9), (100, 10), (4096, 10), (5003, 10), (5003, 1000)]
)
@pytest.mark.parametrize("max_score", [3, 10**6])
def test_top_columns_equal_a_stable_sort(device, column_count, k, max_score):
    rng = np.random.default_rng(0)
    scores = rng.integers(-max_score, max_score, (6, column_count)).astype(np.float32)
    scores[0, 3:] = -np.inf
    scores[1, -1] = 1e7  # The maximum is in the partial last block.
    scores[2] = -np.abs(scores[2]) - 1
    columns = select_top_columns(torch.tensor(scores, device=device), k)
    assert columns.tolist() == np.argsort(-scores, kind="stable")[:, :k].tolist()


def test_singular_vectors_give_the_optimal_low_rank_approximation(device):
    dense = 1.0 * (np.random.default_rng(0).random((40, 30)) < 0.3)
    torch.manual_seed(0)
    left, right = compute_singular_vectors(SparseMatrix(csr_array(dense), device), 12)
    exact = np.linalg.svd(dense)
    expected = exact.U[:, :12] * exact.S[:12] @ exact.Vh[:12]
    np.testing.assert_allclose((left @ right.T).cpu(), expected, atol=1e-3)


def test_fingerprint_depends_only_on_the_set_of_items():
    histories = make_histories([1, 4], [4, 1, 4], [2, 3], [], [0])
    original, reordered, equal_sum, empty, single = histories.compute_fingerprints()
    assert original == reordered
    assert len({original, equal_sum, empty, single}) == 4

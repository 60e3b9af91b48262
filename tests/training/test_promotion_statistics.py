"""The statistical tests of the promotion check."""

import numpy as np
import pytest

from training.evaluation.holdout import HoldoutScore
from training.evaluation.metrics import Metrics
from training.promotion.check import has_collapsed, is_significantly_worse


def is_rejected(gains, actors):
    """Return whether a model with these per-case `gains` over its reference is rejected."""
    model, reference = (Metrics({}, scores, "", actors) for scores in (gains, 0 * gains))
    return is_significantly_worse(model, reference)


def test_one_actor_with_many_cases_can_neither_reject_nor_save_a_model():
    noise = np.random.default_rng(0).normal(0, 0.1, 100)
    actors = np.append(np.arange(100), np.full(300, 100))
    assert not is_rejected(np.append(noise, np.full(300, -1)), actors)
    assert is_rejected(np.append(noise - 0.1, np.full(300, 1)), actors)


@pytest.mark.parametrize("outlier", [-100, 100])
def test_one_extreme_error_does_not_hide_a_loss(outlier):
    gains = np.random.default_rng(0).normal(-0.1, 0.1, 100)
    assert is_rejected(np.append(gains, outlier), np.arange(101))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (HoldoutScore(0.10, 0.01, 0.06), True),
        (HoldoutScore(0.00, 0.00, 0.00), True),
        (HoldoutScore(0.10, 0.01, 0.01), False),
        (HoldoutScore(0.40, 0.01, 0.35), False),
        (HoldoutScore(0.10, 0.20, 0.06), False),
    ],
    ids=["noise", "no hits", "larger catalogue", "one dominant item", "within the standard error"],
)
def test_collapse_needs_a_significant_fall_in_both_score_and_lift(current, expected):
    assert has_collapsed(current, HoldoutScore(0.5, 0.02, 0.1)) == expected

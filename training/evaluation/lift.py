"""The relative gain in hits of one method over baselines on the same users, with an interval."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from domain.arrays import IntArray

Outcome = Literal["better", "worse", "no_clear_difference", "too_little_data"]

MIN_USER_COUNT = 50
MIN_USERS_WITH_HITS = 20
# Two definitions of popularity differ by about this much, which enough users make significant.
LIFT_MARGIN = 0.02
_BOOTSTRAP_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Lift:
    """A `lift` of 0.2 is 20% more hits than the baseline. `low` to `high` is a 95% interval."""

    outcome: Outcome
    lift: float | None = None  # None if the baseline has no hits, or with too little data
    low: float | None = None
    high: float | None = None


def compute_lift(hits: IntArray, baseline_hits: IntArray) -> Lift:
    """Compare `hits` [users] with the best row of `baseline_hits` [baselines, users].

    The interval is a Bayesian bootstrap over users, which reselects the baseline in each sample.
    """
    user_hits = np.vstack([hits, baseline_hits]).T
    if len(user_hits) < MIN_USER_COUNT or user_hits.any(1).sum() < MIN_USERS_WITH_HITS:
        return Lift("too_little_data")
    # One pseudo-user for each side, so that a method without hits still has some variance.
    is_model = np.arange(user_hits.shape[1]) == 0
    patterns, counts = np.unique(
        np.vstack([user_hits, is_model, ~is_model]), axis=0, return_counts=True
    )
    rng = np.random.default_rng(0)
    totals = np.array(
        [rng.standard_gamma(counts) @ patterns for _ in range(_BOOTSTRAP_SAMPLE_COUNT)]
    )
    low, high = np.quantile(totals[:, 0] / totals[:, 1:].max(1) - 1, [0.025, 0.975]).tolist()
    baseline_total = baseline_hits.sum(1).max()
    lift = float(hits.sum() / baseline_total - 1) if baseline_total else None
    if low > LIFT_MARGIN:
        return Lift("better", lift, low, high)
    return Lift("worse" if high < -LIFT_MARGIN else "no_clear_difference", lift, low, high)

"""Anytime-valid confidence intervals: repeated checks do not increase the false positive rate.

They are the normal mixture confidence sequences of Robbins (1970), with an estimated variance.
"""

import math
import operator
from collections.abc import Sequence

from storage.repositories.experiments import MetricSums

_SIGNIFICANCE_LEVEL = 0.05
_MISMATCH_SIGNIFICANCE_LEVEL = 0.001
_EFFECT_SIZE = 0.05  # in standard deviations: the difference that is detected with the least data
# With smaller samples, the distribution of a mean is far from normal.
_MIN_USER_COUNT = 100
_MIN_NONZERO_COUNT = 10

Interval = tuple[float, float]


def compute_mean(sums: MetricSums) -> float:
    return sums.total / max(sums.users, 1)


def compute_mean_interval(sums: MetricSums) -> Interval | None:
    """Return None if the sample in `sums` is too small."""
    if sums.users < _MIN_USER_COUNT or sums.nonzero_count < _MIN_NONZERO_COUNT:
        return None
    variance = _compute_variance(sums)
    squared_error = variance / sums.users
    return _compute_interval(compute_mean(sums), squared_error, variance, _SIGNIFICANCE_LEVEL)


def compute_difference_interval(
    arm: MetricSums, control: MetricSums, comparison_count: int
) -> Interval | None:
    """Bound the mean of `arm` minus that of `control`, with a Bonferroni correction."""
    if min(arm.users, control.users) < _MIN_USER_COUNT:
        return None
    if arm.nonzero_count + control.nonzero_count < 2 * _MIN_NONZERO_COUNT:
        return None
    pooled_sums = MetricSums._make(map(operator.add, arm, control, strict=True))
    pooled_variance = _compute_variance(pooled_sums)
    # The variance of an arm whose rare large orders have not occurred yet is underestimated.
    squared_error = sum(
        max(_compute_variance(sums), pooled_variance) / sums.users for sums in (arm, control)
    )
    difference = compute_mean(arm) - compute_mean(control)
    significance_level = _SIGNIFICANCE_LEVEL / comparison_count
    return _compute_interval(difference, squared_error, pooled_variance, significance_level)


def has_sample_ratio_mismatch(user_counts: Sequence[int], weights: Sequence[float]) -> bool:
    """Return whether the arms' `user_counts` differ significantly from their `weights`."""
    total_count = sum(user_counts)
    significance_level = _MISMATCH_SIGNIFICANCE_LEVEL / len(user_counts)
    for user_count, weight in zip(user_counts, weights, strict=True):
        expected_share = weight / sum(weights)
        if total_count * min(expected_share, 1 - expected_share) < _MIN_NONZERO_COUNT:
            continue
        variance = expected_share * (1 - expected_share)
        low, high = _compute_interval(
            user_count / total_count, variance / total_count, variance, significance_level
        )
        if not low <= expected_share <= high:
            return True
    return False


def _compute_variance(sums: MetricSums) -> float:
    return max(sums.sum_of_squares / sums.users - compute_mean(sums) ** 2, 0)


def _compute_interval(
    estimate: float, squared_error: float, variance: float, significance_level: float
) -> Interval:
    """Bound `estimate`, given its squared standard error and the `variance` of one observation."""
    if not variance:
        return estimate, estimate
    mixture_variance = _EFFECT_SIZE**2 * variance
    inflation = 1 + squared_error / mixture_variance
    ratio = 1 + mixture_variance / squared_error
    radius = math.sqrt(squared_error * inflation * math.log(ratio / significance_level**2))
    return estimate - radius, estimate + radius

"""Computes each arm's metric estimates from its sums, and selects the winner."""

from collections import defaultdict
from collections.abc import Mapping
from typing import get_args

from pydantic import BaseModel, Field

from app.experiments import intervals
from app.experiments.design import Design, Metric
from app.experiments.intervals import Interval
from storage.repositories.experiments import MetricSums

_MISMATCH_WARNING = (
    "Sample ratio mismatch: the arms' user counts do not match their weights, so the results are "
    "unreliable. Check for an arm whose requests fail, or whose model does not load."
)


class MetricEstimate(BaseModel, title="Figure"):
    value: float = Field(description="The mean over the arm's users.")
    interval: Interval | None = Field(description="Null while the sample is too small.")
    difference: float | None = Field(description="The value minus the control's.")
    difference_interval: Interval | None


class ArmResult(BaseModel):
    name: str
    users: int
    lists: int
    click_through: MetricEstimate
    conversion: MetricEstimate
    revenue: MetricEstimate


class Results(BaseModel):
    verdict: str
    winner: str | None
    warning: str | None
    arms: list[ArmResult]


def compute_results(design: Design, sums_by_arm: Mapping[str, Mapping[str, MetricSums]]) -> Results:
    """Compare the arms of `design`. `sums_by_arm` is keyed by arm name, then by metric."""
    arm_sums = [defaultdict(MetricSums, sums_by_arm.get(arm.name, {})) for arm in design.arms]
    control_sums = arm_sums[0]
    comparison_count = len(arm_sums) - 1
    arms = []
    for arm, sums in zip(design.arms, arm_sums, strict=True):
        estimates = {
            metric: _estimate_metric(
                sums[metric],
                None if sums is control_sums else control_sums[metric],
                comparison_count,
            )
            for metric in get_args(Metric)
        }
        lists = sums["lists"]
        arms.append(
            ArmResult(name=arm.name, users=lists.users, lists=int(lists.total), **estimates)
        )
    weights = [arm.weight for arm in design.arms]
    if intervals.has_sample_ratio_mismatch([result.users for result in arms], weights):
        return Results(verdict="No verdict.", winner=None, warning=_MISMATCH_WARNING, arms=arms)
    winner, verdict = _select_winner(arms, design.metric)
    return Results(verdict=verdict, winner=winner, warning=None, arms=arms)


def _estimate_metric(
    sums: MetricSums, control_sums: MetricSums | None, comparison_count: int
) -> MetricEstimate:
    """`control_sums` is None for the control arm itself."""
    mean = intervals.compute_mean(sums)
    difference = None
    difference_interval = None
    if control_sums is not None:
        difference = mean - intervals.compute_mean(control_sums)
        difference_interval = intervals.compute_difference_interval(
            sums, control_sums, comparison_count
        )
    return MetricEstimate(
        value=mean,
        interval=intervals.compute_mean_interval(sums),
        difference=difference,
        difference_interval=difference_interval,
    )


def _select_winner(arms: list[ArmResult], metric: Metric) -> tuple[str | None, str]:
    """Return the name of the arm that wins on `metric`, if any, and a one-sentence conclusion."""
    control, *treatments = arms
    label = metric.replace("_", "-")
    estimates: dict[str, MetricEstimate] = {arm.name: getattr(arm, metric) for arm in treatments}
    bounds = {
        name: interval
        for name, estimate in estimates.items()
        if (interval := estimate.difference_interval)
    }
    if better_arms := [name for name, (low, _) in bounds.items() if low > 0]:
        winner = max(better_arms, key=lambda name: estimates[name].value)
        return winner, f"{winner} beats {control.name} on {label}."
    if len(bounds) < len(treatments):
        return None, "Too early to tell: there are too few users, or too few of them have acted."
    if all(high < 0 for _, high in bounds.values()):
        return control.name, f"{control.name} beats {' and '.join(bounds)} on {label}."
    return None, f"No difference in {label} has been shown so far."

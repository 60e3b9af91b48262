"""Formats training results, for `nextpick train` and `nextpick evaluate`."""

from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from app.admin.models import ModelVersion


def format_training_result(version: ModelVersion, trained_tasks: Container[str]) -> Iterator[str]:
    """Yield lines with the holdout metrics of `trained_tasks` and the status of `version`."""
    for task, pipeline in version.pipelines.items():
        if task in trained_tasks and task not in version.left_out:
            yield from _format_holdout(task, pipeline["model"], pipeline["metrics"])
    for task, reason in version.left_out.items():
        yield f"{task}: no new model, since {reason}"
    if version.active:
        yield f"Version {version.version} is live."
        return
    status = f"held: {version.held_because}" if version.held_because else "stored"
    yield f"Version {version.version} is {status}."
    yield f"To activate it: nextpick models activate {version.version}"


def _format_holdout(task: str, model_name: str, holdout: Mapping[str, Any] | None) -> Iterator[str]:
    if not holdout:
        yield f"{task}: {model_name}; too few events to measure its quality"
        return
    cutoff = "" if task == "predict" else f"top {holdout['k']}, "
    yield f"{task}: {cutoff}on {holdout['cases']:,} held-out cases"
    for method, metrics in holdout.items():
        if isinstance(metrics, dict):
            values = "  ".join(f"{name} {value:.3f}" for name, value in metrics.items())
            yield f"  {model_name if method == 'model' else method:<12} {values}"
    yield from format_signal_decisions(holdout)


def format_signal_decisions(holdout: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each signal selection decision in `holdout`, if it has any."""
    if "signals" not in holdout:
        return
    yield f"  signals, on a budget of {holdout['budget']} s:"
    for decision in holdout["signals"]:
        gain = "" if decision["gain"] is None else f"gain {decision['gain']:+.1%}"
        costs = f"{decision['seconds']} s a fit, about {decision['microseconds']} µs a request"
        if decision["verdict"] == "not tried":
            costs = f"expected to take {costs}"
        yield f"    {decision['signal']:<18} {decision['verdict']:<10} {gain:<12} {costs}"

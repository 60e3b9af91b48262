"""Summarises a backtest's outcome, as text and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from app.report.labels import (
    format_count,
    format_lift,
    format_percent,
    get_case_noun,
    get_method_labels,
)
from app.report.omissions import count_omissions
from domain.timestamps import to_datetime
from training.backtest import Backtest
from training.evaluation.lift import MIN_USER_COUNT, MIN_USERS_WITH_HITS


def format_headline(backtest: Backtest) -> str:
    baselines = [_format_baseline(backtest, name) for name in _get_decisive_baselines(backtest)]
    if backtest.outcome == "too_little_data":
        return "There is too little data to tell."
    if backtest.outcome == "worse":
        return f"Nextpick did worse than {' and '.join(baselines)}."
    if backtest.outcome == "no_clear_difference":
        return f"Nextpick was not clearly better than {' or '.join(baselines)}."
    caveat = "" if backtest.split.by_time else ", in a rough test"
    return f"Nextpick beat {' and '.join(baselines)}{caveat}."


def format_summary(backtest: Backtest) -> str:
    """Return a sentence on each baseline that decided the outcome, or on what data is missing."""
    if backtest.outcome != "too_little_data":
        baselines = _get_decisive_baselines(backtest)
        return " ".join(_format_comparison(backtest, name) for name in baselines)
    noun = get_case_noun(backtest.split)
    case_count = len(backtest.split.cases)
    if case_count < MIN_USER_COUNT:
        return (
            f"A fair test needs at least {MIN_USER_COUNT} {noun}s with an earlier pick to go by "
            f"and a later one to check against. This data has {case_count or 'none'}."
        )
    return (
        f"Of {format_count(case_count, noun)} tested, fewer than {MIN_USERS_WITH_HITS} picked "
        "anything from the lists being compared, so any difference could be luck."
    )


def build_json_summary(backtest: Backtest, import_counts: Mapping[str, int]) -> dict[str, Any]:
    """Return the output of `nextpick report --json`."""
    split = backtest.split
    return {
        "verdict": backtest.outcome,
        "task": split.task,
        "by_time": split.by_time,
        "cut_time": None if split.cut_time is None else to_datetime(split.cut_time).isoformat(),
        "k": split.k,
        "cases": len(split.cases),
        "left_out": count_omissions(split, import_counts),
        "precision": {
            name: float(result.is_hit.mean()) for name, result in backtest.results.items()
        },
        "against": {name: asdict(lift) for name, lift in backtest.lifts.items()},
    }


def _get_decisive_baselines(backtest: Backtest) -> list[str]:
    return [name for name, lift in backtest.lifts.items() if lift.outcome == backtest.outcome]


def _format_comparison(backtest: Backtest, baseline_name: str) -> str:
    lift = backtest.lifts[baseline_name]
    baseline = _format_baseline(backtest, baseline_name)
    if lift.lift is None or lift.low is None or lift.high is None:
        return f"It made good suggestions where {baseline} made none."
    interval = f"likely range {format_lift(lift.low)} to {format_lift(lift.high)}"
    if lift.outcome == "no_clear_difference":
        return f"Against {baseline} it is too close to call: {format_lift(lift.lift)} ({interval})."
    difference = f"{format_percent(abs(lift.lift))} {'more' if lift.lift > 0 else 'fewer'}"
    return f"It made {difference} good suggestions than {baseline} ({interval})."


def _format_baseline(backtest: Backtest, baseline_name: str) -> str:
    label = get_method_labels(backtest.split)[baseline_name].lower()
    return label if baseline_name == "bestsellers" else f"“{label}”"

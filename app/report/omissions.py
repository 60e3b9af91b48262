"""Counts and describes the rows, events and users that a backtest excluded."""

from collections.abc import Mapping

import numpy as np

from app.report.labels import format_count, get_case_noun
from domain.dataset import Dataset
from training.backtest import BacktestSplit


def count_subjects(data: Dataset, split: BacktestSplit) -> int:
    """Return the number of sessions if `split` tests sessions, or else of named users."""
    if split.task == "session":
        return len(np.unique(data.session))
    return int(np.sum(data.user_keys > 0))


def count_omissions(split: BacktestSplit, import_counts: Mapping[str, int]) -> dict[str, int]:
    """Return the `left_out` field of the JSON output."""
    guest_count = 0 if split.task == "session" else int(np.sum(split.test.user_keys < 0))
    return {
        "rejected_rows": import_counts["rejected"],
        "duplicate_rows": import_counts["duplicates"],
        "unused_events": import_counts["stored"] - len(split.train) - len(split.test),
        "guest_sessions": guest_count,
        "untestable": count_subjects(split.test, split) - split.eligible_user_count,
        "unsampled": split.eligible_user_count - len(split.cases),
    }


def describe_omissions(omissions: Mapping[str, int], split: BacktestSplit) -> list[str]:
    """Return a phrase for each count of `omissions` that is not zero."""
    test_case_noun = f"held-back {get_case_noun(split)}"
    untestable_reason = "with no earlier pick to go by or no later one to check"
    if split.task == "session":
        untestable_reason += ", or by someone whose first visit was tested"
    phrases = {
        "rejected_rows": ("row", "that could not be read"),
        "duplicate_rows": ("duplicate row", "of events that were counted once"),
        "unused_events": (
            "event",
            "dated in the future, spanning the cut, or over a visitor's limit",
        ),
        "guest_sessions": ("held-back guest", "(an order or visit that names no customer)"),
        "untestable": (test_case_noun, untestable_reason),
        "unsampled": (test_case_noun, "outside the random sample"),
    }
    return [
        f"{format_count(omissions[name], noun)} {reason}"
        for name, (noun, reason) in phrases.items()
        if omissions[name]
    ]

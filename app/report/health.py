"""Data quality checks, with advice for the shop owner."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from app.report.labels import format_count, format_percent, get_case_noun
from domain.arrays import get_first_occurrence_mask
from domain.dataset import Dataset
from domain.histories import NO_TIME
from training.backtest import BacktestSplit


class DataCheck(NamedTuple):
    is_passed: bool
    finding: str
    advice: str  # shown if the check failed


def run_data_checks(
    data: Dataset,
    split: BacktestSplit,
    product_names: Mapping[str, str],
    import_counts: Mapping[str, int],
) -> list[DataCheck]:
    """Return the results of all checks on `data`, the failed ones first."""
    checks = [
        *_check_rows(data, import_counts),
        *_check_users(data, split),
        *_check_products(data, split, product_names),
    ]
    return sorted(checks, key=lambda check: check.is_passed)


def _check_rows(data: Dataset, import_counts: Mapping[str, int]) -> Iterator[DataCheck]:
    rejected_count = import_counts["rejected"]
    yield DataCheck(
        not rejected_count,
        f"{rejected_count:,} of {format_count(import_counts['read'], 'row')} could not be read"
        if rejected_count
        else "Every row could be read",
        "They were left out. The command printed the first reasons.",
    )
    timestamped_share = float(np.mean(data.time != NO_TIME))
    yield DataCheck(
        timestamped_share > 0.95,
        f"{_format_quantifier(timestamped_share)} events have a date",
        "With dates, Nextpick learns what is selling now and what follows what.",
    )


def _check_users(data: Dataset, split: BacktestSplit) -> Iterator[DataCheck]:
    is_identified = data.user_keys > 0
    identified_share = float(is_identified[data.user].mean())
    yield DataCheck(
        identified_share > 0.8,
        f"{_format_quantifier(identified_share)} events name a customer",
        "Without a customer or cookie id, Nextpick cannot remember someone from visit to visit.",
    )
    if split.task != "session" and data.has_order:
        session_users = data.user[get_first_occurrence_mask(data.session)]
        session_counts = np.bincount(session_users, minlength=data.user_count)
        single_session_share = float(np.mean(session_counts[is_identified] == 1))
        yield DataCheck(
            single_session_share < 0.6,
            f"{_format_quantifier(single_session_share)} customers came only once",
            "One order says little about someone. Adding product views would give more to go by.",
        )
    if repeat_buyer_count := _count_repeat_buyers(data):
        customers = format_count(int(is_identified.sum()), "customer")
        yield DataCheck(True, f"{repeat_buyer_count:,} of {customers} came back to a product", "")
    max_user_share = np.bincount(data.user).max() / len(data)
    if data.user_count >= 100 and max_user_share > 0.05:
        yield DataCheck(
            False,
            f"One {get_case_noun(split)} accounts for {format_percent(max_user_share)} of events",
            "If that is a robot, a test account or a shared guest id, leave it out of the export.",
        )


def _count_repeat_buyers(data: Dataset) -> int:
    """Count the identified users who have positive feedback on one product in two sessions."""
    events = np.flatnonzero((data.strength > 0) & (data.user_keys[data.user] > 0))
    events = events[
        get_first_occurrence_mask(data.user[events], data.item[events], data.session[events])
    ]
    repeats = events[~get_first_occurrence_mask(data.user[events], data.item[events])]
    return len(np.unique(data.user[repeats]))


def _check_products(
    data: Dataset, split: BacktestSplit, product_names: Mapping[str, str]
) -> Iterator[DataCheck]:
    rare_share = float(np.mean(np.bincount(data.item) < 5))
    yield DataCheck(
        rare_share < 0.5,
        f"{_format_quantifier(rare_share)} products have fewer than five events",
        "Little can be learned about them. Export a longer period, or group sizes and colours.",
    )
    if len(split.cases):
        cold_share = float(np.mean(split.cases.targets.item >= split.train.item_count))
        yield DataCheck(
            cold_share < 0.2,
            f"{_format_quantifier(cold_share)} held-back picks were of brand-new products",
            "Nextpick could not know them in this test. Live, it retrains and catches up.",
        )
    named_share = sum(product in product_names for product in data.item_ids) / data.item_count
    yield DataCheck(
        named_share > 0.9,
        f"{_format_quantifier(named_share)} products have a name",
        "Those without one appear by id. Add --items with a file that has a name column.",
    )


def _format_quantifier(share: float) -> str:
    return {0.0: "No", 1.0: "All"}.get(share, f"{format_percent(share)} of")

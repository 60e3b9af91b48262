"""Computes the report's tables and charts, and renders its template."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from app.charts import render_bar_chart, render_column_chart
from app.report import labels
from app.report.health import run_data_checks
from app.report.omissions import count_omissions, count_subjects, describe_omissions
from app.report.samples import get_product_names, select_samples
from app.report.summary import format_headline, format_summary
from domain.dataset import Dataset
from domain.histories import NO_TIME
from domain.items import Item
from domain.timestamps import MICROSECONDS_PER_DAY
from training.backtest import Backtest, BacktestSplit
from training.evaluation.lift import LIFT_MARGIN, Lift

_MAX_CHART_COLUMNS = 30
_MIN_CHART_COLUMNS = 4
_HISTORY_SIZE_BINS = {"1": 1, "2 to 4": 2, "5 to 9": 5, "10 to 49": 10, "50 or more": 50}
_templates = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(render_bar_chart=render_bar_chart, labels=labels, lift_margin=LIFT_MARGIN)


class _GroupStats(NamedTuple):
    case_count: int
    min_history_size: int
    max_history_size: int
    lift: Lift


def render_report(
    backtest: Backtest,
    data: Dataset,
    items: Sequence[Item],
    file_names: Sequence[str],
    import_counts: Mapping[str, int],
) -> str:
    split = backtest.split
    timestamps = data.time[data.time != NO_TIME]
    group_stats = _compute_group_stats(backtest)
    return _templates.get_template("report.html").render(
        backtest=backtest,
        split=split,
        data=data,
        file_names=file_names,
        headline=format_headline(backtest),
        summary=format_summary(backtest),
        case_noun=labels.get_case_noun(split),
        method_labels=labels.get_method_labels(split),
        group_labels=labels.get_group_labels(split),
        subject_count=count_subjects(data, split),
        test_subject_count=count_subjects(split.test, split),
        omissions=describe_omissions(count_omissions(split, import_counts), split),
        period=[*map(labels.format_date, timestamps[[0, -1]])] if len(timestamps) else None,
        positive_types=[
            data.type_names[index] for index in np.unique(data.type[data.strength > 0])
        ],
        metrics=_compute_method_metrics(backtest),
        groups=group_stats,
        group_chart=_render_group_chart(backtest, group_stats),
        checks=run_data_checks(data, split, get_product_names(items), import_counts),
        activity_chart=_render_activity_chart(split),
        history_sizes=_compute_history_size_shares(data, split),
        samples=select_samples(backtest, items),
    )


def _compute_method_metrics(backtest: Backtest) -> dict[str, dict[str, float]]:
    """Return the metric values, by metric name and then by method label."""
    train = backtest.split.train
    positive_counts = np.bincount(train.item[train.strength > 0], minlength=train.item_count)
    top_decile = np.argsort(-positive_counts, kind="stable")[: math.ceil(train.item_count / 10)]
    method_labels = labels.get_method_labels(backtest.split)
    metrics = defaultdict[str, dict[str, float]](dict)
    for method, result in backtest.results.items():
        if method == "buy_again" and method not in backtest.baselines:
            continue
        listed_items = result.lists[result.lists >= 0]
        values = {
            "hits_per_100": 100 * result.hits.mean(),
            "hit_rate": result.is_hit.any(1).mean(),
            "coverage": np.isin(np.arange(train.item_count), listed_items).mean(),
            "popularity_bias": np.isin(listed_items, top_decile).sum() / max(len(listed_items), 1),
            "seconds": result.seconds,
        }
        for metric, value in values.items():
            metrics[metric][method_labels[method]] = float(value)
    if metrics:
        is_popular_target = np.isin(backtest.split.cases.targets.item, top_decile)
        metrics["popularity_bias"]["What they picked"] = float(is_popular_target.mean())
    return dict(metrics)


def _compute_group_stats(backtest: Backtest) -> dict[str, _GroupStats]:
    return {
        group: _GroupStats(
            case_count=int(is_member.sum()),
            min_history_size=int(backtest.split.history_sizes[is_member].min()),
            max_history_size=int(backtest.split.history_sizes[is_member].max()),
            lift=backtest.compute_lift(backtest.baselines, is_member),
        )
        for group, is_member in backtest.split.get_user_segments().items()
    }


def _render_group_chart(
    backtest: Backtest, group_stats: Mapping[str, _GroupStats]
) -> Markup | None:
    """Chart each method's best variant, for the groups in `group_stats` that have enough data."""
    groups = {
        group: is_member
        for group, is_member in backtest.split.get_user_segments().items()
        if group_stats[group].lift.outcome != "too_little_data"
    }
    if not groups:
        return None
    group_labels = labels.get_group_labels(backtest.split)
    method_labels = labels.get_method_labels(backtest.split)
    series = {
        method_labels[method]: [
            100 * float(backtest.results[method].variant_hits[:, is_member].mean(1).max())
            for is_member in groups.values()
        ]
        for method in ("auto", *backtest.baselines)
    }
    bar_labels = [group_labels[group] for group in groups]
    return render_bar_chart("Good suggestions by group", bar_labels, series, labels.format_amount)


def _render_activity_chart(split: BacktestSplit) -> Markup | None:
    """Chart the event counts of `split` over time, in bins of whole days."""
    if not split.by_time:
        return None
    train_days, test_days = (
        part.time[part.time != NO_TIME] // MICROSECONDS_PER_DAY
        for part in (split.train, split.test)
    )
    first_day = train_days[0]
    last_day = test_days[-1]
    bin_starts = np.arange(
        first_day, last_day + 1, (last_day - first_day) // _MAX_CHART_COLUMNS + 1
    )
    if len(bin_starts) < _MIN_CHART_COLUMNS:
        return None
    series = {
        name: np.histogram(days, [*bin_starts, last_day + 1])[0].tolist()
        for name, days in {"Learned from": train_days, "Held back": test_days}.items()
    }
    bin_labels = [labels.format_date(day * MICROSECONDS_PER_DAY) for day in bin_starts]
    return render_column_chart("Events over time", bin_labels, series)


def _compute_history_size_shares(data: Dataset, split: BacktestSplit) -> dict[str, float]:
    """Return the share of users, or of sessions, in each bin of distinct positive item counts."""
    is_session_task = split.task == "session"
    histories = data.group_by_session() if is_session_task else data.group_by_user()
    sizes = histories.select_positives().deduplicate_items().lengths
    if not is_session_task:
        sizes = sizes[data.user_keys > 0]
    counts, _ = np.histogram(sizes, [*_HISTORY_SIZE_BINS.values(), np.inf])
    return dict(zip(_HISTORY_SIZE_BINS, (counts / max(len(sizes), 1)).tolist(), strict=True))

"""The report's backtest: `auto` against simple baselines, on the held-out end of a log."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from domain.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    concatenate_ranges,
    encode_pairs,
    get_first_occurrence_mask,
)
from domain.dataset import Dataset
from domain.histories import NO_TIME, UNKNOWN_USER, Histories
from engine.pipeline import Pipeline
from engine.recommender import Recommender
from models.baselines.item_knn import ItemKNN, ItemKNNConfig
from models.baselines.popular import compute_popularity
from models.registry import Task
from models.training_spec import TrainingSpec
from training.evaluation.baselines import build_buy_again_lists, rank_by_recent_popularity
from training.evaluation.cases import Cases, build_point_in_time_cases, linearize_ties
from training.evaluation.final_split import is_split_by_time, split_test_data
from training.evaluation.lift import MIN_USER_COUNT, Lift, Outcome, compute_lift
from training.evaluation.tasks import TASKS, has_examples
from training.fit.pipeline_builder import build_pipeline
from training.fitting import Fitter, ProgressCallback

_MAX_LIST_LENGTH = 10
_MAX_CASE_COUNT = 20_000
_MIN_REPEAT_SHARE = 0.02  # of the targets; below it, "buy again" is not a baseline
_OUTCOMES_WORST_FIRST: tuple[Outcome, ...] = (
    "worse",
    "too_little_data",
    "no_clear_difference",
    "better",
)


@dataclass(frozen=True)
class BacktestSplit:
    """A split log, with one case for each user who has positives before and after their cut."""

    task: Task  # `session` if most events are anonymous, and too few users can be tested
    by_time: bool
    train: Dataset
    test: Dataset
    cases: Cases
    item_ids: list[str]  # by the item indices of `cases`
    eligible_user_count: int  # `cases` may be a sample of these users

    @classmethod
    def from_dataset(cls, data: Dataset, rng: np.random.Generator) -> BacktestSplit:
        """Test the identified users if there are enough, since only their repeats are visible."""
        split = cls._build_for_task(data, "recommend", rng)
        anonymous_share = np.mean(data.user_keys[data.user] < 0)
        if split.eligible_user_count < MIN_USER_COUNT and anonymous_share > 0.5:
            return cls._build_for_task(data, "session", rng)
        return split

    @classmethod
    def _build_for_task(cls, data: Dataset, task: Task, rng: np.random.Generator) -> BacktestSplit:
        train, test = split_test_data(data, task, rng)
        by_time = is_split_by_time(train, test, task)
        if TASKS[task].uses_sessions:
            events = _select_first_sessions(test)
        else:
            events = test.select_events(test.user_keys[test.user] > 0)
        if not (len(events) and len(train) and has_examples(train, task)):
            empty = Histories.from_items(np.zeros(1, np.int64), np.empty(0, np.int64))
            cases = Cases(empty, empty)
            return cls(task, by_time, train, test, cases, item_ids=[], eligible_user_count=0)
        cases = build_point_in_time_cases(train, events if by_time else _drop_timestamps(events), 1)
        item_ids = list(dict.fromkeys([*train.item_ids, *events.item_ids]))
        rows = np.flatnonzero(cases.histories.select_positives().lengths * cases.targets.lengths)
        cases = cases.select_rows(rng.permutation(rows)[:_MAX_CASE_COUNT])
        return cls(task, by_time, train, test, cases, item_ids, eligible_user_count=len(rows))

    @property
    def cut_time(self) -> int | None:
        """The timestamp at which the held-out period starts, in microseconds."""
        if not self.by_time:
            return None
        times = self.test.time
        if not TASKS[self.task].uses_sessions:  # an order may span the cut
            times = times[times > self.train.time[-1]]
        return int(times[0])

    @property
    def k(self) -> int:
        """The list length. It is shorter for a small catalogue, which any long list would cover."""
        return int(np.clip(self.train.item_count // 4, 1, _MAX_LIST_LENGTH))

    @cached_property
    def repeat_share(self) -> float:
        """The share of targets that are positives in their user's history."""
        positives = self.cases.histories.select_positives()
        targets = self.cases.targets
        is_repeat = np.isin(
            encode_pairs(targets.row, targets.item), encode_pairs(positives.row, positives.item)
        )
        return float(is_repeat.sum() / max(len(is_repeat), 1))

    @cached_property
    def history_sizes(self) -> IntArray:
        """The number of distinct positives in each case's history."""
        return self.cases.histories.select_positives().deduplicate_items().lengths

    def get_user_segments(self) -> dict[str, BoolArray]:
        """Return masks of the users whom `train` lacks, and of the others split at the median.

        Sessions have no `new` segment, since every session is new.
        """
        is_new = (self.cases.histories.user == UNKNOWN_USER) & (not TASKS[self.task].uses_sessions)
        median_size = 0 if is_new.all() else np.median(self.history_sizes[~is_new])
        is_light = self.history_sizes <= median_size
        segments = {"new": is_new, "light": is_light & ~is_new, "heavy": ~is_light & ~is_new}
        return {name: mask for name, mask in segments.items() if mask.any()}


@dataclass(frozen=True)
class MethodResult:
    """The lists of one method. A baseline has several variants, of which the best is reported."""

    lists: IntArray  # [cases, k] of the best variant
    is_hit: BoolArray  # [cases, k] true where `lists` holds a target
    variant_hits: IntArray  # [variants, cases]
    seconds: float  # for fitting and for building the lists

    @property
    def hits(self) -> IntArray:
        hits: IntArray = self.is_hit.sum(1)
        return hits


@dataclass(frozen=True)
class Backtest:
    split: BacktestSplit
    results: dict[str, MethodResult]  # empty if there are no cases

    @property
    def baselines(self) -> list[str]:
        has_repeats = self.split.repeat_share >= _MIN_REPEAT_SHARE
        return ["bestsellers", "buy_again"] if has_repeats else ["bestsellers"]

    @cached_property
    def lifts(self) -> dict[str, Lift]:
        return {baseline: self.compute_lift([baseline]) for baseline in self.baselines}

    @property
    def outcome(self) -> Outcome:
        """The worst outcome against any baseline."""
        outcomes = (lift.outcome for lift in self.lifts.values())
        return min(outcomes, key=_OUTCOMES_WORST_FIRST.index)

    def compute_lift(self, baselines: list[str], rows: BoolArray | slice = slice(None)) -> Lift:
        """Return the lift of `auto` over the best variant of `baselines`, on the cases `rows`."""
        if not self.results:
            return Lift("too_little_data")
        baseline_hits = np.vstack([self.results[name].variant_hits for name in baselines])
        return compute_lift(self.results["auto"].hits[rows], baseline_hits[:, rows])


def run_backtest(
    data: Dataset, spec: TrainingSpec, device: torch.device, seed: int, progress: ProgressCallback
) -> Backtest:
    rng = np.random.default_rng(seed)
    split = BacktestSplit.from_dataset(data, rng)
    if not len(split.cases):
        return Backtest(split, {})
    histories = split.cases.histories
    k = split.k
    get_rankings = cache(partial(_build_popularity_rankings, split.train))

    def recommend_items(pipeline: Pipeline) -> IntArray:
        recommender = Recommender.from_pipeline(pipeline)
        return recommender.recommend_indices("recommend", histories, k).items

    def run_auto() -> list[IntArray]:
        pipeline, _ = Fitter(split.task, spec, device, seed, progress).fit_pipeline(split.train)
        return [recommend_items(pipeline)]

    def run_popularity() -> list[IntArray]:
        variants = []
        for ranking in get_rankings():
            variants.append(np.tile(ranking[:k], (len(histories), 1)))
            variants.append(_select_unseen_top_k(ranking, histories, k))
        return variants

    def run_buy_again() -> list[IntArray]:
        return [build_buy_again_lists(histories, ranking[:k]) for ranking in get_rankings()]

    def run_item_knn() -> list[IntArray]:
        scorer = ItemKNN(ItemKNNConfig())
        return [recommend_items(build_pipeline(scorer, split.train, split.task, device, rng))]

    methods = {
        "auto": run_auto,
        "bestsellers": run_popularity,
        "buy_again": run_buy_again,
        "item_knn": run_item_knn,
    }
    results = {name: _evaluate_method(method, split.cases) for name, method in methods.items()}
    return Backtest(split, results)


def _evaluate_method(build_variants: Callable[[], list[IntArray]], cases: Cases) -> MethodResult:
    start_time = time.perf_counter()
    variants = build_variants()
    seconds = time.perf_counter() - start_time
    is_hit = np.array([cases.targets.contains_items(lists) for lists in variants])
    best_index = is_hit.sum((1, 2)).argmax()
    return MethodResult(variants[best_index], is_hit[best_index], is_hit.sum(2), seconds)


def _build_popularity_rankings(data: Dataset) -> list[IntArray]:
    """Rank all items by popularity: as the service computes it, over the last four weeks, over
    the newest tenth of `data`, and over all time.
    """
    popularity = compute_popularity(data.group_by_user().select_positives(), data.item_count)
    newest_tenth_times = np.where(np.arange(len(data)) >= 0.9 * len(data), 0, NO_TIME)
    variants = data, replace(data, time=newest_tenth_times), _drop_timestamps(data)
    return [
        np.argsort(-popularity, kind="stable"),
        *(rank_by_recent_popularity(variant, data.item_count) for variant in variants),
    ]


def _select_unseen_top_k(ranking: IntArray, histories: Histories, k: int) -> IntArray:
    """Return the first `k` items of `ranking` that each of `histories` lacks, padded with -1."""
    seen = histories.select_events(histories.strength != 0).deduplicate_items()
    depths = np.minimum(seen.lengths + k, len(ranking))
    items = ranking[concatenate_ranges(np.zeros_like(depths), depths)]
    lists = Histories.from_items(compute_offsets(depths), items)
    is_seen = np.isin(encode_pairs(lists.row, lists.item), encode_pairs(seen.row, seen.item))
    lists = lists.select_events(~is_seen)
    ranks = np.arange(k)
    indices = np.where(ranks < lists.lengths[:, None], lists.offsets[:-1, None] + ranks, -1)
    return np.append(lists.item, -1)[indices]


def _drop_timestamps(data: Dataset) -> Dataset:
    return replace(data, time=np.full(len(data), NO_TIME))


def _select_first_sessions(test: Dataset) -> Dataset:
    """Return each user's first session as that of an unknown user, without timestamps or ties."""
    is_first = np.isin(test.session, test.session[get_first_occurrence_mask(test.user)])
    sessions = _drop_timestamps(linearize_ties(test.select_events(is_first)))
    unknown_keys = 2**60 + np.arange(sessions.user_count)
    return replace(sessions, order=np.zeros_like(sessions.order), user_keys=unknown_keys)

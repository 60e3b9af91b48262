"""Training of the two-stage model.

The signals are fitted on part of the log, and the ranker on the held-out events. The selected
signals are then refitted on the whole log.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from domain.arrays import BoolArray
from domain.dataset import Dataset
from engine.pipeline import Pipeline
from models.registry import Task
from models.two_stage.examples import RankingExamples
from models.two_stage.model import TwoStageConfig, TwoStageModel
from models.two_stage.ranker import Ranker
from models.two_stage.registry import SIGNALS
from models.two_stage.signals.base import Signal, TrainingMatrices
from models.two_stage.signals.context import DataProfile
from training.evaluation.holdout import (
    HOLDOUT_K,
    HOLDOUT_SHARE,
    Holdout,
    ValidationFit,
    build_holdout_cases,
    evaluate_baseline,
)
from training.evaluation.tasks import TASKS, evaluate_cases, has_examples, split_holdout
from training.fit.loop import train_model
from training.fit.pipeline_builder import build_pipeline
from training.fit.ray_executor import RayExecutor
from training.two_stage.budget import BudgetPlan
from training.two_stage.examples import build_ranking_examples, estimate_list_count
from training.two_stage.signal_selection import SignalDecision, select_signals

_SMALL_LOG_EVENT_COUNT = 200_000  # A smaller log holds out twice the usual share.
_VALIDATION_STRIDE = 4  # One in this many held-out users or sessions is used for validation.


class SignalJob(NamedTuple):
    name: str
    seed: int


class _ValidationResult(NamedTuple):
    selected_signals: list[str]
    examples: list[RankingExamples]  # With the features of `selected_signals` only.
    holdout: Holdout | None


def fit_signal(
    shared: tuple[TrainingMatrices, torch.device],
    job: SignalJob,
    report_progress: Callable[[float], None] = lambda _: None,
) -> tuple[Signal, float]:
    """Fit the signal of `job`, locally or on a Ray node. Return it and the elapsed seconds."""
    matrices, device = shared
    start_time = time.perf_counter()
    torch.manual_seed(job.seed)
    rng = np.random.default_rng(job.seed)
    signal = SIGNALS[job.name](matrices.profile).to(device)
    signal.fit_tables(matrices, rng)
    if (model := signal.gradient_model) is not None:
        epochs = model.config.epochs
        train_model(model, rng, epochs, lambda epochs_done: report_progress(epochs_done / epochs))
    signal.finalise_tables()
    return signal, time.perf_counter() - start_time


@dataclass
class TwoStageTrainer:
    task: Task
    config: TwoStageConfig
    device: torch.device
    rng: np.random.Generator
    report_progress: Callable[[float], None]
    executor: RayExecutor | None = None
    _measured_seconds: dict[str, float] = field(default_factory=dict)  # Only for the summary.
    _completed_seconds: float = 0.0  # Of the plan's estimates.

    def fit_pipeline(self, data: Dataset, budget: float | None) -> tuple[Pipeline, Holdout | None]:
        """Fit a pipeline on `data` in an estimated `budget` seconds, and return its validation."""
        profile = DataProfile.from_dataset(data, is_session_based=TASKS[self.task].uses_sessions)
        share = HOLDOUT_SHARE * (2 if len(data) < _SMALL_LOG_EVENT_COUNT else 1)
        by_time = profile.is_session_based or profile.has_timestamps
        train, held_out = split_holdout(data, self.task, share, self.rng, by_time=by_time)
        if not has_examples(train, self.task):  # With no holdout, the ranker keeps its priors.
            train = data
            held_out = held_out.select_events(np.zeros(len(held_out), bool))
        list_count = estimate_list_count(held_out, profile)
        self._profile = profile
        self._plan = BudgetPlan.from_dataset(data, profile, list_count, budget)
        self._expected_seconds = self._estimate_run_seconds()

        signal_names, fold_examples, holdout = self._fit_validation_model(train, held_out)
        for _ in range(1, self._plan.compute_max_fold_count(signal_names)):
            # Chronological folds move back through the log. Random folds resample all of it.
            fold_data = train if by_time else data
            train, held_out = split_holdout(fold_data, self.task, share, self.rng, by_time=by_time)
            if not has_examples(train, self.task):
                break
            # No variable holds the fold's pipeline, so that it is freed before the next fit.
            fold_examples.append(
                self._build_examples(self._fit_signals(signal_names, train), train, held_out, 1)
            )
        examples = RankingExamples.from_batches(fold_examples)
        fold_examples.clear()
        ranker = Ranker(self.config).to(self.device)
        self._fit_ranker(ranker, examples)
        del examples
        return self._fit_signals(signal_names, data, ranker), holdout

    def _fit_validation_model(self, train: Dataset, held_out: Dataset) -> _ValidationResult:
        """Fit every planned signal on `train`, then select signals and validate on `held_out`."""
        plan = self._plan
        optional_names = [name for name in plan.signals if SIGNALS[name].tier != "core"]
        epochs = max(self.config.epochs // 2, 1) if optional_names else self.config.epochs
        ranker = Ranker(self.config.model_copy(update={"epochs": epochs}))
        pipeline = self._fit_signals(plan.signals, train, ranker)

        history_indices = held_out.session if self._profile.is_session_based else held_out.user
        is_validation = history_indices % _VALIDATION_STRIDE == 0
        validation = held_out.select_events(is_validation)
        validation_share = 1 / _VALIDATION_STRIDE
        train_examples = self._build_examples(
            pipeline, train, held_out.select_events(~is_validation), 1 - validation_share
        )
        validation_examples = self._build_examples(pipeline, train, validation, validation_share)
        feature_signals = train_examples.feature_signals
        dropout_masks = [feature_signals == name for name in optional_names]
        self._fit_ranker(ranker, train_examples, dropout_masks)

        decisions = select_signals(
            ranker,
            validation_examples,
            minimum_gains={name: plan.compute_minimum_gain(name) for name in optional_names},
            needs_significance=set(self._get_expensive_signals()),
        )
        selected_names = [
            name for name in plan.signals if name not in decisions or decisions[name].is_selected
        ]
        feature_mask = np.isin(feature_signals, selected_names)
        ranker.disable_features(~feature_mask)

        holdout = None
        if cases := build_holdout_cases(self.task, train, validation, self.rng):
            holdout = Holdout(
                ValidationFit(pipeline, train.event, validation.event),
                evaluate_cases(pipeline, self.task, cases, HOLDOUT_K),
                *evaluate_baseline(pipeline, self.task, train, cases),
                self._summarise_signals(decisions),
            )
        examples = [
            train_examples.select_features(feature_mask),
            validation_examples.select_features(feature_mask),
        ]
        return _ValidationResult(selected_names, examples, holdout)

    def _fit_signals(
        self, names: list[str], data: Dataset, ranker: Ranker | None = None
    ) -> Pipeline:
        """Return a pipeline whose model has `ranker`, and the signals `names` fitted on `data`."""
        model = TwoStageModel(self.config.select_components(self._profile, names), ranker)
        pipeline = build_pipeline(model, data, self.task, self.device, self.rng)
        *seeds, next_seed = self.rng.integers(2**32, size=len(names) + 1).tolist()
        jobs = [SignalJob(name, seed) for name, seed in zip(names, seeds, strict=True)]
        model.fit_signals(partial(self._run_signal_jobs, jobs))
        torch.manual_seed(next_seed)  # Later draws must not depend on where the jobs ran.
        return pipeline

    def _run_signal_jobs(
        self, jobs: list[SignalJob], matrices: TrainingMatrices
    ) -> Iterator[Signal]:
        shared = matrices, self.device
        remote_results = (
            self.executor.map_tasks(fit_signal, shared, jobs) if self.executor else None
        )
        for job in jobs:
            report_progress = self._start_step(self._plan.estimate_fit_seconds([job.name]))
            if remote_results is None:
                signal, seconds = fit_signal(shared, job, report_progress)
            else:
                signal, seconds = next(remote_results)
            self._measured_seconds[job.name] = seconds
            report_progress(1)
            yield signal

    def _build_examples(
        self, pipeline: Pipeline, train: Dataset, held_out: Dataset, share: float
    ) -> RankingExamples:
        """Return up to `share` of one fold's planned examples."""
        list_count = max(round(share * self._plan.max_list_count), 1)
        return build_ranking_examples(pipeline, self.task, train, held_out, list_count, self.rng)

    def _fit_ranker(
        self, ranker: Ranker, examples: RankingExamples, dropout_masks: Sequence[BoolArray] = ()
    ) -> None:
        ranker.initialise_state(examples, dropout_masks)
        epochs = ranker.config.epochs
        seconds = self._plan.estimate_total_seconds([], self._plan.fold_count) / 2
        report_progress = self._start_step(seconds)
        train_model(
            ranker, self.rng, epochs, lambda epochs_done: report_progress(epochs_done / epochs)
        )

    def _get_expensive_signals(self) -> list[str]:
        return [name for name in self._plan.signals if SIGNALS[name].tier == "expensive"]

    def _estimate_run_seconds(self) -> float:
        """Return the plan's total time, assuming that the expensive signals are not selected."""
        plan = self._plan
        expensive_names = self._get_expensive_signals()
        other_names = [name for name in plan.signals if name not in expensive_names]
        other_seconds = plan.estimate_total_seconds(other_names, plan.fold_count)
        return other_seconds + plan.estimate_fit_seconds(expensive_names)

    def _start_step(self, seconds: float) -> Callable[[float], None]:
        """Return a callback for the completed fraction of a step estimated at `seconds`."""
        start_seconds = self._completed_seconds

        def report_fraction(fraction: float) -> None:
            self._completed_seconds = start_seconds + seconds * fraction
            self.report_progress(min(self._completed_seconds / self._expected_seconds, 0.99))

        return report_fraction

    def _summarise_signals(self, decisions: dict[str, SignalDecision]) -> dict[str, Any]:
        """Return each applicable signal's gain and cost. An unfitted one has estimated seconds."""
        rows = []
        for name, signal in SIGNALS.items():
            if not signal.is_applicable(self._profile):
                continue
            verdict = "core" if signal.tier == "core" else "not tried"
            if decision := decisions.get(name):
                verdict = "kept" if decision.is_selected else "dropped"
            seconds = self._measured_seconds.get(name, self._plan.estimate_fit_seconds([name]))
            rows.append(
                {
                    "signal": name,
                    "verdict": verdict,
                    "gain": decision.gain if decision else None,
                    "seconds": round(seconds, 1),
                    "microseconds": signal.request_microseconds,
                }
            )
        return {"budget": round(self._plan.seconds), "signals": rows}

"""The validation metrics of a fitted pipeline and of its baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from domain.arrays import IntArray
from domain.dataset import Dataset
from engine.pipeline import Pipeline
from engine.recommender import Recommender
from models.registry import Task
from training.evaluation.cases import Cases
from training.evaluation.metrics import Metrics, compute_standard_error
from training.evaluation.tasks import MAX_EVENTS_PER_CASE, TASKS, build_cases

HOLDOUT_K = 20
HOLDOUT_SHARE = 0.1  # of the log
_MIN_ACTOR_COUNT = 20  # with fewer, the metrics are too noisy for model selection


class ValidationFit(NamedTuple):
    """The pipeline that was validated, before the final fit on all events."""

    pipeline: Pipeline
    train_event_ids: IntArray
    validation_event_ids: IntArray


class HoldoutScore(NamedTuple):
    """Means of the criterion over actors. The field names are keys of a version's `metrics`."""

    score: float
    score_standard_error: float
    baseline_score: float


def parse_holdout_score(summary: Mapping[str, Any] | None) -> HoldoutScore | None:
    """Return the score in a stored `Holdout.build_summary`. Versions trained by 0.1.0 have none."""
    if not summary or "score" not in summary:
        return None
    return HoldoutScore(*(summary[name] for name in HoldoutScore._fields))


@dataclass(frozen=True)
class Holdout:
    validation_fit: ValidationFit
    model_metrics: Metrics
    baseline_metrics: Metrics
    baseline_name: str
    selected_settings: dict[str, Any] = field(default_factory=dict)  # tuned on the holdout

    def compute_score(self) -> HoldoutScore:
        scores = self.model_metrics.per_actor
        return HoldoutScore(
            score=float(scores.mean()),
            score_standard_error=compute_standard_error(scores),
            baseline_score=float(self.baseline_metrics.per_actor.mean()),
        )

    def build_summary(self) -> dict[str, Any]:
        return {
            "cases": len(self.model_metrics.per_case),
            "k": HOLDOUT_K,
            **self.compute_score()._asdict(),
            **self.selected_settings,
            "model": self.model_metrics.means,
            self.baseline_name: self.baseline_metrics.means,
        }


def build_holdout_cases(
    task: Task, train: Dataset, validation: Dataset, rng: np.random.Generator
) -> Cases | None:
    """Return a sample of the cases in `validation`, or None if they have too few actors."""
    cases = build_cases(
        task, train, validation, rng, fold_in_new_users=True, max_session_length=MAX_EVENTS_PER_CASE
    )
    cases = TASKS[task].filter_holdout_cases(cases)
    if len(np.unique(cases.get_actors())) < _MIN_ACTOR_COUNT:
        return None
    return cases.select_rows(rng.permutation(len(cases))[: TASKS[task].max_holdout_case_count])


def evaluate_baseline(
    pipeline: Pipeline, task: Task, train: Dataset, cases: Cases
) -> tuple[Metrics, str]:
    """Return the metrics and the name of the baseline of `task`. `pipeline` is fit on `train`."""
    task_spec = TASKS[task]
    if task_spec.evaluate_baseline:
        return task_spec.evaluate_baseline(train, cases), task_spec.baseline_name
    baseline = Recommender.from_pipeline(pipeline).popularity_baseline
    return task_spec.evaluate(baseline, cases, HOLDOUT_K), task_spec.baseline_name

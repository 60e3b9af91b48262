"""The tests that a candidate must pass to be activated automatically."""

import numpy as np

from domain.histories import Histories
from engine.pipeline import Pipeline
from engine.recommender import Recommender
from models.registry import Task
from training.evaluation.holdout import Holdout, HoldoutScore
from training.evaluation.metrics import Metrics, compute_standard_error
from training.evaluation.tasks import TASKS
from training.fit.errors import BrokenModelError

_Z_THRESHOLD = 3  # standard errors
_COLLAPSE_RATIO = 0.5


def require_finite_scores(pipeline: Pipeline, task: Task) -> None:
    """Raise BrokenModelError if `pipeline` has no finite score, and so would serve empty lists."""
    recommender = Recommender.from_pipeline(pipeline)
    history = Histories.from_items(np.arange(2), np.zeros(1, np.int64))
    if TASKS[task].predicts_ratings:
        scores = recommender.predict_indices(history, history).values
    else:
        scores = recommender.recommend_indices("recommend", history, 1, seen="include").scores
    if not np.isfinite(scores).any():
        raise BrokenModelError("the trained model returns no finite score: lower learning_rate")


def compare_with_baseline(model_name: str, holdout: Holdout | None) -> str | None:
    if holdout is None:
        return None
    return get_rejection_reason(
        model_name, holdout.model_metrics, holdout.baseline_name, holdout.baseline_metrics
    )


def get_rejection_reason(
    model_name: str, metrics: Metrics, reference_name: str, reference: Metrics
) -> str | None:
    """Return a reason if `metrics` are significantly worse than `reference`, on the same cases."""
    if not is_significantly_worse(metrics, reference):
        return None
    score = abs(metrics.per_actor.mean())
    reference_score = abs(reference.per_actor.mean())
    return (
        f"{model_name} does worse than {reference_name} on held-out events, beyond noise "
        f"({metrics.criterion}: {score:.4f} against {reference_score:.4f})"
    )


def is_significantly_worse(metrics: Metrics, reference: Metrics) -> bool:
    """Run a paired test over actors, since the cases of one actor are not independent."""
    gains = metrics.per_actor - reference.per_actor
    # Winsorized: one extreme actor could otherwise inflate the standard error and hide a loss.
    gains = gains.clip(*np.sort(gains)[[1, -2]])
    return bool(gains.mean() < -_Z_THRESHOLD * compute_standard_error(gains))


def has_collapsed(current: HoldoutScore, previous: HoldoutScore) -> bool:
    """Return whether the score and its lift over the baseline both fell below `_COLLAPSE_RATIO`
    of their `previous` values. A larger catalogue lowers the score, but not the lift.
    """
    standard_error = np.hypot(current.score_standard_error, previous.score_standard_error)
    if previous.score - current.score <= _Z_THRESHOLD * standard_error:
        return False
    # The lifts are cross-multiplied, since a baseline's score may be 0.
    current_lift = (current.score - current.baseline_score) * previous.baseline_score
    previous_lift = (previous.score - previous.baseline_score) * current.baseline_score
    return (
        current.score < _COLLAPSE_RATIO * previous.score
        and current_lift <= _COLLAPSE_RATIO * previous_lift
    )

"""The task table: each task's training data, split, cases, metrics and baseline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from domain.dataset import Dataset
from engine.pipeline import Pipeline, SeenPolicy
from engine.recommender import Recommender
from models.registry import Task
from training.evaluation import metrics
from training.evaluation.baselines import predict_mean_rating
from training.evaluation.cases import (
    CaseOptions,
    Cases,
    build_item_index,
    build_rank_cases,
    build_rating_cases,
    build_recommend_cases,
    build_session_cases,
)
from training.evaluation.metrics import Metrics
from training.evaluation.splits import split_events, split_sessions

MAX_EVENTS_PER_CASE = 200  # of a held-out session or a user's ratings, so that no robot dominates
_MIN_USERS_WITH_ATTRIBUTES = 100


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """The definition of a task. The defaults are those of a top-k task over users."""

    # Training data
    required_events: str = "positive feedback"  # names what `has_examples` tests, in errors
    has_examples: Callable[[Dataset], bool]
    select_training_events: Callable[[Dataset], Dataset] = lambda data: data
    auto_condition: Callable[[Dataset], bool] | None  # None: `auto` never trains the task
    is_optional: bool = False  # a version can be served without it
    uses_sessions: bool = False  # a history is a session
    predicts_ratings: bool = False

    # Evaluation
    split: Callable[[Dataset, float, np.random.Generator, bool], tuple[Dataset, Dataset]] = (
        split_events
    )
    validates_by_time: bool = True
    build_cases: Callable[[Dataset, Dataset, CaseOptions], Cases]
    filter_holdout_cases: Callable[[Cases], Cases] = lambda cases: cases
    max_holdout_case_count: int = 5_000
    evaluate: Callable[[Recommender, Cases, int], Metrics]
    baseline_name: str = "bestsellers"  # a key of a version's stored `metrics`
    # Takes the training data. None: `evaluate` is applied to the popularity baseline.
    evaluate_baseline: Callable[[Dataset, Cases], Metrics] | None = None


def _has_positives(data: Dataset) -> bool:
    return len(data.group_by_user().select_positives().item) > 0


def _has_transitions(data: Dataset) -> bool:
    return len(data.group_by_session().select_positives().find_noninitial_events()) > 0


def _needs_user_model(data: Dataset) -> bool:
    """Return whether any user is identified, or else no session model can serve the lists."""
    return bool(data.user_keys[-1] > 0) or not is_trained_by_auto("session", data)


def _has_user_attributes(data: Dataset) -> bool:
    min_count = min(_MIN_USERS_WITH_ATTRIBUTES, data.user_count / 10)
    return bool(data.user_attributes.any(1).sum() >= min_count)


def _select_cases_with_history(cases: Cases) -> Cases:
    """Drop the cases without a history, for which any two models return the same popular items."""
    return cases.select_rows(np.flatnonzero(cases.histories.lengths))


def _truncate_targets(cases: Cases) -> Cases:
    return replace(cases, targets=cases.targets.select_latest(MAX_EVENTS_PER_CASE))


def _evaluate_mean_rating(train: Dataset, cases: Cases) -> Metrics:
    predicted = predict_mean_rating(train, len(cases.targets.item))
    return metrics.compute_rating_metrics(predicted, cases.targets, positive_threshold=np.inf)


_RANK_TASK = TaskSpec(
    has_examples=_has_positives,
    auto_condition=None,
    is_optional=True,
    build_cases=build_rank_cases,
    evaluate=metrics.evaluate_sampled_ranking,
)

# In training order: consecutive tasks share a fit if their specs and evaluation tasks are equal.
TASKS: dict[Task, TaskSpec] = {
    "recommend": TaskSpec(
        has_examples=_has_positives,
        auto_condition=_needs_user_model,
        build_cases=build_recommend_cases,
        filter_holdout_cases=_select_cases_with_history,
        evaluate=metrics.evaluate_top_k,
    ),
    "rank": _RANK_TASK,
    "newcomers": replace(_RANK_TASK, auto_condition=_has_user_attributes),
    "session": TaskSpec(
        required_events="a session with two positive events",
        has_examples=_has_transitions,
        auto_condition=lambda data: data.has_order,
        uses_sessions=True,
        split=split_sessions,
        build_cases=build_session_cases,
        max_holdout_case_count=20_000,
        evaluate=metrics.evaluate_next_item,
    ),
    "predict": TaskSpec(
        required_events="a rating",
        has_examples=lambda data: not np.isnan(data.rating).all(),
        select_training_events=Dataset.select_ratings,
        auto_condition=lambda _: True,
        is_optional=True,
        predicts_ratings=True,
        validates_by_time=False,  # ratings come in bursts, so the newest are from too few users
        build_cases=build_rating_cases,
        filter_holdout_cases=_truncate_targets,
        evaluate=metrics.evaluate_ratings,
        baseline_name="average",
        evaluate_baseline=_evaluate_mean_rating,
    ),
}


def has_examples(data: Dataset, task: Task) -> bool:
    return TASKS[task].has_examples(data)


def is_trained_by_auto(task: Task, data: Dataset) -> bool:
    """Return whether `auto` trains a model for `task`. If not, routing selects another task's."""
    condition = TASKS[task].auto_condition
    return condition is not None and has_examples(data, task) and condition(data)


def split_holdout(
    data: Dataset, task: Task, share: float, rng: np.random.Generator, *, by_time: bool = True
) -> tuple[Dataset, Dataset]:
    """Return the training data, and the held-out `share` of events or sessions."""
    return TASKS[task].split(data, share, rng, by_time)


def build_cases(
    task: Task,
    train: Dataset,
    test: Dataset,
    rng: np.random.Generator,
    *,
    fold_in_new_users: bool,
    negatives: Dataset | None = None,
    catalogue: Iterable[str] = (),
    max_session_length: int = 2**62,
    seen: SeenPolicy = "auto",
) -> Cases:
    """Return the cases of `task` in `test`, with the item indices of `build_item_index`.

    With `fold_in_new_users`, the first half of the events of a user whom `train` lacks is their
    history, as it would be in the service. After a temporal split, most users may be new.
    """
    options = CaseOptions(
        item_index=build_item_index(train, test, negatives, catalogue),
        rng=rng,
        fold_in_new_users=fold_in_new_users,
        negatives=negatives,
        max_session_length=max_session_length,
        seen=seen,
    )
    return TASKS[task].build_cases(train, test, options)


def evaluate_cases(pipeline: Pipeline, task: Task, cases: Cases, k: int) -> Metrics:
    """Return the metrics of `task` at `k` when `pipeline` serves all of `cases`."""
    return TASKS[task].evaluate(Recommender.from_pipeline(pipeline), cases, k)

"""Compares a candidate with the active model, on events that neither was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from domain.arrays import BoolArray, ValueIndexer
from domain.attributes import Attributes
from domain.dataset import Dataset
from domain.histories import Histories
from engine.pipeline import Pipeline
from engine.queries import NO_USER_KEY
from models.training_spec import TrainingSpec
from training.evaluation.cases import build_item_index
from training.evaluation.holdout import (
    HOLDOUT_K,
    HOLDOUT_SHARE,
    Holdout,
    HoldoutScore,
    ValidationFit,
    build_holdout_cases,
)
from training.evaluation.metrics import Metrics
from training.evaluation.tasks import TASKS, evaluate_cases, split_holdout
from training.fit.errors import TrainingError
from training.fitting import Fitter
from training.promotion import check

_MIN_NEW_ACTOR_COUNT = 200  # with fewer, even a much worse model is within noise


class TrainingPosition(NamedTuple):
    """The state of the log when a model was trained."""

    event_count: int
    last_event_id: int
    timestamp: int

    def get_new_event_mask(self, data: Dataset) -> BoolArray:
        """Return a mask of the events of `data` that the model was not trained on.

        Deleted events may have been imported again with new ids, but they keep their timestamps.
        """
        is_new: BoolArray = data.event > self.last_event_id
        has_deletions = np.count_nonzero(~is_new) < self.event_count
        return is_new & (data.time > self.timestamp) if has_deletions else is_new


class ActiveModel(NamedTuple):
    pipeline: Pipeline
    spec: TrainingSpec
    position: TrainingPosition
    holdout_score: HoldoutScore | None  # when it was trained


class _SplitMasks(NamedTuple):
    is_withheld: BoolArray  # [events] excluded from training
    is_test: BoolArray  # [events] the withheld events that are evaluated

    def intersect_mask(self, mask: BoolArray) -> _SplitMasks:
        return _SplitMasks(self.is_withheld & mask, self.is_test & mask)


@dataclass(frozen=True)
class ModelComparison:
    fitter: Fitter  # the candidate's
    data: Dataset
    user_attributes: Mapping[int, Attributes]

    def get_rejection_reason(
        self, validation_fit: ValidationFit | None, active: ActiveModel
    ) -> str | None:
        """Return a reason if the candidate is significantly worse than `active`.

        Events newer than `active` are used if there are enough. Otherwise its spec is refitted.
        """
        split = self._build_split(validation_fit)
        new_split = split.intersect_mask(active.position.get_new_event_mask(self.data))
        active_metrics = self._evaluate_pipeline(active.pipeline, new_split)
        if active_metrics and len(active_metrics.per_actor) >= _MIN_NEW_ACTOR_COUNT:
            split = new_split
        elif active.spec == self.fitter.spec:
            return None  # refitting on one split would give the same model twice
        elif not self._evaluate_pipeline(active.pipeline, split):
            return None  # too few cases to justify a fit
        else:
            try:
                refitted = self._fit_pipeline(active.spec, split)
            except TrainingError:  # the active spec can no longer be trained
                return None
            active_metrics = self._evaluate_pipeline(refitted, split)
            del refitted  # frees it before the candidate's refit

        def compare_pipeline(pipeline: Pipeline) -> str | None:
            metrics = self._evaluate_pipeline(pipeline, split)
            if not (metrics and active_metrics):
                return None
            name = f"the live {active.spec.get_model_name(self.fitter.task)}"
            return check.get_rejection_reason(self.fitter.model, metrics, name, active_metrics)

        # The validation fit saw fewer events than its reference, so only a loss needs a refit.
        if validation_fit and not compare_pipeline(validation_fit.pipeline):
            return None
        return compare_pipeline(self._fit_pipeline(self.fitter.spec, split))

    def get_collapse_reason(self, holdout: Holdout, active: ActiveModel) -> str | None:
        """Return a reason if the candidate scores far below what `active` scored in training.

        On a holdout of noise, all models tie, so no paired test rejects one.
        """
        current = holdout.compute_score()
        previous = active.holdout_score
        # A burst of noise cannot fill a random holdout.
        if not (TASKS[self.fitter.task].validates_by_time and previous):
            return None
        if not check.has_collapsed(current, previous):
            return None
        # After a real change in behaviour, the candidate wins and must replace the active model.
        is_new = active.position.get_new_event_mask(self.data)
        split = self._build_split(holdout.validation_fit).intersect_mask(is_new)
        active_metrics = self._evaluate_pipeline(active.pipeline, split)
        metrics = self._evaluate_pipeline(holdout.validation_fit.pipeline, split)
        if active_metrics and metrics and check.is_significantly_worse(active_metrics, metrics):
            return None
        return (
            f"the held-out quality of {self.fitter.model} collapsed "
            f"({holdout.model_metrics.criterion}: {current.score:.4f}, "
            f"against {previous.score:.4f} when the live model was trained); "
            "check the newest events for robots or a tracking fault"
        )

    def _build_split(self, validation_fit: ValidationFit | None) -> _SplitMasks:
        """Return the split of `validation_fit`. If that is None, the newest events gave too few
        cases, so the split is random.
        """
        if validation_fit:
            train_ids = validation_fit.train_event_ids
            test_ids = validation_fit.validation_event_ids
        else:
            rng = np.random.default_rng(self.fitter.seed)
            task = self.fitter.evaluation_task
            train, test = split_holdout(self.data, task, HOLDOUT_SHARE, rng, by_time=False)
            train_ids = train.event
            test_ids = test.event
        return _SplitMasks(
            is_withheld=~np.isin(self.data.event, train_ids),
            is_test=np.isin(self.data.event, test_ids),
        )

    def _fit_pipeline(self, spec: TrainingSpec, split: _SplitMasks) -> Pipeline:
        def report_progress(label: str, fraction: float) -> None:
            self.fitter.progress(f"{label} for the promotion check", fraction)

        fitter = replace(self.fitter, spec=spec, progress=report_progress)
        pipeline, _ = fitter.fit_pipeline(self.data.select_events(~split.is_withheld))
        return pipeline

    def _evaluate_pipeline(self, pipeline: Pipeline, split: _SplitMasks) -> Metrics | None:
        """Evaluate `pipeline` on the cases of `split`, which are the same for every pipeline."""
        if not split.is_test.any():
            return None
        task = self.fitter.task
        data = self._encode_dataset(pipeline)
        train = data.select_events(~split.is_withheld)
        test = data.select_events(split.is_test)
        if not (cases := build_holdout_cases(task, train, test, np.random.default_rng(0))):
            return None
        items = ValueIndexer(*pipeline.item_ids)(build_item_index(train, test))
        # The appended key maps UNKNOWN_USER, which is -1, to itself.
        users = pipeline.get_user_indices(np.append(train.user_keys, NO_USER_KEY))

        def reindex_histories(histories: Histories) -> Histories:
            return replace(histories, item=items[histories.item], user=users[histories.user])

        cases = replace(
            cases,
            histories=reindex_histories(cases.histories),
            targets=reindex_histories(cases.targets),
            negatives=None if cases.negatives is None else reindex_histories(cases.negatives),
        )
        return evaluate_cases(pipeline, task, cases, HOLDOUT_K)

    def _encode_dataset(self, pipeline: Pipeline) -> Dataset:
        """Return the data with the event types and user attributes encoded for `pipeline`."""
        data = self.data
        types = np.array([*(pipeline.type_index.get(name, 0) for name in data.type_names), 0])
        rows = [self.user_attributes.get(key, {}) for key in data.user_keys.tolist()]
        user_attributes = pipeline.user_encoder.encode_rows(rows)
        return replace(data, type=types[data.type], user_attributes=user_attributes)

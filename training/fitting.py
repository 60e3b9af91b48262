"""Fits one pipeline to a data set, for both `train` and `evaluate`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from domain.dataset import Dataset
from domain.feedback import DEFAULT_TYPE_WEIGHTS, get_type_weight
from engine.pipeline import Pipeline
from models.base.ann_index import MIN_INDEXED_ITEM_COUNT, has_faiss
from models.base.scorer import Config
from models.bought_together import BoughtTogether
from models.registry import MODELS, FitterName, Task
from models.training_spec import TrainingSpec
from models.two_stage.model import TwoStageConfig
from training.evaluation.holdout import (
    HOLDOUT_K,
    HOLDOUT_SHARE,
    Holdout,
    ValidationFit,
    build_holdout_cases,
    evaluate_baseline,
)
from training.evaluation.metrics import Metrics
from training.evaluation.tasks import TASKS, evaluate_cases, has_examples, split_holdout
from training.fit.errors import InvalidTrainingRequestError
from training.fit.loop import train_model
from training.fit.memory import require_memory
from training.fit.pipeline_builder import build_pipeline
from training.fit.ray_executor import RayExecutor
from training.two_stage.budget import compute_max_epochs
from training.two_stage.trainer import TwoStageTrainer

ProgressCallback = Callable[[str, float], None]  # takes a fit's label and its completed fraction
FitResult = tuple[Pipeline, Holdout | None]

_INDEX_TUNING_QUERY_COUNT = 1000

logger = logging.getLogger("nextpick")


def ignore_progress(_label: str, _fraction: float) -> None:
    """Discard a progress report. Unlike a lambda, this can be pickled for a Ray node."""


@dataclass(frozen=True)
class Fitter:
    task: Task
    spec: TrainingSpec
    device: torch.device
    seed: int
    progress: ProgressCallback
    executor: RayExecutor | None = None
    # Set by a check before the first fit. In a later check, freed memory would count as used.
    is_memory_checked: bool = False

    @property
    def model(self) -> str:
        return self.spec.get_model_name(self.task)

    @property
    def evaluation_task(self) -> Task:
        return self.spec.get_evaluation_task(self.task)

    def require_memory(self, data: Dataset) -> None:
        """Raise InvalidTrainingRequestError if a fit to `data` cannot fit in local memory."""
        entry = MODELS[self.model]
        uses_host_memory = _FIT_METHODS[entry.fitter].uses_host_memory
        is_remote = self.executor and not uses_host_memory
        if self.is_memory_checked or is_remote or not has_examples(data, self.task):
            return
        scorer = entry.build_model(self.spec.build_config(self.task))
        byte_count = scorer.estimate_training_bytes(TASKS[self.task].select_training_events(data))
        require_memory(self.model, byte_count, None if uses_host_memory else self.device)

    def fit_pipeline(self, data: Dataset) -> FitResult:
        """Select the settings on a holdout, then fit again on all of `data`."""
        entry = MODELS[self.model]
        task_spec = TASKS[self.task]
        self.require_memory(data)
        if not task_spec.predicts_ratings:
            data = self._apply_type_weights(data)
        if entry.requires_examples and not has_examples(data, self.task):
            raise InvalidTrainingRequestError(
                f"{self.model} cannot be trained on a log without {task_spec.required_events}"
            )
        self._report_progress(0)
        data = task_spec.select_training_events(data)
        config = self.spec.build_config(self.task)
        pipeline, holdout = _FIT_METHODS[entry.fitter].fit_pipeline(self, config, data)
        if not task_spec.predicts_ratings:
            pipeline.bought_together = BoughtTogether()
            pipeline.bought_together.fit_tables(data)
        self._report_progress(1)
        return pipeline, holdout

    def _apply_type_weights(self, data: Dataset) -> Dataset:
        overrides = self.spec.weights
        if unknown_names := overrides.keys() - {*data.type_names, *DEFAULT_TYPE_WEIGHTS}:
            names = [data.type_names[index] for index in np.unique(data.type[data.strength > 0])]
            raise InvalidTrainingRequestError(
                f"setting weights: no positive event has the type {min(unknown_names)!r}; "
                f"the log has {', '.join(names)}"
            )
        weights = [get_type_weight(name, overrides) for name in data.type_names]
        return data.apply_type_weights(np.array(weights, np.float32))

    def _fit_two_stage(self, config: Config, data: Dataset) -> FitResult:
        assert isinstance(config, TwoStageConfig)
        rng = self._reset_random_state()
        trainer = TwoStageTrainer(
            self.evaluation_task, config, self.device, rng, self._report_progress, self.executor
        )
        return trainer.fit_pipeline(data, self.spec.budget)

    def _fit_single_stage(self, config: Config, data: Dataset) -> FitResult:
        if not self.executor:
            return self._fit_locally(config, data)
        remote = replace(self, progress=ignore_progress, executor=None, is_memory_checked=False)
        (result,) = self.executor.map_tasks(remote._fit_locally, config, [data])
        return result

    def _fit_locally(self, config: Config, data: Dataset) -> FitResult:
        self.require_memory(data)  # this may be a Ray node
        config = self._limit_epochs(config, data)
        holdout = self._fit_validation_model(config, data)
        self._report_progress(0.5)
        pipeline, rng = self._initialise_pipeline(config, data)
        if (model := pipeline.scorer.gradient_model) is not None:
            epochs = holdout.selected_settings["epochs"] if holdout else model.config.epochs
            train_model(
                model, rng, epochs, lambda epoch: self._report_progress(0.5 + epoch / epochs / 2)
            )
        if pipeline.scorer.is_indexable and data.item_count >= MIN_INDEXED_ITEM_COUNT:
            self._build_ann_index(pipeline, data, rng)
        return pipeline, holdout

    def _limit_epochs(self, config: Config, data: Dataset) -> Config:
        """Reduce the epochs of a model that `auto` selected to what the budget allows."""
        if self.spec.model != "auto" or "epochs" in self.spec.set:
            return config
        max_epochs = compute_max_epochs(self.model, data, self.spec.budget)
        return config.model_copy(update={"epochs": min(max_epochs, dict(config)["epochs"])})

    def _fit_validation_model(self, config: Config, data: Dataset) -> Holdout | None:
        """Fit on part of `data` with early stopping, or return None if the holdout is too small."""
        task = self.evaluation_task
        rng = np.random.default_rng(self.seed)
        by_time = TASKS[task].validates_by_time
        train, validation = split_holdout(data, task, HOLDOUT_SHARE, rng, by_time=by_time)
        if not has_examples(train, task):
            return None
        if (cases := build_holdout_cases(task, train, validation, rng)) is None:
            return None
        pipeline, rng = self._initialise_pipeline(config, train)
        baseline = evaluate_baseline(pipeline, task, train, cases)
        fit = ValidationFit(pipeline, train.event, validation.event)
        if (model := pipeline.scorer.gradient_model) is None:
            return Holdout(fit, evaluate_cases(pipeline, task, cases, HOLDOUT_K), *baseline)

        epoch_metrics: list[Metrics] = []

        def compute_validation_score() -> float:
            epoch_metrics.append(evaluate_cases(pipeline, task, cases, HOLDOUT_K))
            score = epoch_metrics[-1].per_case.mean()
            if len(pipeline.user_encoder):  # the model also serves users without a history
                cold_metrics = evaluate_cases(pipeline, task, cases.drop_histories(), HOLDOUT_K)
                score += cold_metrics.per_case.mean()
            return float(score)

        max_epochs = model.config.epochs
        epochs = train_model(
            model,
            rng,
            max_epochs,
            lambda epoch: self._report_progress(epoch / max_epochs / 2),
            compute_validation_score,
        )
        return Holdout(fit, epoch_metrics[epochs - 1], *baseline, {"epochs": epochs})

    def _build_ann_index(self, pipeline: Pipeline, data: Dataset, rng: np.random.Generator) -> None:
        if not has_faiss():
            logger.warning("On Linux, faiss speeds up retrieval: run `pip install '.[faiss]'`.")
            return
        uses_sessions = TASKS[self.task].uses_sessions
        histories = data.group_by_session() if uses_sessions else data.group_by_user()
        rows = rng.permutation(len(histories))[:_INDEX_TUNING_QUERY_COUNT]
        _, query_vectors = pipeline.embed_histories(histories.select_rows(rows))
        item_vectors = pipeline.scorer.item_vectors.T.contiguous().cpu().numpy()
        pipeline.scorer.index.build_index(item_vectors, query_vectors)

    def _initialise_pipeline(
        self, config: Config, data: Dataset
    ) -> tuple[Pipeline, np.random.Generator]:
        rng = self._reset_random_state()
        scorer = MODELS[self.model].build_model(config)
        return build_pipeline(scorer, data, self.task, self.device, rng), rng

    def _reset_random_state(self) -> np.random.Generator:
        torch.manual_seed(self.seed)
        return np.random.default_rng(self.seed)

    def _report_progress(self, fraction: float) -> None:
        self.progress(self.spec.format_label(self.task), fraction)


class _FitMethod(NamedTuple):
    fit_pipeline: Callable[[Fitter, Config, Dataset], FitResult]
    uses_host_memory: bool  # its tables are in this machine's RAM, even with a GPU or Ray


_FIT_METHODS: dict[FitterName, _FitMethod] = {
    "single_stage": _FitMethod(Fitter._fit_single_stage, uses_host_memory=False),
    "two_stage": _FitMethod(Fitter._fit_two_stage, uses_host_memory=True),
}

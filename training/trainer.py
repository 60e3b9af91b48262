"""A training run: it fits and stores each task's pipeline, and applies the promotion check."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from sqlalchemy import Connection

from domain.dataset import Dataset
from engine.routing import COLD_START_TASK
from engine.serialization import deserialize_pipeline, serialize_pipeline
from models.registry import FALLBACK_MODEL, Task
from models.training_spec import TrainingSpec
from storage.database import Database
from storage.errors import UnusableModelError
from storage.model_store.store import ModelArtifact, ModelStore
from storage.repositories import catalogue, versions
from storage.repositories.versions import PipelineRecord, VersionRecord
from training.evaluation.holdout import Holdout, parse_holdout_score
from training.evaluation.tasks import TASKS, is_trained_by_auto
from training.fit.errors import InvalidTrainingRequestError
from training.fit.ray_executor import RayExecutor
from training.fitting import Fitter, ProgressCallback, ignore_progress
from training.loading import load_dataset
from training.promotion import check
from training.promotion.comparison import ActiveModel, ModelComparison, TrainingPosition

# A version that has no other task cannot serve lists.
_AUXILIARY_TASKS = {"predict", COLD_START_TASK}


@dataclass
class CandidateVersion:
    log_position: tuple[int, int]  # the event count and the last event id
    replaced_tasks: set[str]  # the tasks whose pipelines are not inherited from the active version
    pipelines: dict[str, PipelineRecord] = field(default_factory=dict)
    rejection_reasons: dict[str, str] = field(default_factory=dict)
    skipped_tasks: dict[str, str] = field(default_factory=dict)  # with the reason for each
    # Served instead, if the candidate is rejected and no version is active.
    fallbacks: dict[str, PipelineRecord] | None = None

    def skip_task(self, task: Task, reason: str) -> None:
        self.skipped_tasks[task] = reason
        self.replaced_tasks.remove(task)

    def publish_version(
        self, connection: Connection, *, activate: bool, force: bool
    ) -> VersionRecord:
        if activate and self.fallbacks:
            fallback = versions.create_version_record(self.fallbacks, self.log_position)
            versions.publish_version(connection, fallback, self.replaced_tasks, force=force)
        held_because = "; ".join(dict.fromkeys(self.rejection_reasons.values())) or None
        record = versions.create_version_record(
            self.pipelines, self.log_position, held_because, self.skipped_tasks
        )
        return versions.publish_version(
            connection, record, self.replaced_tasks, activate=activate, force=force
        )


@dataclass(frozen=True)
class Trainer:
    database: Database
    store: ModelStore
    device: torch.device
    seed: int = 0
    force: bool = False
    executor: RayExecutor | None = None
    # Check the candidate as if no version were active, since that one is about to be deleted.
    ignore_active_version: bool = False

    def train_version(
        self,
        specs: Mapping[Task, TrainingSpec],
        create_progress_callback: Callable[[list[str]], ProgressCallback],
    ) -> CandidateVersion:
        """Train `specs`. `create_progress_callback` receives the labels of the planned fits."""
        self.store.check_writable()
        catalogue.reinstate_withdrawn_items(self.database)
        data = load_dataset(self.database)
        active = None if self.ignore_active_version else versions.get_active_version(self.database)
        selected_specs = {
            task: spec
            for task, spec in specs.items()
            if spec.model != "auto" or is_trained_by_auto(task, data)
        }
        if not selected_specs:
            raise InvalidTrainingRequestError(
                f"no training data: none of the {len(data):,} events is positive feedback"
            )
        labels = [spec.format_label(task) for task, spec in selected_specs.items()]
        progress = create_progress_callback(labels)

        candidate = CandidateVersion((len(data), int(data.event.max())), replaced_tasks={*specs})
        fitters = {}
        for task, spec in selected_specs.items():
            fitter = Fitter(task, spec, self.device, self.seed, progress, self.executor)
            try:
                fitter.require_memory(data)
                fitters[task] = replace(fitter, is_memory_checked=True)
            except InvalidTrainingRequestError as error:
                if not _is_skippable(fitter):
                    raise
                candidate.skip_task(task, str(error))
        ordered_fitters = [fitters[task] for task in TASKS if task in fitters]
        self._add_pipelines(candidate, ordered_fitters, data, active)
        self._add_fallbacks(candidate, specs, data, active)
        return candidate

    def _add_pipelines(
        self,
        candidate: CandidateVersion,
        fitters: list[Fitter],
        data: Dataset,
        active: VersionRecord | None,
    ) -> None:
        previous_key = None
        for fitter in fitters:
            key = fitter.evaluation_task, fitter.spec
            if key != previous_key:  # a model that serves two tasks is fitted once
                holdout = None  # frees its pipeline before the next fit
                record, holdout = self._fit_and_store(fitter, data)
                previous_key = key
            reason = (
                None if self.force else self._get_rejection_reason(fitter, data, holdout, active)
            )
            if reason and _is_skippable(fitter):
                candidate.skip_task(fitter.task, reason)
                continue
            candidate.pipelines[fitter.task] = record
            if reason:
                candidate.rejection_reasons[fitter.task] = reason

    def _add_fallbacks(
        self,
        candidate: CandidateVersion,
        specs: Mapping[Task, TrainingSpec],
        data: Dataset,
        active: VersionRecord | None,
    ) -> None:
        """Add popularity models wherever no other pipeline would serve lists."""
        inherited_tasks = active.pipelines.keys() - candidate.replaced_tasks if active else set()
        if {*candidate.pipelines, *inherited_tasks} <= _AUXILIARY_TASKS:
            spec = specs.get("recommend", TrainingSpec())
            candidate.pipelines["recommend"] = self._build_fallback("recommend", spec, data)
        if active or not candidate.rejection_reasons:
            return
        candidate.fallbacks = {
            task: record
            for task, record in candidate.pipelines.items()
            if task not in candidate.rejection_reasons
        }
        for task, spec in specs.items():
            if task in candidate.rejection_reasons and not TASKS[task].is_optional:
                candidate.fallbacks[task] = self._build_fallback(task, spec, data)

    def _get_rejection_reason(
        self, fitter: Fitter, data: Dataset, holdout: Holdout | None, active: VersionRecord | None
    ) -> str | None:
        if reason := check.compare_with_baseline(fitter.model, holdout):
            return reason
        if not (active and (active_model := self._load_active_model(active, fitter))):
            return None
        if holdout and active_model.spec.model == FALLBACK_MODEL:  # it is the baseline
            return None
        with self.database.open_connection() as connection:
            user_attributes = catalogue.read_user_attributes(self.database, connection)
        comparison = ModelComparison(fitter, data, user_attributes)
        validation_fit = holdout.validation_fit if holdout else None
        if reason := comparison.get_rejection_reason(validation_fit, active_model):
            return reason
        return comparison.get_collapse_reason(holdout, active_model) if holdout else None

    def _load_active_model(self, active: VersionRecord, fitter: Fitter) -> ActiveModel | None:
        """Return the model of `active` for the task of `fitter`, unless it is absent or damaged."""
        if not (record := active.pipelines.get(fitter.task)):
            return None
        is_fallback = record["model"] == FALLBACK_MODEL
        spec = (
            TrainingSpec(model=FALLBACK_MODEL) if is_fallback else TrainingSpec(**record["recipe"])
        )
        try:
            pipeline = deserialize_pipeline(self.store.load_artifact(record["folder"]), self.device)
        except UnusableModelError:
            return None
        # Scores are comparable only within an evaluation task: sampled ranking gives higher ones.
        is_comparable = spec.get_evaluation_task(fitter.task) == fitter.evaluation_task
        score = parse_holdout_score(record["metrics"]) if is_comparable else None
        return ActiveModel(pipeline, spec, TrainingPosition(*record["trained_on"]), score)

    def _build_fallback(self, task: Task, spec: TrainingSpec, data: Dataset) -> PipelineRecord:
        """Fit a popularity model, and record it with `spec` so that the next run retries that."""
        fallback_spec = TrainingSpec(model=FALLBACK_MODEL)
        fitter = Fitter(task, fallback_spec, self.device, self.seed, ignore_progress)
        record, _ = self._fit_and_store(fitter, data)
        return {**record, "recipe": spec.model_dump()}

    def _fit_and_store(
        self, fitter: Fitter, data: Dataset
    ) -> tuple[PipelineRecord, Holdout | None]:
        """Fit and store one pipeline, and verify that the stored copy loads and returns scores."""
        pipeline, holdout = fitter.fit_pipeline(data)
        directory = versions.generate_directory_name(self.database, fitter.evaluation_task)
        record = PipelineRecord(
            folder=directory,
            model=fitter.model,
            recipe=fitter.spec.model_dump(),
            metrics=holdout.build_summary() if holdout else None,
            trained_on=[len(data), int(data.event.max()), time.time_ns() // 1000],
        )
        manifest, item_ids, arrays = serialize_pipeline(pipeline, fitter.model)
        counts = {"events": len(data), "users": data.user_count, "items": data.item_count}
        manifest = {**manifest, **record, "seed": fitter.seed, "data": counts}
        self.store.save_artifact(directory, ModelArtifact(manifest, item_ids, arrays))
        stored_pipeline = deserialize_pipeline(self.store.load_artifact(directory), self.device)
        check.require_finite_scores(stored_pipeline, fitter.task)
        return record, holdout


def _is_skippable(fitter: Fitter) -> bool:
    """Return whether `auto` added this optional task, whose failure must not block the others."""
    return fitter.spec.model == "auto" and TASKS[fitter.task].is_optional

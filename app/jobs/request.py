"""The training request that the CLI, the HTTP API and the dashboard share."""

from pydantic import Field

from domain.events import Id
from domain.validation import StrictModel
from models.registry import Task
from models.training_spec import Preset, TrainingSpec, plan_training
from storage.database import Database
from storage.repositories import versions


class TrainRequest(StrictModel):
    model: Id | None = Field(None, description="By default, the active version's models.")
    preset: Preset = None
    set: dict[Id, bool | int | float | Id | None] = Field({}, description="Model settings.")
    force: bool = Field(False, description="Activate the version without the promotion check.")

    def resolve_specs(self, database: Database) -> dict[Task, TrainingSpec]:
        """Return each task's spec. Without a `model`, they are based on the active version's."""
        active_version = versions.get_active_version(database)
        pipelines = active_version.pipelines if active_version else {}
        active_specs = {task: pipeline["recipe"] for task, pipeline in pipelines.items()}
        return plan_training(self.model, self.preset, self.set, active_specs)

"""The specification of what to train for a task: a model name, a preset and settings."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from domain.events import normalise_type_name
from domain.validation import get_error_message
from models.base.scorer import Config
from models.errors import TrainingSpecError
from models.registry import AUTO_MODELS, MODELS, Task

Preset = Literal["paper"] | None

_SPEC_SETTING_KEYS = {"budget", "weights"}  # `--set` keys that are fields of the spec itself.


class TrainingSpec(BaseModel, frozen=True):
    """Its field names are stored with each model version."""

    model: str = "auto"
    preset: Preset = None
    set: dict[str, Any] = {}  # The config's overrides, by `--set` key.
    budget: float | None = Field(None, gt=0, le=10**6)  # Seconds. By default, from the log's size.
    weights: dict[str, Annotated[float, Field(ge=0, le=1000)]] = {}  # By event type.

    @field_validator("weights", mode="before")
    @classmethod
    def _parse_weights(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        pairs = [pair.rpartition(":") for pair in value.split(",")]
        if not all(name.strip() for name, _, _ in pairs):
            raise ValueError("expected types and their weights, such as view:1,cart:3,purchase:5")
        return {normalise_type_name(name.strip()): weight for name, _, weight in pairs}

    def get_model_name(self, task: Task) -> str:
        return AUTO_MODELS[task] if self.model == "auto" else self.model

    def get_evaluation_task(self, task: Task) -> Task:
        """Return the task that validates the model. One fit serves both `recommend` and `rank`."""
        compatible_tasks = {task} if task in ("session", "predict") else {"recommend", "rank"}
        model_tasks = MODELS[self.get_model_name(task)].tasks
        return next(model_task for model_task in model_tasks if model_task in compatible_tasks)

    def format_label(self, task: Task) -> str:
        return f"{self.get_model_name(task)} ({self.get_evaluation_task(task)})"

    def build_config(self, task: Task) -> Config:
        entry = MODELS[self.get_model_name(task)]
        preset_settings = entry.paper_settings if self.preset else {}
        with _translate_validation_errors():
            return entry.config_class.model_validate({**preset_settings, **self.set})


@contextmanager
def _translate_validation_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        location = f"setting {first_error['loc'][0]}" if first_error["loc"] else "settings"
        raise TrainingSpecError(f"{location}: {get_error_message(first_error)}") from None


def get_setting_names(spec: TrainingSpec, task: Task) -> set[str]:
    """Return the `--set` keys that `spec` accepts for `task`."""
    entry = MODELS[spec.get_model_name(task)]
    names = entry.config_class.get_setting_keys()
    if spec.model == "auto" or entry.accepts_budget:
        names.add("budget")
    if task != "predict":
        names.add("weights")
    return names


def plan_training(
    model: str | None,
    preset: Preset,
    settings: Mapping[str, Any],
    active_specs: Mapping[str, Mapping[str, Any]],
) -> dict[Task, TrainingSpec]:
    """Return a validated spec for each task of `model`. If that is None, repeat `active_specs`.

    Each of `settings` applies to the models that have it.
    """
    if model is None:
        base_specs = {task: TrainingSpec(**active_specs.get(task, {})) for task in AUTO_MODELS}
    elif model == "auto":
        base_specs = dict.fromkeys(AUTO_MODELS, TrainingSpec())
    elif model in MODELS:
        base_specs = dict.fromkeys(MODELS[model].tasks, TrainingSpec(model=model))
    else:
        raise TrainingSpecError(
            f"there is no model {model!r}; the models are auto, {', '.join(MODELS)}"
        )

    specs = {}
    known_names: set[str] = set()
    for task, base_spec in base_specs.items():
        names = get_setting_names(base_spec, task)
        config_names = names - _SPEC_SETTING_KEYS
        overrides = {name: value for name, value in settings.items() if name in config_names}
        spec_settings = {
            name: settings.get(name, getattr(base_spec, name))
            for name in names & _SPEC_SETTING_KEYS
        }
        with _translate_validation_errors():
            specs[task] = TrainingSpec(
                model=base_spec.model,
                preset=preset or base_spec.preset,
                set=base_spec.set | overrides,
                **spec_settings,
            )
        specs[task].build_config(task)  # Rejects invalid values before any training starts.
        known_names |= names
    _require_known_settings(settings, known_names)
    return specs


def plan_model_training(
    models: Iterable[str], preset: Preset, settings: Mapping[str, Any]
) -> dict[str, dict[Task, TrainingSpec]]:
    """Return the specs of each of `models`. Each setting applies to the models that have it."""
    plans = {}
    known_names: set[str] = set()
    for model in models:
        defaults = plan_training(model, preset, {}, active_specs={})
        names = {name for task, spec in defaults.items() for name in get_setting_names(spec, task)}
        model_settings = {name: value for name, value in settings.items() if name in names}
        plans[model] = plan_training(model, preset, model_settings, active_specs={})
        known_names |= names
    _require_known_settings(settings, known_names)
    return plans


def _require_known_settings(settings: Mapping[str, Any], known_names: set[str]) -> None:
    for name in settings.keys() - known_names:
        name_list = ", ".join(sorted(known_names)) or "none"
        raise TrainingSpecError(f"there is no setting {name!r}; the settings are: {name_list}")

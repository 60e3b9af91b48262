"""Starts, measures and stops experiments, for the admin routes and the dashboard."""

from datetime import datetime

from pydantic import Field

from app.admin import models
from app.errors import ConflictError, InvalidOptionError, NotFoundError
from app.experiments.clicks import build_click_rule
from app.experiments.design import Design
from app.experiments.results import Results, compute_results
from domain.feedback import get_type_names
from engine.recommender import Recommender
from storage.database import Database
from storage.model_store.store import ModelStore
from storage.repositories import experiments, scenarios

_MAX_RUNNING_EXPERIMENTS = 5


class Experiment(Design):
    started_at: datetime
    stopped_at: datetime | None
    results: Results | None = Field(description="In a listing, null for a running experiment.")


def list_experiments(database: Database) -> list[Experiment]:
    return [
        Experiment(
            **record.design,
            started_at=record.started_at,
            stopped_at=record.stopped_at,
            results=record.results,
        )
        for record in experiments.list_experiments(database)
    ]


def require_experiment(database: Database, name: str) -> Experiment:
    for experiment in list_experiments(database):
        if experiment.name == name:
            return experiment
    raise NotFoundError(f"there is no experiment {name!r}")


def measure_experiment(database: Database, name: str, recommender: Recommender) -> Experiment:
    """Return the experiment with its results. `recommender` defines which ratings are negative."""
    experiment = require_experiment(database, name)
    if experiment.results is None:
        sums_by_arm = experiments.sum_metrics_by_arm(
            database, name, build_click_rule(recommender), get_type_names("purchase")
        )
        experiment.results = compute_results(experiment, sums_by_arm)
    return experiment


def start_experiment(
    database: Database, store: ModelStore, design: Design, recommender: Recommender
) -> Experiment:
    saved_scenarios = scenarios.load_scenarios(database)
    for name in _list_scenario_names(design):
        if name not in saved_scenarios:
            raise InvalidOptionError("scenario", f"there is no scenario {name!r}")
    for version in {arm.model_version for arm in design.arms if arm.model_version}:
        models.require_loadable_version(database, store, version)

    def check_conflicts(records: list[experiments.ExperimentRecord]) -> None:
        if any(record.name == design.name for record in records):
            raise ConflictError(f"the name {design.name!r} has been used: choose another")
        running_records = [record for record in records if record.stopped_at is None]
        for record in running_records:
            if record.design["scenario"] == design.scenario:
                message = f"{record.name!r} is running on the same requests: stop it first"
                raise ConflictError(message)
        if len(running_records) >= _MAX_RUNNING_EXPERIMENTS:
            raise ConflictError(f"at most {_MAX_RUNNING_EXPERIMENTS} experiments can run at once")

    experiments.start_experiment(database, design.name, design.model_dump(), check_conflicts)
    return measure_experiment(database, design.name, recommender)


def stop_experiment(database: Database, name: str, recommender: Recommender) -> Experiment:
    results = measure_experiment(database, name, recommender).results
    assert results is not None
    experiments.stop_experiment(database, name, results.model_dump())
    return measure_experiment(database, name, recommender)


def require_unused_scenario(database: Database, scenario: str) -> None:
    for experiment in list_experiments(database):
        if not experiment.stopped_at and scenario in _list_scenario_names(experiment):
            raise ConflictError(
                f"the experiment {experiment.name!r} uses the scenario {scenario!r}: stop it first"
            )


def _list_scenario_names(design: Design) -> list[str]:
    return [name for name in (design.scenario, *(arm.scenario for arm in design.arms)) if name]

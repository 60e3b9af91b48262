"""Reads, saves and deletes scenarios, for the admin routes and the dashboard."""

from fastapi.concurrency import run_in_threadpool

from app.admin.experiments import require_unused_scenario
from app.errors import ConflictError, NotFoundError
from app.serving.options import Scenario
from app.serving.requests import ListRequest
from app.serving.worker import Worker
from storage.database import Database
from storage.repositories import scenarios

_MAX_SCENARIOS = 200


def require_scenario(database: Database, name: str) -> Scenario:
    if (options := scenarios.load_scenarios(database).get(name)) is None:
        raise NotFoundError(f"there is no scenario {name!r}")
    return Scenario(**options)


async def save_scenario(worker: Worker, name: str, scenario: Scenario) -> None:
    """Store `scenario` under `name`, after a test request to `worker` validates its attributes."""
    options = scenario.model_dump(exclude_unset=True, exclude_none=True)
    await worker.process_requests([ListRequest("recommend", options)])
    if len({name, *worker.model_manager.scenarios}) > _MAX_SCENARIOS:
        raise ConflictError(f"there may be at most {_MAX_SCENARIOS} scenarios")
    await run_in_threadpool(scenarios.save_scenario, worker.database, name, options)


def delete_scenario(database: Database, name: str) -> Scenario:
    """Delete and return the scenario `name`, unless a running experiment uses it."""
    scenario = require_scenario(database, name)
    require_unused_scenario(database, name)
    scenarios.save_scenario(database, name, None)
    return scenario

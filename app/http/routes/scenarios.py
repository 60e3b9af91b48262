"""The admin routes for scenarios, which are list options saved under a name."""

from typing import Annotated

from fastapi import Body, Request

from app.admin import scenarios
from app.http.route_classes import RoleRouter
from app.http.schemas import ScenarioList
from app.serving.options import Scenario
from app.serving.worker import get_worker
from domain.events import Id
from storage.repositories.scenarios import load_scenarios

router = RoleRouter(role="admin", prefix="/admin/scenarios", tags=["admin"])

_EXAMPLE = {"k": 4, "mode": "together", "filter": "price < 30", "pinned": ["glass-teapot"]}


@router.get("")
def list_scenarios(request: Request) -> ScenarioList:
    return ScenarioList.model_validate({"scenarios": load_scenarios(get_worker(request).database)})


@router.get("/{name:path}")
def get_scenario(request: Request, name: Id) -> Scenario:
    return scenarios.require_scenario(get_worker(request).database, name)


@router.put("/{name:path}")
async def put_scenario(
    request: Request, name: Id, body: Annotated[Scenario, Body(examples=[_EXAMPLE])]
) -> Scenario:
    """Create or replace a scenario. It applies to every later request that names it."""
    await scenarios.save_scenario(get_worker(request), name, body)
    return body


@router.delete("/{name:path}")
def delete_scenario(request: Request, name: Id) -> Scenario:
    """Delete a scenario. Later requests that name it get 422."""
    return scenarios.delete_scenario(get_worker(request).database, name)

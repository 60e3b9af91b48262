"""The admin routes for A/B experiments."""

from typing import Annotated

from fastapi import Body, Request

from app.admin import experiments
from app.experiments.design import Design
from app.http.route_classes import RoleRouter
from app.http.schemas import ExperimentList
from app.serving.worker import get_worker
from domain.events import Id

router = RoleRouter(role="admin", prefix="/admin/experiments", tags=["experiments"])

_EXAMPLE = {
    "name": "launch",
    "arms": [{"name": "bestsellers", "bestsellers": True}, {"name": "model"}],
}


@router.post("", status_code=201)
def start_experiment(
    request: Request, body: Annotated[Design, Body(examples=[_EXAMPLE])]
) -> experiments.Experiment:
    """Assign users to the arms, starting with the next request."""
    worker = get_worker(request)
    recommender = worker.model_manager.recommender
    return experiments.start_experiment(worker.database, worker.model_store, body, recommender)


@router.get("")
def list_experiments(request: Request) -> ExperimentList:
    return ExperimentList(experiments=experiments.list_experiments(get_worker(request).database))


@router.get("/{name:path}", operation_id="experiment_results_admin_experiments__name__get")
def get_experiment(request: Request, name: Id) -> experiments.Experiment:
    """Return the current results. The intervals remain valid under continuous monitoring."""
    worker = get_worker(request)
    return experiments.measure_experiment(worker.database, name, worker.model_manager.recommender)


@router.post("/{name:path}/stop")
def stop_experiment(request: Request, name: Id) -> experiments.Experiment:
    """Serve the default lists to every user again, and store the current results as final."""
    worker = get_worker(request)
    return experiments.stop_experiment(worker.database, name, worker.model_manager.recommender)

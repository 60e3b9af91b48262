"""The pages that start and stop experiments and show their results."""

from collections.abc import Mapping
from functools import partial

from fastapi import APIRouter, Request, Response

from app.admin import experiments
from app.dashboard.pages import (
    HANDLED_ERRORS,
    Form,
    build_url,
    describe_error,
    redirect_to,
    render_page,
)
from app.dashboard.stats_cache import get_stats_cache
from app.experiments.design import Design
from app.serving.worker import get_worker
from domain.events import Id
from storage.repositories import scenarios, versions

router = APIRouter(prefix="/dashboard")


@router.get("/experiments")
def list_experiments(request: Request) -> Response:
    return _render_list_page(request, {"control": "bestsellers", "share": "50"})


@router.post("/experiments")
def start_experiment(request: Request, form: Form) -> Response:
    share = form.get("share", "")
    is_percentage = share.isdecimal() and len(share) < 3
    weights = (100 - int(share), int(share)) if is_percentage else (0, 0)  # 0 fails validation
    arms = [
        {"name": name, "weight": weight, **_parse_arm(form.get(name, ""))}
        for name, weight in zip(("control", "challenger"), weights, strict=True)
    ]
    fields = {name: form[name] for name in ("name", "metric", "scenario") if name in form}
    worker = get_worker(request)
    try:
        design = Design.model_validate({**fields, "arms": arms})
        recommender = worker.model_manager.recommender
        experiments.start_experiment(worker.database, worker.model_store, design, recommender)
    except HANDLED_ERRORS as error:
        return _render_list_page(request, form, *describe_error(error))
    return redirect_to(build_url("experiment", name=design.name))


@router.get("/experiment")
def show_experiment(request: Request, name: Id) -> Response:
    worker = get_worker(request)
    experiment = experiments.require_experiment(worker.database, name)
    is_refreshing = False
    if not experiment.results:
        recommender = worker.model_manager.recommender
        measure = partial(experiments.measure_experiment, worker.database, name, recommender)
        cache_key = (name, experiment.started_at)
        measured, is_refreshing = get_stats_cache(request).get_or_compute(cache_key, measure)
        experiment.results = measured.results if measured else None
    return render_page(request, "experiment", experiment=experiment, is_refreshing=is_refreshing)


@router.post("/experiment/stop")
def stop_experiment(request: Request, name: Id) -> Response:
    worker = get_worker(request)
    experiments.stop_experiment(worker.database, name, worker.model_manager.recommender)
    return redirect_to(build_url("experiment", name=name))


def _parse_arm(choice: str) -> dict[str, object]:
    """Parse `choice`: FIELD:VALUE, FIELD for a boolean field, or empty for the default lists."""
    field, _, value = choice.partition(":")
    return {field: value or True} if field else {}


def _render_list_page(
    request: Request, fields: Mapping[str, str], status_code: int = 200, error: str | None = None
) -> Response:
    database = get_worker(request).database
    return render_page(
        request,
        "experiments",
        status_code,
        experiments=experiments.list_experiments(database),
        versions=[record.version for record in versions.list_versions(database)],
        scenarios=sorted(scenarios.load_scenarios(database)),
        fields=fields,
        error=error,
    )

"""The liveness and readiness probes, and the Prometheus metrics."""

from fastapi import HTTPException, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from app.device import probe_device
from app.http.route_classes import RoleRouter
from app.http.schemas import Health, Readiness
from app.monitoring import metrics
from app.serving.worker import Worker, get_worker

router = RoleRouter(role="public", tags=["probes"])
metrics_router = RoleRouter(role="api", tags=["probes"])


@router.get("/health", operation_id="health_health_get")
async def check_health(request: Request) -> Health:
    """Return 200 if the process is alive and its GPU, if it uses one, runs kernels."""
    _require_working_device(get_worker(request))
    return Health()


@router.get("/ready", operation_id="ready_ready_get")
async def check_readiness(request: Request) -> Readiness:
    """Return 503 if no model is loaded, or the active version is missing from the model store."""
    worker = get_worker(request)
    _require_working_device(worker)
    await worker.refresh_state()
    manager = worker.model_manager
    if manager.is_active_version_missing:
        raise HTTPException(
            503,
            "the active version is missing from this service's model store: give all processes "
            "of one database the same NEXTPICK_MODEL_STORE, or train again",
        )
    if not (version := manager.recommender.name):
        raise HTTPException(503, "no model is loaded: run `nextpick train`, or POST /admin/retrain")
    return Readiness(model_version=version, degraded=["model"] if manager.is_stale else [])


@metrics_router.get(
    "/metrics", response_class=PlainTextResponse, operation_id="prometheus_metrics_metrics_get"
)
def export_metrics(request: Request) -> PlainTextResponse:
    """Return the totals over all of this service's workers, in Prometheus' text format."""
    text = metrics.render_exposition(get_worker(request).database)
    return PlainTextResponse(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _require_working_device(worker: Worker) -> None:
    if error := probe_device(worker.device):
        raise HTTPException(503, f"{error}; restart the worker")

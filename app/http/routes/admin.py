"""The admin routes for training jobs and model versions."""

from typing import Annotated

from fastapi import Body, Request

from app.admin import models
from app.http.route_classes import RoleRouter
from app.http.schemas import QueuedJob
from app.jobs import admin as jobs
from app.jobs.request import TrainRequest
from app.serving.worker import get_worker
from domain.events import Id
from storage.repositories import versions

router = RoleRouter(role="admin", prefix="/admin", tags=["admin"])

_EXAMPLES = [{}, {"model": "dccf", "set": {"width": 128}}]


@router.post("/retrain", status_code=202, operation_id="retrain_admin_retrain_post")
def enqueue_training(
    request: Request, body: Annotated[TrainRequest | None, Body(examples=_EXAMPLES)] = None
) -> QueuedJob:
    """Queue a training job. Its model is activated if it passes the promotion check."""
    return QueuedJob(job_id=jobs.enqueue_job(get_worker(request).database, body or TrainRequest()))


@router.get("/jobs", operation_id="latest_jobs_admin_jobs_get")
def list_jobs(request: Request) -> jobs.Jobs:
    """List the latest 100 jobs, newest first."""
    return jobs.list_jobs(get_worker(request).database)


@router.get("/jobs/{job_id}", operation_id="job_admin_jobs__job_id__get")
def get_job(request: Request, job_id: Id) -> jobs.Job:
    return jobs.require_job(get_worker(request).database, job_id)


@router.post("/jobs/{job_id}/cancel", operation_id="cancel_admin_jobs__job_id__cancel_post")
def cancel_job(request: Request, job_id: Id) -> jobs.Job:
    """Stop a job that is queued or running. The active version does not change."""
    return jobs.cancel_job(get_worker(request).database, job_id)


@router.get("/models", operation_id="models_admin_models_get")
def list_versions(request: Request) -> models.ModelVersions:
    """List every version, newest first."""
    return models.list_versions(get_worker(request).database)


@router.post(
    "/models/{version}/activate", operation_id="activate_admin_models__version__activate_post"
)
def activate_version(request: Request, version: Id) -> models.ModelVersion:
    """Serve every later list from `version`. Activating an older version pauses promotion."""
    worker = get_worker(request)
    return models.activate_version(worker.database, worker.model_store, version)


@router.post("/models/resume", operation_id="resume_admin_models_resume_post")
def resume_promotion(request: Request) -> models.ModelVersions:
    """Resume the automatic promotion of new versions after a rollback."""
    database = get_worker(request).database
    versions.resume_promotion(database)
    return models.list_versions(database)

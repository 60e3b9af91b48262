"""The page of model versions and training jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.admin import models
from app.dashboard.pages import Form, build_url, redirect_to, render_page
from app.jobs import admin
from app.jobs.request import TrainRequest
from app.serving.worker import get_worker
from domain.events import Id
from models.registry import MODELS
from storage.repositories import versions

router = APIRouter(prefix="/dashboard/models")

_MAX_LISTED_JOBS = 8


@router.get("")
def show_models(request: Request) -> Response:
    database = get_worker(request).database
    # Jobs are read first, so that the version of a job that has just finished is listed.
    jobs = admin.list_jobs(database).jobs[:_MAX_LISTED_JOBS]
    return render_page(
        request,
        "models",
        version_list=models.list_versions(database),
        jobs=jobs,
        is_refreshing=any(job.status in ("queued", "running") for job in jobs),
        model_names=["auto", *MODELS],
    )


@router.post("/retrain")
def enqueue_training_job(request: Request, form: Form) -> Response:
    admin.enqueue_job(get_worker(request).database, TrainRequest.model_validate(dict(form)))
    return redirect_to(build_url("models"))


@router.post("/cancel")
def cancel_job(request: Request, job_id: Annotated[Id, Query(alias="job")]) -> Response:
    admin.cancel_job(get_worker(request).database, job_id)
    return redirect_to(build_url("models"))


@router.post("/activate")
def activate_version(request: Request, version: Id) -> Response:
    worker = get_worker(request)
    models.activate_version(worker.database, worker.model_store, version)
    return redirect_to(build_url("models"))


@router.post("/resume")
def resume_promotion(request: Request) -> Response:
    versions.resume_promotion(get_worker(request).database)
    return redirect_to(build_url("models"))

"""Enqueues, lists and cancels jobs, for the CLI, the admin routes and the dashboard."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from app.errors import ConflictError, NotFoundError
from app.jobs.request import TrainRequest
from storage.database import Database
from storage.repositories import jobs

_MAX_LISTED_JOBS = 100


class Job(BaseModel):
    job_id: str
    status: jobs.Status
    progress: float = Field(description="From 0 to 1.")
    created_at: datetime
    origin: jobs.Origin
    request: TrainRequest
    version: str | None = Field(description="The model version that the job created.")
    metrics: dict[str, Any] | None = Field(description="The holdout metrics, by task.")
    reason: str | None = Field(description="Why the job failed, was held or skipped a task.")


class Jobs(BaseModel):
    jobs: list[Job]


def enqueue_job(database: Database, request: TrainRequest) -> str:
    """Validate `request`, add it to the job queue, and return the job id."""
    request.resolve_specs(database)
    return jobs.enqueue_job(database, request.model_dump())


def list_jobs(database: Database) -> Jobs:
    return Jobs(jobs=[Job(**row) for row in jobs.list_recent_jobs(database, _MAX_LISTED_JOBS)])


def require_job(database: Database, job_id: str) -> Job:
    if not (row := jobs.find_job(database, job_id)):
        raise NotFoundError(f"there is no job {job_id!r}")
    return Job(**row)


def cancel_job(database: Database, job_id: str) -> Job:
    jobs.cancel_job(database, job_id)
    job = require_job(database, job_id)
    if job.status != "cancelled":
        raise ConflictError(f"job {job_id} has ended already: its status is {job.status}")
    return job

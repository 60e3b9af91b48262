"""Training jobs. Only the holder of the database's training lock starts or runs one."""

import time
from typing import Any, Literal, NamedTuple, get_args
from uuid import uuid4

from sqlalchemy import Column, ColumnElement, Connection, RowMapping, func, select

from storage.database import Database
from storage.database.schema import jobs, state
from storage.errors import JobOwnershipLostError

Status = Literal["queued", "running", "promoted", "held", "failed", "cancelled"]
Origin = Literal["api", "schedule", "command"]

_MAX_ATTEMPTS = 3
_MAX_CLOCK_SKEW_SECONDS = 60
_IS_UNFINISHED = jobs.c.status.in_(["queued", "running"])


class JobAttempt(NamedTuple):
    """One attempt at a job. Its updates fail once the job is cancelled or claimed again."""

    job_id: str
    attempt: int


def enqueue_job(database: Database, request: dict[str, Any], origin: Origin = "api") -> str:
    """Queue `request` and return the job id. An equal queued request is reused."""
    with database.begin_write(exclusive=True) as connection:
        for job in _read_unfinished_jobs(connection):
            if job["status"] == "queued" and job["request"] == request:
                return str(job["job_id"])
        return _insert_job(connection, request, origin, "queued").job_id


def enqueue_job_if_idle(database: Database, since: float, request: dict[str, Any]) -> None:
    with database.begin_write(exclusive=True) as connection:
        if _is_idle_since(connection, since):
            _insert_job(connection, request, "schedule", "queued")


def is_idle_since(database: Database, since: float) -> bool:
    """Return whether no job is unfinished, and the store and all jobs predate `since`."""
    with database.open_connection() as connection:
        return _is_idle_since(connection, since)


def claim_job(database: Database) -> JobAttempt | None:
    """Start the oldest queued job, if there is one."""
    with database.begin_write(exclusive=True) as connection:
        _recover_abandoned_jobs(connection)
        if not (queued_jobs := _read_unfinished_jobs(connection)):
            return None
        run = JobAttempt(queued_jobs[0]["job_id"], queued_jobs[0]["attempt"] + 1)
        values = {"status": "running", "attempt": run.attempt, "progress": 0}
        connection.execute(jobs.update().where(jobs.c.job_id == run.job_id).values(values))
        return run


def start_command_job(database: Database, request: dict[str, Any]) -> JobAttempt:
    """Start a job that the caller runs itself, ahead of the queued jobs."""
    with database.begin_write(exclusive=True) as connection:
        _recover_abandoned_jobs(connection)
        return _insert_job(connection, request, "command", "running")


def _recover_abandoned_jobs(connection: Connection) -> None:
    """Requeue or fail the running jobs. The caller holds the lock, so their process has died."""
    update = jobs.update().where(jobs.c.status == "running")
    is_retryable = (jobs.c.origin != "command") & (jobs.c.attempt < _MAX_ATTEMPTS)
    connection.execute(update.where(is_retryable).values(status="queued", progress=0))
    reason = "the training process was killed; it may have run out of memory"
    connection.execute(update.values(status="failed", reason=reason))


def update_job(connection: Connection, run: JobAttempt, **values: Any) -> None:
    """Store `values` for the attempt `run`. If it lost the job, raise to roll the caller back."""
    is_same_attempt = (jobs.c.job_id == run.job_id) & (jobs.c.attempt == run.attempt)
    update = jobs.update().where(is_same_attempt & (jobs.c.status == "running")).values(values)
    if not connection.execute(update).rowcount:
        raise JobOwnershipLostError(
            f"job {run.job_id} was cancelled, or claimed by another process"
        )


def is_running(database: Database, run: JobAttempt) -> bool:
    job = find_job(database, run.job_id)
    return job is not None and (job["status"], job["attempt"]) == ("running", run.attempt)


def cancel_job(database: Database, job_id: str) -> None:
    """Cancel the job `job_id`, unless it has already ended."""
    update = jobs.update().where((jobs.c.job_id == job_id) & _IS_UNFINISHED)
    with database.begin_write(exclusive=True) as connection:
        connection.execute(update.values(status="cancelled"))


def find_job(database: Database, job_id: str) -> RowMapping | None:
    with database.open_connection() as connection:
        return connection.execute(select(jobs).where(jobs.c.job_id == job_id)).mappings().first()


def list_recent_jobs(database: Database, limit: int) -> list[RowMapping]:
    created_at = jobs.c.created_at
    statement = select(jobs).order_by(_is_future(created_at), created_at.desc()).limit(limit)
    with database.open_connection() as connection:
        return list(connection.execute(statement).mappings())


def list_unfinished_jobs(database: Database) -> list[RowMapping]:
    with database.open_connection() as connection:
        return _read_unfinished_jobs(connection)


def count_jobs_by_status(database: Database) -> dict[str, int]:
    statement = select(jobs.c.status, func.count()).group_by(jobs.c.status)
    with database.open_connection() as connection:
        return dict.fromkeys(get_args(Status), 0) | dict(connection.execute(statement).all())


def _insert_job(
    connection: Connection, request: dict[str, Any], origin: Origin, status: Status
) -> JobAttempt:
    run = JobAttempt(uuid4().hex, attempt=0)
    values = {"created_at": time.time(), "request": request, "origin": origin, "status": status}
    connection.execute(jobs.insert().values(**run._asdict(), **values, progress=0))
    return run


def _is_idle_since(connection: Connection, since: float) -> bool:
    is_busy = select(jobs).where(_IS_UNFINISHED | _is_recent(jobs.c.created_at, since)).exists()
    return bool(connection.scalar(select(~_is_recent(state.c.created_at, since) & ~is_busy)))


def _is_recent(created_at: Column[float], since: float) -> ColumnElement[bool]:
    """A time in the future was recorded while the clock was wrong, so it is not recent."""
    return (created_at > since) & ~_is_future(created_at)


def _is_future(created_at: Column[float]) -> ColumnElement[bool]:
    return created_at > time.time() + _MAX_CLOCK_SKEW_SECONDS


def _read_unfinished_jobs(connection: Connection) -> list[RowMapping]:
    statement = select(jobs).where(_IS_UNFINISHED).order_by(jobs.c.created_at)
    return list(connection.execute(statement).mappings())

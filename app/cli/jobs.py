"""`nextpick jobs` and `nextpick worker`."""

import logging
import signal
import threading

import typer

from app.cli.options import JsonOption, open_configured_database, validate_id

cli = typer.Typer(help="List and cancel training jobs.", no_args_is_help=True)


def run_worker() -> None:
    """Run scheduled and requested training jobs. Requires the database and the model store."""
    from app.device import select_device
    from app.jobs.runner import run_jobs_in_background
    from app.monitoring.logs import start_logging
    from app.settings import load_settings
    from storage.database import open_database
    from storage.model_store.store import ModelStore

    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    settings = load_settings()
    start_logging(settings)
    select_device(settings.device)
    ModelStore(settings.models).check_writable()
    with run_jobs_in_background(settings, open_database(settings.database)):
        logging.getLogger("nextpick").info("waiting for jobs")
        stop_event.wait()


@cli.command("list")
def list_jobs(as_json: JsonOption = False) -> None:
    """List the latest jobs, newest first."""
    from app.jobs import admin

    result = admin.list_jobs(open_configured_database())
    lines = [
        f"{job.job_id}  {job.created_at:%Y-%m-%d %H:%M}  {job.origin:<8}  {job.status:<9}  "
        + (f"{job.progress:.0%}" if job.status == "running" else job.reason or job.version or "")
        for job in result.jobs
    ]
    print(result.model_dump_json() if as_json else "\n".join(lines) or "There are no jobs yet.")


@cli.command("cancel")
def cancel_job(job_id: str) -> None:
    """Cancel a queued or running job. The active version does not change."""
    from app.jobs import admin

    admin.cancel_job(open_configured_database(), validate_id("JOB_ID", job_id))
    print(f"Job {job_id} is cancelled.")

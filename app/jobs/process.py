"""The child process of a job: `python -P -m app.jobs.process JOB_ID ATTEMPT`."""

import logging
import os
import sys
import threading

from app.priority import lower_process_priority

logger = logging.getLogger("nextpick")


def _exit_with_runner() -> None:
    """Exit when standard input closes: the runner, which held the training lock, has then died."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def run_job(job_id: str, attempt_number: int) -> None:
    """Execute the claimed job `job_id`, and exit with status 1 if it fails."""
    # Imported here, so that PyTorch's threads inherit the lowered priority.
    from app.device_errors import describe_device_error
    from app.jobs.execute import EXPECTED_ERRORS, create_trainer, execute_job, record_failure
    from app.jobs.model_expiry import is_active_version_expiring
    from app.jobs.request import TrainRequest
    from app.monitoring.logs import start_logging
    from app.settings import load_settings
    from storage.database import create_database_client
    from storage.repositories import jobs

    settings = load_settings()
    start_logging(settings)
    database = create_database_client(settings.database)
    attempt = jobs.JobAttempt(job_id, attempt_number)
    try:
        with record_failure(database, attempt):
            job = jobs.find_job(database, job_id)
            assert job is not None
            request = TrainRequest(**job["request"])
            is_replacement = job["origin"] == "schedule" and is_active_version_expiring(database)
            trainer = create_trainer(
                settings, database, force=request.force, ignore_active_version=is_replacement
            )
            execute_job(attempt, trainer, request.resolve_specs(database))
    except Exception as error:
        message = describe_device_error(error)
        is_expected = bool(message) or isinstance(error, EXPECTED_ERRORS)
        logger.error("%s", message or error, exc_info=not is_expected, extra=attempt._asdict())
        sys.exit(1)


if __name__ == "__main__":
    lower_process_priority()
    threading.Thread(target=_exit_with_runner, daemon=True).start()
    run_job(job_id=sys.argv[1], attempt_number=int(sys.argv[2]))

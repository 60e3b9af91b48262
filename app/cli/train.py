"""`nextpick train`."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.import_files import build_import_options, format_import_counts, import_and_report
from app.cli.options import (
    MODEL_HELP,
    BudgetOption,
    DecimalOption,
    EncodingOption,
    ItemsOption,
    JsonOption,
    PresetOption,
    SeedOption,
    SetOption,
    SheetOption,
    UsersOption,
    open_configured_database,
    parse_model_settings,
)
from app.cli.train_output import format_training_result
from app.priority import lower_process_priority

if TYPE_CHECKING:
    from app.jobs.request import TrainRequest
    from storage.database import Database

_LOCK_POLL_SECONDS = 0.2


def train_models(
    model_name: Annotated[
        str | None,
        typer.Option("--model", help=f"{MODEL_HELP} Default: the active version's models."),
    ] = None,
    preset: PresetOption = None,
    setting_pairs: SetOption = None,
    budget: BudgetOption = None,
    items_path: ItemsOption = None,
    users_path: UsersOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = "utf-8-sig",
    sheets: SheetOption = None,
    force: Annotated[bool, typer.Option("--force", help="Skip the promotion check.")] = False,
    activate: Annotated[bool, typer.Option(help="Activate the new version.")] = True,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Train a version on the event log, and activate it if it passes the promotion check."""
    lower_process_priority()
    from pydantic import ValidationError

    from app.jobs.request import TrainRequest

    model_settings = parse_model_settings(setting_pairs, budget)
    try:
        request = TrainRequest.model_validate(
            {"model": model_name, "preset": preset, "set": model_settings, "force": force}
        )
    except ValidationError as error:
        last_error = error.errors()[-1]
        raise typer.BadParameter(f"{last_error['loc'][0]}: {last_error['msg']}") from None
    database = open_configured_database()
    request.resolve_specs(database)  # rejects an invalid request before the import
    if items_path or users_path:
        options = build_import_options(encoding, sheets, decimal)
        counts = import_and_report(
            database, [], options, items_path=items_path, users_path=users_path
        )
        print(format_import_counts(counts), file=sys.stderr)
    train_in_process(request, seed=seed, activate=activate, as_json=as_json)


def train_in_process(
    request: TrainRequest, *, seed: int = 0, activate: bool = True, as_json: bool = False
) -> None:
    """Wait until no other job is running, execute `request` as a job, and print the result."""
    from app.admin.models import describe_version
    from app.cli.progress import TrainingProgress
    from app.jobs.execute import create_trainer, execute_job, record_failure
    from app.settings import load_settings
    from storage.errors import ModelStoreDownError
    from storage.repositories import jobs, versions

    settings = load_settings()
    database = open_configured_database()
    trainer = create_trainer(settings, database, seed=seed, force=request.force)
    with _acquire_training_lock(database):
        attempt = jobs.start_command_job(database, request.model_dump())
        with (
            record_failure(database, attempt),
            TrainingProgress() as progress,
            _print_feedback_summary(),
        ):
            specs = request.resolve_specs(database)
            record = execute_job(
                attempt, trainer, specs, progress.create_callback, activate=activate
            )
    try:
        versions.prune_versions(database, trainer.store, settings.keep_versions)
    except ModelStoreDownError as error:  # the version is published, and the next pruning retries
        print(f"Old models were not deleted: {error}", file=sys.stderr)
    version = describe_version(record, versions.get_active_version(database))
    print(
        version.model_dump_json() if as_json else "\n".join(format_training_result(version, specs))
    )


@contextmanager
def _print_feedback_summary() -> Iterator[None]:
    """Print the line that `load_dataset` logs, which a background job writes to its log."""
    logger = logging.getLogger("nextpick.feedback")
    handler = logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextmanager
def _acquire_training_lock(database: Database) -> Iterator[None]:
    for retry_count in count():
        with database.try_training_lock() as is_acquired:
            if is_acquired:
                yield
                return
        if retry_count == 0:
            print("Waiting for another job to end: see `nextpick jobs list`.", file=sys.stderr)
        time.sleep(_LOCK_POLL_SECONDS)

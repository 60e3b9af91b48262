"""Registers the commands, and maps expected errors to a message and an exit status."""

import os
import sys
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from app.cli import (
    evaluate,
    events,
    import_files,
    imports,
    jobs,
    keys,
    models,
    recommend,
    report,
    serve,
    status,
    train,
)
from app.device_errors import describe_device_error
from app.platform_support import require_supported_platform

# A wrapper or a container's command may set these, and its caller override them.
_OVERRIDABLE_FLAGS = {"--host", "--port", "--workers"}


class _SingleValueCommand(TyperCommand):
    """Rejects a single-value option that is given twice. Typer would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and _loses_values(option):
                raise typer.BadParameter(f"expected once, given {count} times", ctx, option)
        return super().parse_args(ctx, args)


def _loses_values(option: TyperOption) -> bool:
    """A flag has two values only if it has a negative form, such as --no-activate."""
    if _OVERRIDABLE_FLAGS.intersection(option.opts):
        return False
    return bool(option.secondary_opts) if option.is_flag else not option.multiple


def _reject_repeated_options(application: typer.Typer) -> None:
    """Apply the check to every command that `application` and its groups have registered."""
    for command in application.registered_commands:
        command.cls = _SingleValueCommand
    for group in application.registered_groups:
        assert group.typer_instance
        _reject_repeated_options(group.typer_instance)


cli = typer.Typer(
    help="Self-hosted recommendations: import an event log, train, serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.command("run")(serve.import_train_and_serve)
cli.command("import")(import_files.import_files)
cli.command("export")(imports.export_data)
cli.command("train")(train.train_models)
cli.command("serve")(serve.serve_api)
cli.command("evaluate")(evaluate.evaluate_models)
cli.command("report")(report.write_report)
cli.command("recommend")(recommend.write_recommendations)
cli.command("worker")(jobs.run_worker)
cli.command("status")(status.print_status)
cli.add_typer(models.cli, name="models")
cli.add_typer(jobs.cli, name="jobs")
cli.add_typer(events.cli, name="events")
cli.add_typer(imports.cli, name="imports")
cli.add_typer(keys.cli, name="keys")
_reject_repeated_options(cli)


def main() -> None:
    require_supported_platform()
    # PyTorch's idle threads otherwise spin, which slows training fourfold beside a busy service.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        cli(prog_name="nextpick")
    except Exception as error:
        if message := describe_device_error(error):
            sys.exit(f"Error: {message}")
        if not (exit_status := _get_exit_status(error)):
            raise
        print(f"Error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(exit_status)


def _get_exit_status(error: Exception) -> int | None:
    """Return 2 for invalid usage or input, 1 for an expected failure, and otherwise None."""
    from app.errors import ConflictError, NotFoundError
    from app.settings import SettingsError
    from models.errors import TrainingSpecError
    from storage.errors import BadFileError, StorageError
    from training.fit.errors import InvalidTrainingRequestError, TrainingError

    usage_errors = SettingsError | TrainingSpecError | NotFoundError | ConflictError
    if isinstance(error, usage_errors | BadFileError | InvalidTrainingRequestError):
        return 2
    return 1 if isinstance(error, StorageError | TrainingError | OSError | MemoryError) else None

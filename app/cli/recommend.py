"""`nextpick recommend`."""

import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from app.cli.options import VersionOption, open_configured_database, validate_id

if TYPE_CHECKING:
    from app.serving.requests import Options


def write_recommendations(
    user_ids: Annotated[list[str] | None, typer.Argument(metavar="[USER]...")] = None,
    all_users: Annotated[bool, typer.Option("--all", help="Write a list for every user.")] = False,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out",
            dir_okay=False,
            help="A .parquet or .csv file. Default: CSV on standard output.",
        ),
    ] = None,
    k: Annotated[int | None, typer.Option(help="The length of each list. Default: 10.")] = None,
    seen: Annotated[
        Literal["auto", "exclude", "include"] | None,
        typer.Option(help="Whether lists include seen items."),
    ] = None,
    filter_expression: Annotated[
        str | None, typer.Option("--filter", help="An item filter, such as 'price < 20'.")
    ] = None,
    boost: Annotated[list[str] | None, typer.Option(metavar="'FILTER ^ FACTOR'")] = None,
    diversify: Annotated[list[str] | None, typer.Option(metavar="ATTRIBUTE:N")] = None,
    scenario: Annotated[str | None, typer.Option(help="The name of a saved scenario.")] = None,
    version: VersionOption = None,
    worker_count: Annotated[
        int | None,
        typer.Option("--workers", min=1, max=256, help="The process count. Default: one per core."),
    ] = None,
) -> None:
    """Write the lists that GET /recommend returns, for the given users or for all."""
    if all_users == bool(user_ids):
        raise typer.BadParameter("give either user ids or --all")
    if output_path and output_path.suffix.lower() not in (".csv", ".parquet"):
        raise typer.BadParameter("the name must end in .parquet or .csv", param_hint="--out")
    if output_path and not output_path.parent.is_dir():
        raise typer.BadParameter(f"there is no directory {output_path.parent}", param_hint="--out")
    from app.admin.models import require_version
    from app.batch import output
    from app.batch.recommend import BatchSpec, load_batch_context, score_batch, score_batches
    from app.device import select_device
    from app.errors import InvalidOptionError
    from app.settings import load_settings
    from storage.repositories.users import iterate_user_id_batches
    from training.fit.ray_executor import RayExecutor

    rules = {"filter": filter_expression, "boost": boost, "diversify": diversify}
    options = _validate_request(user_ids or [], k=k, seen=seen, scenario=scenario, **rules)
    settings = load_settings()
    database = open_configured_database()
    store_root = settings.models
    # The paths are absolute, since Ray's workers have their own working directories.
    spec = BatchSpec(
        database_url=_make_url_absolute(settings.database),
        model_store_root=store_root.absolute() if isinstance(store_root, Path) else store_root,
        device=select_device(settings.device),
        version=require_version(database, version and validate_id("--version", version)).version,
        explicit_options=options,
        escape_formulas=not output.is_parquet(output_path),
    )
    database.engine.dispose()  # a forked process must inherit no connection
    try:
        load_batch_context(spec)
    except InvalidOptionError as error:
        option_name, cause = error.args
        raise typer.BadParameter(cause, param_hint=f"--{option_name}") from None
    if user_ids:
        chunks = score_batches(spec, [[*dict.fromkeys(user_ids)]], process_count=1)
    elif settings.ray_address:
        executor = RayExecutor(settings.ray_address, spec.device)
        chunks = executor.map_tasks(
            score_batch, spec, iterate_user_id_batches(database), threaded=False
        )
    else:
        process_count = worker_count or os.process_cpu_count() or 1
        chunks = score_batches(spec, iterate_user_id_batches(database), process_count)
    if output_path:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so temporary files are deleted
        output.write_output_file(output_path, chunks)
        print(f"Wrote {output_path}, from version {spec.version}.")
    else:
        stream = sys.stdout.buffer
        with redirect_stdout(sys.stderr):  # Ray prints notices, which must not mix with the rows
            stream.write(output.CSV_HEADER)
            stream.writelines(chunks)


def _validate_request(user_ids: list[str], **options: object) -> Options:
    """Validate `user_ids` and `options` as the HTTP API does, and return the explicit options."""
    from pydantic import TypeAdapter, ValidationError

    from app.serving.options import ListOptions
    from domain.events import Id
    from domain.validation import get_error_message

    try:
        TypeAdapter(list[Id]).validate_python(user_ids)
        explicit_options = {name: value for name, value in options.items() if value is not None}
        return ListOptions.model_validate(explicit_options).get_explicit_options()
    except ValidationError as error:
        first_error = error.errors()[0]
        location = first_error["loc"][0]
        hint = f"--{location}" if isinstance(location, str) else "USER"
        raise typer.BadParameter(get_error_message(first_error), param_hint=hint) from None


def _make_url_absolute(database_url: str) -> str:
    """Return `database_url` with an absolute path, if it refers to a SQLite file."""
    from sqlalchemy import make_url

    url = make_url(database_url)
    if url.drivername != "sqlite":
        return database_url
    return url.set(database=str(Path(url.database or "").absolute())).render_as_string()

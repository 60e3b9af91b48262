"""`nextpick imports` and `nextpick export`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import JsonOption, open_configured_database

cli = typer.Typer(help="List and undo imports.", no_args_is_help=True)


@cli.command("list")
def list_imports(as_json: JsonOption = False) -> None:
    """List all imports, newest first."""
    from app.admin import imports

    result = imports.list_imports(open_configured_database())
    if as_json:
        print(result.model_dump_json())
        return
    print(f"{'ID':>4}  {'When (UTC)':16}  {'Kind':6}  {'Rows':>10}  {'Stored':>10}  Files")
    for record in result.imports:
        stored = "undone" if record.undone_at else f"{record.stored:,}"
        print(
            f"{record.import_id:>4}  {record.created_at:%Y-%m-%d %H:%M}  {record.kind:6}  "
            f"{record.rows:>10,}  {stored:>10}  {', '.join(record.files)}"
        )


@cli.command("undo")
def undo_import(
    import_id: Annotated[int, typer.Argument(metavar="ID")], as_json: JsonOption = False
) -> None:
    """Revert an import. Rows that another import also supplied are kept."""
    from app.admin import imports

    result = imports.undo_import(open_configured_database(), import_id)
    message = f"Reverted {result.undone:,} rows. The next training run updates the models."
    print(result.model_dump_json() if as_json else message)


def export_data(
    output_directory: Annotated[Path, typer.Argument(metavar="DIR")],
    force: Annotated[
        bool, typer.Option("--force", help="Replace even a larger export, or another store's.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write events, items, users, scenarios and erasures, for `nextpick import DIR` to read."""
    from storage.transfer.export_directory import export_store

    _require_existing_store()
    row_counts = export_store(open_configured_database(), output_directory, force=force)
    summary = ", ".join(f"{row_count:,} {kind}" for kind, row_count in row_counts.items())
    print(json.dumps(row_counts) if as_json else f"Wrote {summary} to {output_directory}.")


def _require_existing_store() -> None:
    from sqlalchemy import make_url

    from app.errors import NotFoundError
    from app.settings import load_settings
    from storage.database import create_database_client
    from storage.database.schema import state

    database_url = load_settings().database
    url = make_url(database_url)
    # Connecting to a SQLite file would create it.
    is_missing_file = url.get_backend_name() == "sqlite" and not Path(url.database or "").exists()
    if is_missing_file or not create_database_client(database_url).has_table(state):
        raise NotFoundError(
            f"there is no store to export at {url.set(query={})}: "
            "set NEXTPICK_HOME or NEXTPICK_DATABASE_URL"
        )

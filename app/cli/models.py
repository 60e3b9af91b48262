"""`nextpick models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import (
    JsonOption,
    VersionOption,
    open_configured_database,
    open_model_store,
    validate_id,
)

if TYPE_CHECKING:
    from app.admin.models import ModelVersion

cli = typer.Typer(
    help="List, activate and prune model versions, and export embeddings.", no_args_is_help=True
)

_PAUSED_MESSAGE = "Promotion is paused: new versions are held until `nextpick models resume`."


@cli.command("list")
def list_versions(as_json: JsonOption = False) -> None:
    """List all versions, newest first. An asterisk marks the active one."""
    from app.admin import models

    result = models.list_versions(open_configured_database())
    lines = [_format_version(version) for version in result.models]
    if result.paused:
        lines.append(_PAUSED_MESSAGE)
    text = "\n".join(lines) or "There are no models yet: run `nextpick train`."
    print(result.model_dump_json() if as_json else text)


def _format_version(version: ModelVersion) -> str:
    models = ", ".join(
        f"{task}: {pipeline['model']}" for task, pipeline in version.pipelines.items()
    )
    line = (
        f"{'*' if version.active else ' '} {version.version}  {version.events:,} events  {models}"
    )
    is_held = version.held_because and not version.active
    return f"{line}  (held: {version.held_because})" if is_held else line


@cli.command("activate")
def activate_version(version: str) -> None:
    """Activate a version, also in a running service. Activating an older one pauses promotion."""
    from app.admin import models
    from storage.repositories import versions

    database = open_configured_database()
    models.activate_version(database, open_model_store(), validate_id("VERSION", version))
    print(f"Version {version} is live.")
    if versions.get_promotion_state(database).paused_because:
        print(_PAUSED_MESSAGE)


@cli.command("resume")
def resume_promotion() -> None:
    """Resume automatic promotion after a rollback."""
    from storage.repositories import versions

    versions.resume_promotion(open_configured_database())
    print("The next version that passes the promotion check will go live.")


@cli.command("prune")
def prune_versions(
    keep_count: Annotated[
        int | None,
        typer.Option(
            "--keep", min=0, help="How many of the newest to keep. Default: NEXTPICK_KEEP_VERSIONS."
        ),
    ] = None,
) -> None:
    """Delete old versions, except the active and the previous one."""
    from app.settings import load_settings
    from storage.repositories import versions

    if keep_count is None:
        keep_count = load_settings().keep_versions
    deleted_names = versions.prune_versions(
        open_configured_database(), open_model_store(), keep_count
    )
    print("\n".join(f"Deleted {name}." for name in deleted_names) or "No version was deleted.")


@cli.command("export")
def write_embeddings(
    output_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory.")
    ],
    version: VersionOption = None,
) -> None:
    """Write each model's user and item embeddings, with their ids."""
    from app.batch.embeddings import export_embeddings

    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise typer.BadParameter(f"{output_directory} is not an empty directory", param_hint="DIR")
    version = version and validate_id("--version", version)
    database = open_configured_database()
    for line in export_embeddings(database, open_model_store(), version, output_directory):
        print(line)

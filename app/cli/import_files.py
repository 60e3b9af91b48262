"""`nextpick import`, and the import step of the other commands that read files."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from app.cli.options import (
    DatesOption,
    DecimalOption,
    EncodingOption,
    ItemsOption,
    JsonOption,
    MapOption,
    SheetOption,
    UsersOption,
    open_configured_database,
    parse_pairs,
)

if TYPE_CHECKING:
    from storage.database import Database
    from storage.importing.options import ImportOptions
    from storage.transfer.reports import ImportReport

_SUMMARY = (
    "Read {read:,} {kind}: {stored:,} stored, {duplicates:,} duplicates, {rejected:,} rejected."
)
_DRY_RUN_SUMMARY = (
    "Read {read:,} rows, of which {rejected:,} would be rejected. Nothing was stored."
)
_ImportKind = Literal["events", "items", "users"]


def import_files(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="CSV, TSV, JSON, Parquet or xlsx, optionally compressed; or an export."
        ),
    ] = None,
    kind: Annotated[_ImportKind, typer.Option(help="What the files contain.")] = "events",
    items_path: ItemsOption = None,
    users_path: UsersOption = None,
    column_pairs: MapOption = None,
    date_order: DatesOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = "utf-8-sig",
    sheets: SheetOption = None,
    rejects_path: Annotated[
        Path | None,
        typer.Option(
            "--rejects", help="A new file for the rejected rows. Default: in NEXTPICK_HOME."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate without storing.")] = False,
    replace_items: Annotated[
        bool, typer.Option("--replace", help="Mark the items that the files lack as unavailable.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Let --replace affect over 20% of the available items.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import events, items or users. Importing a file again stores no duplicates."""
    if not (files or items_path or users_path):
        raise typer.BadParameter("name a file to import")
    if replace_items and not (items_path or (files and kind == "items")):
        raise typer.BadParameter("requires --kind items or --items", param_hint="--replace")
    if column_pairs and not files:
        message = "applies to FILE and --kind, not --items or --users"
        raise typer.BadParameter(message, param_hint="--map")
    if rejects_path and rejects_path.exists():
        raise typer.BadParameter(f"{rejects_path} exists already", param_hint="--rejects")
    options = build_import_options(encoding, sheets, decimal, rejects_path)
    counts_by_kind = import_and_report(
        None if dry_run else open_configured_database(),
        files or [],
        replace(options, replace=replace_items, force=force),
        kind=kind,
        items_path=items_path,
        users_path=users_path,
        column_pairs=column_pairs,
        date_order=date_order,
    )
    totals = Counter[str]()
    for counts in counts_by_kind.values():
        totals.update(counts)
    if as_json:
        print(json.dumps({**totals, "dry_run": True} if dry_run else totals))
    else:
        print(
            _DRY_RUN_SUMMARY.format_map(totals) if dry_run else format_import_counts(counts_by_kind)
        )


def build_import_options(
    encoding: str, sheets: SheetOption, decimal: DecimalOption, rejects_path: Path | None = None
) -> ImportOptions:
    """Return options that write rejected rows to `rejects_path`, by default in NEXTPICK_HOME."""
    from app.admin.import_files import create_rejects_path
    from storage.importing.options import ImportOptions

    return ImportOptions(
        encoding=encoding,
        sheets=sheets or (),
        rejects_path=rejects_path or create_rejects_path(),
        decimal=decimal,
    )


def import_and_report(
    database: Database | None,
    files: Sequence[Path],
    options: ImportOptions,
    *,
    kind: _ImportKind = "events",
    items_path: Path | None,
    users_path: Path | None,
    column_pairs: MapOption = None,
    date_order: DatesOption = None,
) -> dict[str, dict[str, int]]:
    """Import each kind in its own transaction, print notes, and return the row counts by kind.

    `kind` and `column_pairs` apply to `files`. Without a `database`, this is a dry run.
    """
    from app.admin.feedback_summary import summarize_dry_run_feedback, summarize_feedback
    from app.admin.import_files import import_paths

    counts = defaultdict[str, Counter[str]](Counter)
    paths_by_kind: dict[_ImportKind, list[Path]] = {
        "items": [items_path] if items_path else [],
        "users": [users_path] if users_path else [],
        "events": [],
    }
    paths_by_kind[kind] = [*files, *paths_by_kind[kind]]
    for path_kind, paths in paths_by_kind.items():
        overrides = parse_pairs("--map", column_pairs) if path_kind == kind else {}
        reports = import_paths(database, path_kind, paths, overrides, date_order, options)
        for report_kind, report in reports:
            _print_notes(report)
            if feedback_summary := summarize_dry_run_feedback(report.event_sample):
                print(feedback_summary, file=sys.stderr)
            counts[report_kind].update(report.get_counts())
    if database and "events" in counts and (feedback_summary := summarize_feedback(database)):
        print(feedback_summary, file=sys.stderr)
    if options.rejects_path and options.rejects_path.exists():
        print(f"The rejected rows are in {options.rejects_path}", file=sys.stderr)
    return {report_kind: dict(kind_counts) for report_kind, kind_counts in counts.items()}


def format_import_counts(counts_by_kind: Mapping[str, Mapping[str, int]]) -> str:
    return "\n".join(
        _SUMMARY.format(kind=kind, **counts) for kind, counts in counts_by_kind.items()
    )


def _print_notes(report: ImportReport) -> None:
    for file in report.files:
        fields = (
            field if column == field else f"{field} (from {column!r})"
            for field, column in file.columns.items()
        )
        attributes = f"; attributes {', '.join(file.attributes)}" if file.attributes else ""
        print(f"{file.name}: {', '.join(fields) or 'as exported'}{attributes}", file=sys.stderr)
        for reason in file.reasons:
            print(f"Rejected {reason}", file=sys.stderr)
        if unlisted_count := file.rejected_count - len(file.reasons):
            print(f"Rejected {unlisted_count:,} more rows of {file.name}", file=sys.stderr)
    for note in report.notes:
        print(note, file=sys.stderr)

"""Imports files, for the CLI and the upload route."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from uuid import uuid4

from app.admin import erasure
from app.settings import load_settings
from storage.database import Database
from storage.errors import BadFileError
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.importing.options import ImportOptions
from storage.importing.parsing.column_names import ImportKind
from storage.importing.parsing.dates import DateOrder
from storage.repositories import users
from storage.transfer import restore
from storage.transfer.export_directory import finish_interrupted_export, read_erasure_times
from storage.transfer.reports import ImportReport


def import_paths(
    database: Database | None,
    kind: ImportKind,
    paths: Sequence[Path],
    column_overrides: Mapping[str, str],
    date_order: DateOrder | None,
    options: ImportOptions,
) -> Iterator[tuple[str, ImportReport]]:
    """Import `paths`, and yield the kind and the report of each transaction.

    An export contains every kind, whatever `kind` is. Without a `database`, this is a dry run.
    """
    for path in paths:
        finish_interrupted_export(path if path.is_dir() else path.parent)
    export_directories = {path: restore.find_export_directory(path) for path in paths}
    if options.replace and any(export_directories.values()):
        raise BadFileError("--replace cannot be used with an export")
    for directory in dict.fromkeys(filter(None, export_directories.values())):
        if database:  # it may contain an earlier export that predates some of these erasures
            users.replay_erasures(database, read_erasure_times(directory))
        reports = restore.restore_export(database, directory, paths)
        if database:
            erasure.replay_erasures(database, load_settings().home)
        yield from reports.items()
    if not (files := [path for path in paths if not export_directories[path]]):
        return
    try:
        if kind == "events":
            report = import_events(database, files, column_overrides, date_order, options)
        else:
            report = import_attributes(database, kind, files, column_overrides, date_order, options)
    finally:  # a failed import also writes a rejects file
        if database and options.rejects_path and options.rejects_path.exists():
            erasure.redact_rejects(database, options.rejects_path)
    yield kind, report


def create_rejects_path() -> Path:
    """Return a unique path for a rejects file in NEXTPICK_HOME, without creating the file."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}.csv"
    return erasure.get_rejects_directory(load_settings().home) / name

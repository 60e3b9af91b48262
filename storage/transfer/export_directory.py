"""Replaces the export in a directory atomically, and refuses a replacement that loses data."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from storage.database import Database
from storage.errors import BadFileError
from storage.temporary_directories import lock_directory
from storage.transfer import export
from storage.transfer.export import FILE_NAMES, MANIFEST_NAME

_PARTIAL_DIRECTORY = ".partial"
_COMPLETE_DIRECTORY = ".complete"
_TEMPORARY_NAME = re.compile(r"\.[a-z0-9_]{8}")  # release 0.1.0 staged its exports under these


class _Manifest(BaseModel):
    secret: str  # identifies the store, and is kept by a store that is restored from the export
    rows: dict[str, int]
    erasures: dict[str, int]
    erased_events: list[Any]
    erased_event_count: int | None = None  # absent in format 1

    def count_erased_rows(self, kind: str) -> int:
        event_count = self.erased_event_count or len(self.erased_events)
        return {"users": len(self.erasures), "events": event_count}.get(kind, 0)


def export_store(database: Database, directory: Path, *, force: bool = False) -> dict[str, int]:
    """Export to `directory`, and return the row count of each kind.

    With `force`, an earlier export is replaced even if it has data that the new one lacks.
    """
    if directory.exists() and not directory.is_dir():
        raise BadFileError(f"{directory} is not a directory; name a new or empty directory")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with lock_directory(directory):
            return _replace_export(database, directory, force)
    except BlockingIOError:
        raise BadFileError(f"another export is writing to {directory}") from None


def finish_interrupted_export(directory: Path) -> None:
    """Publish the remaining files in `directory`, if an export was killed while moving them."""
    if (directory / _COMPLETE_DIRECTORY).is_dir() and _is_staging_directory(
        directory / _COMPLETE_DIRECTORY
    ):
        with lock_directory(directory, blocking=True):
            _publish_files(directory)


def read_erasure_times(directory: Path) -> dict[str, int]:
    """Return the erasure times, by digest, of the export in `directory`.

    A damaged manifest gives none; the restore reports the damage.
    """
    manifest = _read_manifest(directory)
    return manifest.erasures if manifest else {}


def _read_manifest(directory: Path) -> _Manifest | None:
    try:
        return _Manifest.model_validate_json((directory / MANIFEST_NAME).read_bytes())
    except ValidationError:
        return None


def _replace_export(database: Database, directory: Path, force: bool) -> dict[str, int]:
    staging_directories = [path for path in directory.iterdir() if _is_staging_directory(path)]
    has_export = any((path / MANIFEST_NAME).exists() for path in (directory, *staging_directories))
    if not has_export and len(staging_directories) < len([*directory.iterdir()]):
        raise BadFileError(f"{directory} is in use; name a new or empty directory")
    for path in staging_directories:
        if path.name == _COMPLETE_DIRECTORY:
            _publish_files(directory)
        else:
            shutil.rmtree(path)
    partial_directory = directory / _PARTIAL_DIRECTORY
    partial_directory.mkdir(mode=0o700)
    try:
        row_counts = export.write_export(database, partial_directory)
        if not force and (directory / MANIFEST_NAME).exists():
            _require_no_loss(directory, partial_directory)
        for path in (*partial_directory.iterdir(), partial_directory):
            _sync_path(path)
        partial_directory.rename(directory / _COMPLETE_DIRECTORY)  # the commit point
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)
    _publish_files(directory)
    return row_counts


def _is_staging_directory(path: Path) -> bool:
    """Return whether `path` is a hidden directory that an export created."""
    names = (_PARTIAL_DIRECTORY, _COMPLETE_DIRECTORY)
    return (
        (path.name in names or bool(_TEMPORARY_NAME.fullmatch(path.name)))
        and path.is_dir()
        and {file.name for file in path.iterdir()} <= {MANIFEST_NAME, *FILE_NAMES.values()}
    )


def _publish_files(directory: Path) -> None:
    if not (complete_directory := directory / _COMPLETE_DIRECTORY).exists():
        return
    for file in sorted(complete_directory.iterdir(), key=lambda file: file.name == MANIFEST_NAME):
        file.replace(directory / file.name)
    complete_directory.rmdir()
    _sync_path(directory)


def _require_no_loss(directory: Path, partial_directory: Path) -> None:
    if loss := _describe_loss(directory, partial_directory):
        raise BadFileError(
            f"{directory} was left unchanged: {loss}. Check NEXTPICK_HOME and "
            "NEXTPICK_DATABASE_URL, name another directory, or replace the export with --force"
        )


def _describe_loss(old_directory: Path, new_directory: Path) -> str | None:
    old_manifest = _read_manifest(old_directory)
    new_manifest = _read_manifest(new_directory)
    if not (old_manifest and new_manifest):
        return f"its {MANIFEST_NAME} is damaged, or from a newer Nextpick"
    if old_manifest.secret != new_manifest.secret:
        return "it holds the export of another store"
    if missing_count := len(old_manifest.erasures.keys() - new_manifest.erasures.keys()):
        return f"its export has {missing_count:,} erasures that this store lacks"
    for kind, old_count in old_manifest.rows.items():
        new_count = new_manifest.rows.get(kind, 0)
        erased_count = new_manifest.count_erased_rows(kind) - old_manifest.count_erased_rows(kind)
        if 2 * new_count < old_count - erased_count:
            return f"its export has {old_count:,} {kind}, and this store has only {new_count:,}"
    return None


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

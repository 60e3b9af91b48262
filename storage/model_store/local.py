"""The model store's file system backend."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self._root = root

    def check_writable(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=self._root).cleanup()

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[Path]:
        with TemporaryDirectory(f"-{name}", ".unfinished-", self._root) as staging_directory:
            path = Path(staging_directory, name)
            path.mkdir()
            yield path
            fsync_paths(*path.iterdir(), path)
            path.rename(self._root / name)
        fsync_paths(self._root)

    @contextmanager
    def open_for_reading(self, name: str) -> Iterator[Path]:
        yield self._root / name

    def copy_directory(self, name: str, destination: Path) -> None:
        """Permissions are not copied: a read-only copy could be neither moved nor deleted."""
        for file in (self._root / name).iterdir():
            shutil.copyfile(file, destination / file.name)

    def list_names(self) -> list[str]:
        return [path.name for path in self._root.glob("*")]

    def delete_directory(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._root / name)

    def renew_lease(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._root / name)

    def get_lease_time(self, name: str) -> float:
        try:
            return (self._root / name).stat().st_mtime
        except FileNotFoundError:
            return 0


def fsync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

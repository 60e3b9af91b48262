"""Temporary directories that do not accumulate when their processes are killed."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir


@contextmanager
def create_temporary_directory(prefix: str) -> Iterator[Path]:
    """Yield a new directory, after deleting those with `prefix` whose processes were killed."""
    # The subdirectory is created under the lock, so an unlocked parent has no live owner.
    for directory in Path(gettempdir()).glob(f"{prefix}*/used"):
        with suppress(OSError), lock_directory(directory.parent):
            shutil.rmtree(directory.parent)
    with TemporaryDirectory(prefix=prefix) as parent, lock_directory(Path(parent)):
        directory = Path(parent, "used")
        directory.mkdir()
        yield directory
        shutil.rmtree(directory)  # while the lock is still held


@contextmanager
def lock_directory(directory: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold an exclusive lock, or raise `BlockingIOError` if it is taken and not `blocking`.

    systemd's cleanup of old temporary files also skips a directory with this lock.
    """
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)

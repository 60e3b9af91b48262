"""The temporary directory in which one service's workers share metrics and cached models."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from storage.temporary_directories import create_temporary_directory

_ENVIRONMENT_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it at import time


@contextmanager
def create_runtime_directory() -> Iterator[None]:
    with create_temporary_directory("nextpick-run-") as directory:
        os.environ[_ENVIRONMENT_VARIABLE] = str(directory)
        yield


def get_runtime_directory() -> Path:
    return Path(os.environ[_ENVIRONMENT_VARIABLE])

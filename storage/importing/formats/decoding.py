"""Execution of `decoder` in a child process."""

import signal
import subprocess
import sys
from collections.abc import Generator
from tempfile import TemporaryFile
from typing import Any

import orjson

from storage.errors import BadFileError
from storage.importing.formats import decoder
from storage.importing.limits import MEBIBYTE

_MIN_MEMORY_LIMIT = 512 * MEBIBYTE
_MEMORY_PER_CONTENT_BYTE = 16
_MAX_LINE_BYTES = 128 * MEBIBYTE


def run_decoder(label: str, content_size: int, memory_hint: str, *arguments: str) -> Generator[Any]:
    """Yield the results of a function of `decoder`. `label` starts each error message."""
    memory_limit = _MIN_MEMORY_LIMIT + _MEMORY_PER_CONTENT_BYTE * content_size
    memory_error = BadFileError(
        f"{label}: it needs more than its limit of {memory_limit // MEBIBYTE:,} MiB of memory; "
        + memory_hint
    )
    # -P keeps the script's directory off sys.path, so that its modules shadow no others.
    command = [sys.executable, "-P", decoder.__file__, str(memory_limit), *arguments]
    with (
        TemporaryFile() as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        assert process.stdout is not None
        try:
            while (line := process.stdout.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
                yield from orjson.loads(line)
            if len(line) == _MAX_LINE_BYTES:
                raise memory_error
            process.wait()
        finally:
            process.kill()
        if process.returncode in (decoder.OUT_OF_MEMORY_STATUS, -signal.SIGABRT):
            raise memory_error
        if process.returncode:
            stderr.seek(0)
            cause = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise BadFileError(f"{label}: {cause or f'exit status {process.returncode}'}")

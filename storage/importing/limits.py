"""Limits on the memory and disk space that reading a file may use, however small the file is."""

import shutil
from tempfile import gettempdir

from storage.errors import BadFileError

MEBIBYTE = 2**20
MAX_ROW_LENGTH = 4 * MEBIBYTE  # characters
MAX_EXPANSION_RATIO = 200
MIN_EXPANSION_LIMIT = 64 * MEBIBYTE


class ExpansionBudget:
    """The bytes that one input file may expand to, at one stage of reading it."""

    def __init__(self, name: str, file_size: int) -> None:
        ratio_limit = MAX_EXPANSION_RATIO * file_size
        disk_limit = shutil.disk_usage(gettempdir()).free // 2
        self._name = name
        self._used_bytes = 0
        self._limit = max(MIN_EXPANSION_LIMIT, min(ratio_limit, disk_limit))
        self._reason = (
            f"the limit is {MAX_EXPANSION_RATIO} times its size, or "
            f"{MIN_EXPANSION_LIMIT // MEBIBYTE} MiB if that is more; import it as uncompressed CSV"
            if ratio_limit <= disk_limit
            else f"the limit is half the free space of {gettempdir()}; free some, or set TMPDIR"
        )

    def consume_bytes(self, byte_count: int) -> None:
        """Add `byte_count` to the total, and raise `BadFileError` if that exceeds the limit."""
        self._used_bytes += byte_count
        if self._used_bytes > self._limit:
            raise BadFileError(
                f"{self._name}: it expands to over {self._limit // MEBIBYTE:,} MiB; {self._reason}"
            )


def build_row_length_error(name: str, line_number: int) -> BadFileError:
    return BadFileError(
        f"{name}, line {line_number}: a row may have at most {MAX_ROW_LENGTH:,} characters"
    )

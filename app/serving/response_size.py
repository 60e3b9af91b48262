"""Bounds the memory that lists use while they are encoded."""

from app.errors import InvalidOptionError, OverloadedError
from app.serving.options import MAX_RESPONSE_BYTES

_MAX_BATCH_BYTES = 2 * MAX_RESPONSE_BYTES
_SMALL_LIST_BYTES = 2**16


class SizeBudget:
    """Counts the bytes of one batch of requests. Once exhausted, it admits only small lists."""

    def __init__(self) -> None:
        self._used_bytes = 0

    def consume_bytes(self, added_bytes: int, list_bytes: int, max_list_bytes: int) -> None:
        """Account for `added_bytes`, which bring one list to `list_bytes`."""
        if list_bytes > max_list_bytes:
            message = (
                f"a list exceeds {max_list_bytes:,} bytes, its share of the response limit of "
                f"{MAX_RESPONSE_BYTES // 2**20} MiB; request fewer items or users, or omit details"
            )
            raise InvalidOptionError("k", message)
        if list_bytes > _SMALL_LIST_BYTES and self._used_bytes + added_bytes > _MAX_BATCH_BYTES:
            raise OverloadedError
        self._used_bytes += added_bytes

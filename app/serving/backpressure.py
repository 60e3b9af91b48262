"""A limit on pending work, above which an immediate rejection is better than a longer queue."""

from collections.abc import Iterator
from contextlib import contextmanager

from app.errors import OverloadedError


class BackpressureLimit:
    """Counts pending work against `capacity`. It is not thread-safe: use it on the event loop."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reserved = 0

    @contextmanager
    def reserve_capacity(self, size: int) -> Iterator[None]:
        """Reserve `size` units, or raise OverloadedError. Any size fits if nothing is reserved."""
        if self._reserved and self._reserved + size > self._capacity:
            raise OverloadedError
        self._reserved += size
        try:
            yield
        finally:
            self._reserved -= size

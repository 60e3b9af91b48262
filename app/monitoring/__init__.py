"""Health checks, logs and metrics."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """The result of a health check. Its field names are those of `nextpick status --json`."""

    subject: str
    level: Literal["ok", "warning", "problem"]
    detail: str

"""Lowers the CPU and memory priority of background work, so that serving takes precedence."""

import os
from contextlib import suppress
from pathlib import Path

_NICENESS = 10


def lower_process_priority() -> None:
    """Lower this process's priority.

    Call it before PyTorch is imported: on Linux, only threads created later inherit the niceness.
    """
    os.nice(_NICENESS)
    with suppress(OSError):  # makes Linux's out-of-memory killer select this process first
        Path("/proc/self/oom_score_adj").write_text("1000")

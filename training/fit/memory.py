"""Rejects a log or a model that cannot fit in memory, before any work starts."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from training.fit.errors import InvalidTrainingRequestError

_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def require_memory(operation: str, required_bytes: int, device: torch.device | None = None) -> None:
    if required_bytes > (free_bytes := _get_free_bytes(device)):
        raise InvalidTrainingRequestError(
            f"{operation} needs at least {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{free_bytes / 1e9:,.1f} GB is free: use a larger machine, a smaller model, or "
            "fewer events"
        )


def _get_free_bytes(device: torch.device | None) -> int:
    if device and device.type == "cuda":
        unallocated_bytes, _ = torch.cuda.mem_get_info(device)
        return unallocated_bytes + torch.cuda.memory_reserved(device)
    free_bytes: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there may be no cgroup limit
        usage = psutil.Process().memory_info()
        limit_bytes = int(_CGROUP_LIMIT_PATH.read_text())
        free_bytes = min(free_bytes, limit_bytes - (usage.rss - usage.shared))
    return free_bytes

"""Selects the device that models run on, and checks that it works."""

import logging
import shutil

import torch

from app.settings import SettingsError

logger = logging.getLogger("nextpick")


def select_device(name: str) -> torch.device:
    """Resolve NEXTPICK_DEVICE. `auto` is a GPU that works, or else the CPU."""
    device = torch.device("cuda" if name == "auto" else name)
    if not (error := probe_device(device)):
        return device
    if name != "auto":
        raise SettingsError(
            f"NEXTPICK_DEVICE is {name}, but {error}: set it to cpu, or install a CUDA build of "
            "PyTorch that supports this machine's GPU and driver"
        )
    if torch.cuda.device_count() or shutil.which("nvidia-smi"):
        logger.warning("using the CPU, because %s", error)
    return torch.device("cpu")


def probe_device(device: torch.device) -> str | None:
    """Return why `device` cannot run a kernel, or None if it can.

    `torch.cuda.is_available()` is also true for a GPU that this build has no kernels for, and
    after a fatal error, which fails every later kernel of the process.
    """
    if device.type != "cuda":
        return None
    if (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
        return f"PyTorch {torch.__version__} sees {gpu_count} GPUs"
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"PyTorch {torch.__version__} cannot run a kernel on {device} ({cause})"
    return None

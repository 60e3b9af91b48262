"""Messages for PyTorch's out-of-memory and GPU errors. Importing this does not import PyTorch."""

import sys


def describe_device_error(error: BaseException) -> str | None:
    """Return a message with the cause and the fix, or None if `error` is of another kind."""
    if not (torch := sys.modules.get("torch")):
        return None
    if isinstance(error, torch.OutOfMemoryError):
        return (
            "the GPU is out of memory: stop other processes on it, use fewer workers or a "
            "smaller model, or set NEXTPICK_DEVICE to cpu"
        )
    if isinstance(error, torch.AcceleratorError):
        cause = str(error).partition("\n")[0]
        return f"the GPU failed ({cause}): restart the process, or set NEXTPICK_DEVICE to cpu"
    if isinstance(error, RuntimeError) and "can't allocate memory" in str(error):  # has no class
        return "PyTorch ran out of memory: add memory, or use a smaller model"
    return None

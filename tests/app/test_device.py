"""Device selection, and the messages for device errors."""

import subprocess
import sys

import pytest
import torch

from app.device import select_device
from app.device_errors import describe_device_error
from app.settings import SettingsError


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    def fail_kernel(*_arguments, **_options):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nDebugging advice")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_kernel)


@pytest.mark.usefixtures("gpu_without_kernels")
def test_auto_falls_back_to_cpu_with_a_warning_if_the_gpu_runs_no_kernel(caplog):
    assert select_device("auto") == torch.device("cpu")
    assert "using the CPU" in caplog.text
    assert "no kernel image" in caplog.text


@pytest.mark.usefixtures("gpu_without_kernels")
def test_explicit_cuda_is_refused_if_the_gpu_runs_no_kernel():
    with pytest.raises(SettingsError, match=r"NEXTPICK_DEVICE is cuda, but .* no kernel image"):
        select_device("cuda")


def test_failed_allocation_is_described_as_out_of_memory(device):
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**50, device=device)
    assert "out of memory" in describe_device_error(raised.value)
    assert describe_device_error(RuntimeError("shape mismatch")) is None


_PROBE_AFTER_FATAL_ERROR = """
import torch
from app.device import choose_device, probe_device
from app.device_errors import describe_device_error

device = choose_device("auto")
try:
    torch.ones(1, device=device)[torch.tensor([9], device=device)].item()
except RuntimeError as error:
    print(describe_device_error(error))
print(probe_device(device))
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_probe_fails_after_a_fatal_cuda_error():
    command = [sys.executable, "-c", _PROBE_AFTER_FATAL_ERROR]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "the GPU failed (CUDA error: device-side assert" in output
    assert "cannot run a kernel on cuda" in output

"""The responses to device and model store errors, which are injected into an in-process API."""

from types import SimpleNamespace

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient

from app.http.problems import register_error_handlers
from app.http.routes import probes
from storage.errors import MissingModelError, UnusableModelError


@pytest.fixture
def app():
    app = FastAPI()
    register_error_handlers(app)
    return app


def request_failing_route(app, error):
    @app.get("/")
    def raise_error():
        raise error

    return TestClient(app).get("/")


@pytest.mark.parametrize("error_type", [UnusableModelError, MissingModelError])
def test_subclass_of_mapped_error_has_status_of_its_base_class(app, error_type):
    response = request_failing_route(app, error_type("no manifest"))
    assert (response.status_code, response.json()["detail"]) == (409, "no manifest")


@pytest.mark.parametrize(
    ("error", "expected_cause"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "GPU is out of memory"),
        (torch.AcceleratorError("CUDA error: device-side assert\nAdvice"), "device-side assert"),
    ],
)
def test_gpu_error_returns_503_with_cause_and_fix(app, error, expected_cause):
    response = request_failing_route(app, error)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert expected_cause in response.json()["detail"]
    assert "NEXTPICK_DEVICE" in response.json()["detail"]


def test_probes_return_503_once_device_probe_fails(app, monkeypatch):
    def fail_kernel(*_arguments, **_options):
        raise torch.AcceleratorError("CUDA error: device-side assert")

    app.include_router(probes.router)
    app.state.worker = SimpleNamespace(device=torch.device("cpu"))
    client = TestClient(app)
    assert client.get("/health").status_code == 200

    app.state.worker.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_kernel)
    for path in ("/health", "/ready"):
        response = client.get(path)
        assert response.status_code == 503
        assert response.json()["detail"].endswith("device-side assert); restart the worker")

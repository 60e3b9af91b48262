import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support.service")
pytest_plugins = ["tests.support.servers", "tests.support.database", "tests.support.browser"]


def pytest_collection_modifyitems(items):
    """Mark the PostgreSQL variants of the tests that start a service as slow."""
    for item in items:
        parameters = item.callspec.id if hasattr(item, "callspec") else ""
        if item.nodeid.startswith("tests/app/") and "postgresql" in parameters:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _clear_environment_settings():
    """Unset the NEXTPICK_* variables, so that the tests cannot reach a developer's real data."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("NEXTPICK_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)

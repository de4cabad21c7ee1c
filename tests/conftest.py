import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["torch", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request, monkeypatch):
    """Force each backend in turn."""
    monkeypatch.setenv("BATCHPACT_BACKEND", request.param)
    return request.param


@pytest.fixture
def device(backend):
    """Where the forced backend runs: Triton on the GPU if there is one, else in its interpreter."""
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")

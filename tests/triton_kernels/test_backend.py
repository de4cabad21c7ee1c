import os

import numpy as np
import pytest
import torch

from batchpact.triton_kernels import backend
from batchpact.triton_kernels.copies import launch, upload


@pytest.mark.parametrize(
    ("forced", "interpret", "cpu", "cuda"),
    [
        ("", "0", "cpu", "triton"),
        ("", "1", "cpu", "torch"),
        ("torch", "0", "torch", "torch"),
        ("cpu", "0", "cpu", "torch"),
        ("triton", "0", "cpu", "triton"),
        ("triton", "1", "triton", "torch"),
    ],
)
def test_a_backend_serves_only_memory_that_it_can_reach(monkeypatch, forced, interpret, cpu, cuda):
    monkeypatch.setenv("BATCHPACT_BACKEND", forced)
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    chosen = [backend.choose_backend(torch.device(kind)) for kind in ("cpu", "cuda", "meta", "mps")]
    assert chosen == [cpu, cuda, "torch", "torch"]


def test_the_backend_is_read_from_an_environment_that_a_program_has_replaced(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert backend.forced_backend() is None
    os.environ["BATCHPACT_BACKEND"] = "torch"
    assert backend.forced_backend() == "torch"


def test_an_unknown_backend_is_named(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "numba")
    with pytest.raises(ValueError, match="'numba'; use one of triton, cpu, torch"):
        backend.choose_backend(torch.device("cpu"))


def test_a_missing_package_means_torch_unless_its_backend_is_forced(monkeypatch):
    monkeypatch.setattr(backend, "_installed", lambda module: False)
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    assert backend.choose_backend(torch.device("cpu")) == "torch"
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    with pytest.raises(ImportError, match="pip install numba"):
        backend.choose_backend(torch.device("cpu"))


def test_no_host_table_goes_into_a_cuda_graph(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    gpu, table = torch.device("cuda"), np.arange(2)
    assert launch._choose_kernel(gpu, [], "triton") is None
    with pytest.raises(RuntimeError, match="outside the capture"):
        upload(table, gpu)
    assert upload(table, torch.device("cpu")).tolist() == [0, 1]

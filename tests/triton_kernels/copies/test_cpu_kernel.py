"""When numba is loaded, and how its kernel lives with threads, forks and installs."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from tensor_bits import bits, noise

from batchpact.triton_kernels.copies import Pad, Take, cpu, launch, run


def python(script, **env):
    env = {**os.environ, "BATCHPACT_BACKEND": "", **env}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("dtype", "value"), [(torch.int16, -2), (torch.complex128, 1 - 2j)])
def test_torch_sets_the_thread_count_and_threads_meet_exactly(monkeypatch, threads, dtype, value):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(cpu, "THREAD_COST_BYTES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    kernel, workers = cpu._copy_bytes_kernel, set()

    def recording(*args):
        workers.add(threading.current_thread())
        kernel(*args)

    monkeypatch.setattr(cpu, "_copy_bytes_kernel", recording)
    for width in range(37, 60):
        job = Pad(noise(3, 51, dtype=dtype), np.array([5, 0, 37, 9]), 1, width, value)
        workers.clear()
        assert bits(run([job])[0]) == bits(job.reference())
        assert len(workers) == threads


def test_streaming_copies_every_byte_at_every_alignment(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(cpu, "STREAMING_BYTES", 0)
    lengths = np.arange(250, 390)
    x = noise(3, int(lengths.sum()), dtype=torch.uint8)
    jobs = [Take(x, np.arange(len(lengths)), lengths, 1), Pad(x, lengths, 1, 401, 7, "left")]
    assert [bits(out) for out in run(jobs)] == [bits(job.reference()) for job in jobs]


def test_numba_loads_only_for_a_large_call_and_works_after_fork_with_nowhere_to_cache(tmp_path):
    script = """
import os, sys
import numpy as np, torch
from batchpact.triton_kernels.copies import Concat, Pad, Take, run

def swaps_halves(size):
    x = np.arange(2 * size)
    [out] = run([Take(torch.from_numpy(x), np.array([size, 0]), np.array([size, size]))])
    return np.array_equal(out.numpy(), np.roll(x, size))

run([Concat([torch.ones(4)] * 2), Pad(torch.ones(4), np.array([1, 3]), 0, 3)])
print(swaps_halves(1000), "numba" in sys.modules, "triton" in sys.modules)
torch.set_num_threads(2)
print(swaps_halves(1 << 20), "numba" in sys.modules)
from batchpact.triton_kernels.copies import cpu
print(type(cpu._copy_bytes_kernel._cache).__name__, flush=True)
if (child := os.fork()) == 0:
    print(swaps_halves(1 << 20), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    # As on a read-only install with a read-only home: the only place that numba may try can't be written.
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
    }
    assert python(script, **nowhere) == ["True", "False", "False", "True", "True", "NullCache", "True"]


def test_a_numba_that_does_not_load_costs_one_warning(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    monkeypatch.setitem(sys.modules, cpu.__name__, None)
    x = torch.arange(1 << 18)
    job = Take(x, np.array([5, 0]), np.array([2, 1]))
    launch._numba_kernel.cache_clear()
    try:
        with pytest.warns(UserWarning, match="numba does not load") as caught:
            assert [run([job])[0].tolist() for _ in range(2)] == [[5, 6, 0]] * 2
        assert len(caught) == 1
    finally:
        launch._numba_kernel.cache_clear()

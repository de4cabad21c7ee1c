"""Hash on each device with its backend, and wait for each device once."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..backend import backend_for, forced_backend
from . import reference
from .arithmetic import Hashes
from .runs import Runs

# Puts the hash of each row into a tensor of zeros.
Kernel = Callable[[Runs, Tensor], None]

# Loading numba takes most of a second. Torch serves the CPU until it has spent about a tenth of that.
NUMBA_WORTH_BYTES = 4 << 20
# What torch could have hashed in the time that it takes to start on one job.
JOB_COST_BYTES = 16 << 10
_bytes_by_torch = 0


def hash_rows(jobs: Sequence[Runs]) -> list[Hashes]:
    """The hashes of each job's rows, on the host. A row that holds nothing has the hash 0."""
    by_device: dict[torch.device, list[Runs]] = {}
    for job in jobs:
        by_device.setdefault(job.grid.device, []).append(job)
    queued = [(local, *_queue(local, device)) for device, local in by_device.items()]
    hashes: dict[Runs, Hashes] = {}
    for local, out, bounds in queued:
        host = out.cpu().numpy().view(np.uint64)
        hashes.update({job: host[start:stop] for job, (start, stop) in zip(local, bounds, strict=True)})
    return [hashes[job] for job in jobs]


def _queue(jobs: list[Runs], device: torch.device) -> tuple[Tensor, list[tuple[int, int]]]:
    bounds = list(itertools.pairwise(itertools.accumulate((job.rows for job in jobs), initial=0)))
    out = torch.zeros(bounds[-1][1], dtype=torch.int64, device=device)
    kernel = _choose_kernel(device, jobs)
    for job, (start, stop) in zip(jobs, bounds, strict=True):
        if start < stop and job.grid.numel():
            # A subclass may have no memory of its own.
            (kernel if type(job.grid) is Tensor else reference.add_hashes)(job, out[start:stop])
    return out, bounds


def _choose_kernel(device: torch.device, jobs: list[Runs]) -> Kernel:
    global _bytes_by_torch  # noqa: PLW0603
    backend = backend_for(device, forced := forced_backend())
    if backend == "triton":
        from .gpu import add_hashes

        return add_hashes
    if backend == "cpu" and not forced and _bytes_by_torch < NUMBA_WORTH_BYTES:
        _bytes_by_torch += sum(job.grid.nbytes + JOB_COST_BYTES for job in jobs)
    if backend == "cpu" and (forced or _bytes_by_torch >= NUMBA_WORTH_BYTES):
        return _numba_kernel(required=bool(forced))
    return reference.add_hashes


@functools.cache
def _numba_kernel(required: bool) -> Kernel:
    try:
        from .cpu import add_hashes
    except ImportError as error:  # numba refuses a NumPy newer than itself
        if required:
            raise
        warnings.warn(f"numba does not load, so batchpact hashes with torch: {error}", stacklevel=2)
        return reference.add_hashes
    return add_hashes

"""Serve jobs: by a plain torch call where that is faster, and the rest by one launch on each device."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import Backend, backend_for, capturing, forced_backend
from .job import Job, connected
from .memory import HUGE_BYTES, addressable, allocate
from .segments import Ints, Table

Kernel = Callable[[Ints, torch.device], None]

# Loading numba takes most of a second. Until a call this large has paid for it, torch serves the CPU.
NUMBA_WORTH_BYTES = 1 << 20
# Below this, torch has finished before a table is built.
TABLE_WORTH_BYTES = 64 << 10


class _Planned(NamedTuple):
    position: int
    job: Job
    shape: tuple[int, ...]


def direct_bytes() -> int:
    """Below this size of output, torch has finished before a job is made. A forced backend gets every job."""
    return 0 if forced_backend() else HUGE_BYTES


def run(jobs: Sequence[Job]) -> list[Tensor]:
    """The jobs' outputs, in order. Each is a fresh, ordinary tensor that passes gradients to its inputs."""
    if torch.compiler.is_compiling():
        return [job.reference() for job in jobs]
    forced = forced_backend()
    outputs: list[Any] = [None if forced else job.shortcut() for job in jobs]
    by_device: dict[torch.device, list[_Planned]] = {}
    for position, output in enumerate(outputs):
        if output is None:
            job = jobs[position]
            shape = job.checked_shape()
            if addressable(job.inputs):
                by_device.setdefault(job.inputs[0].device, []).append(_Planned(position, job, shape))
            else:
                outputs[position] = job.reference()
    for device, planned in by_device.items():
        kernel = _choose_kernel(device, planned, forced)
        results = _launch(kernel, device, planned) if kernel else [item.job.reference() for item in planned]
        for item, result in zip(planned, results, strict=True):
            outputs[item.position] = result
    return outputs


def _choose_kernel(device: torch.device, planned: list[_Planned], forced: Backend | None) -> Kernel | None:
    # A graph would replay the launch with whatever addresses the table's host memory holds by then.
    backend = "torch" if capturing(device) else backend_for(device, forced)
    if backend == "triton":
        from .gpu import copy_segments

        return copy_segments
    if backend == "torch":
        return None
    if forced == "cpu":
        return _numba_kernel(True)
    wanted = TABLE_WORTH_BYTES if _numba_kernel.cache_info().currsize else NUMBA_WORTH_BYTES
    for _, job, shape in planned:
        # The reference reads all of an input that it pads or unpads, however little it keeps.
        first = job.inputs[0]
        wanted -= max(math.prod(shape), first.numel()) * first.itemsize
        if wanted <= 0:
            return _numba_kernel(False)
    return None


@functools.cache
def _numba_kernel(required: bool) -> Kernel | None:
    try:
        from .cpu import copy_segments
    except ImportError as error:  # numba refuses a NumPy newer than itself
        if required:
            raise
        warnings.warn(f"numba does not load, so batchpact copies with torch: {error}", stacklevel=2)
        return None
    return copy_segments


def _launch(kernel: Kernel, device: torch.device, planned: list[_Planned]) -> list[Tensor]:
    table = Table()
    outputs = [allocate(shape, job.inputs[0]) for _, job, shape in planned]
    for (_, job, _), out in zip(planned, outputs, strict=True):
        if out.numel():
            job.plan(out, table)
    segments = table.array()
    if segments.size:
        kernel(segments, device)
    return [connected(job, out) for (_, job, _), out in zip(planned, outputs, strict=True)]

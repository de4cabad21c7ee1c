"""Gather runs of an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..backend import CPU
from .job import Backward, Job, check_axis, resized
from .memory import GPU_BYTES_PER_TENSOR, HUGE_BYTES, beside, index_select, triton_reaches, upload
from .runs import Runs, TakeRuns
from .segments import Ints, Table, check_runs, run_positions, run_starts

# From this size on, torch copies a run on its OpenMP pool, which stalls for milliseconds on a busy machine.
RUN_ELEMENTS = 1 << 15
# The least that each index must hold for its segment to be worth planning.
INDEX_BYTES = 1 << 10
# On a GPU, index_select moves rows that are no multiple of 16 bytes an element at a time. From about this
# size of output, that costs more than the launch of our own kernel.
ODD_ROWS_BYTES = 4 * GPU_BYTES_PER_TENSOR


@dataclass(slots=True, eq=False)
class Take(Job):
    """The runs `[start, start + length)` of axis `dim`, end to end. Without `lengths`, `index_select`."""

    tensor: Tensor
    starts: Ints
    lengths: Ints | None = None
    dim: int = 0

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.tensor,)

    def checked_shape(self) -> tuple[int, ...]:
        shape = self.tensor.shape
        check_axis(self.dim, len(shape))
        return resized(shape, self.dim, check_runs(self.starts, self.lengths, shape[self.dim]))

    def shortcut(self) -> Tensor | None:
        if self.lengths is not None and len(self.starts) != 1:
            return None
        if self._is_worth_a_table():
            return None
        self.checked_shape()
        return (
            gather_all([self.tensor], self.dim, self.starts)[0] if self.lengths is None else self.reference()
        )

    def _is_worth_a_table(self) -> bool:
        """For one run, or single indices. Either way, the job is checked next."""
        tensor, count = self.tensor, len(self.starts)
        if not (0 <= self.dim < tensor.ndim and tensor.is_contiguous() and (size := tensor.nbytes)):
            return False
        size //= tensor.shape[self.dim]
        if self.lengths is None:
            # All that the kernel has over index_select is huge pages.
            return tensor.is_cpu and size >= INDEX_BYTES and size * count >= HUGE_BYTES
        least = RUN_ELEMENTS * tensor.itemsize if tensor.is_cpu else GPU_BYTES_PER_TENSOR
        return len(self.lengths) == 1 and size * self.lengths.item() >= least

    def reference(self) -> Tensor:
        if self.lengths is not None and len(self.starts) == 1:
            run = self.tensor.narrow(self.dim, self.starts.item(), self.lengths.item())
            return run.clone(memory_format=torch.contiguous_format)
        return gather(self.tensor, self.dim, _positions(self.starts, self.lengths))

    def plan(self, out: Tensor, table: Table) -> None:
        source = table.source(self.tensor, self.dim)
        lengths = np.ones_like(self.starts) if self.lengths is None else self.lengths
        base, target, pitch = source.tensor.data_ptr(), out.data_ptr(), out.nbytes // source.lines
        if len(lengths) == 1:
            table.add(source.runs(base + self.starts.item() * source.step, lengths.item(), target, pitch))
        else:
            targets = target + run_starts(lengths) * source.unit
            table.add(source.runs(base + self.starts * source.step, lengths, targets, pitch))

    def backward(self) -> Backward:
        shape, dim = self.tensor.shape, self.dim
        starts, lengths = self.starts.copy(), None if self.lengths is None else self.lengths.copy()
        return lambda grad: [scatter_add(grad, dim, _positions(starts, lengths), shape)]


def _positions(starts: Ints, lengths: Ints | None) -> Ints:
    return starts if lengths is None else run_positions(starts, lengths)


def gather(tensor: Tensor, dim: int, positions: Ints) -> Tensor:
    """`index_select` by a host array."""
    if torch.compiler.is_compiling():
        return tensor.index_select(dim, torch.as_tensor(positions, device=tensor.device))
    return index_select(tensor, dim, beside(tensor, upload(positions, tensor.device)))


def gather_all(tensors: Sequence[Tensor], dim: int, positions: Ints) -> list[Tensor]:
    """`gather` from each, with one upload to each device. The positions must be in range."""
    indices: dict[torch.device, Tensor] = {}
    runs: dict[torch.device, Runs] = {}
    gathered = []
    for tensor in tensors:
        device = CPU if tensor.is_cpu else tensor.device  # asking a tensor for its device builds an object
        if (index := indices.get(device)) is None:
            index = indices[device] = upload(positions, device)
        if type(tensor) is not Tensor:
            index = beside(tensor, index)
        elif device is not CPU and _has_many_odd_rows(tensor, dim, len(positions)):
            runs[device] = runs.get(device) or Runs.of_one(index)
            gathered.append(TakeRuns(tensor, runs[device], dim).run())
            continue
        gathered.append(index_select(tensor, dim, index))
    return gathered


def _has_many_odd_rows(tensor: Tensor, dim: int, count: int) -> bool:
    row = math.prod(tensor.shape[dim + 1 :]) * tensor.itemsize
    if row * count < ODD_ROWS_BYTES or row % 16 == 0 or row < INDEX_BYTES:
        return False
    return triton_reaches([tensor]) and tensor.is_contiguous()


def scatter_add(grad: Tensor, dim: int, positions: Ints, shape: Sequence[int]) -> Tensor:
    """The gradient of `gather`."""
    return grad.new_zeros(shape).index_add_(dim, upload(positions, grad.device), grad)

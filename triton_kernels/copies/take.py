"""Gather runs of an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .job import Backward, Job, check_axis, resized
from .memory import HUGE_BYTES, addressable, allocate, need_gradients, upload
from .segments import Ints, Table, check_runs, run_positions, run_starts

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


@dataclass(slots=True, eq=False)
class Take(Job):
    """The runs `[start, start + length)` of axis `dim`, laid end to end. Without `lengths`, `index_select`."""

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
        tensor, shape = self.tensor, self.checked_shape()
        if self.lengths is not None:
            run = tensor.narrow(self.dim, int(self.starts[0]), shape[self.dim])
            if run.numel() * run.itemsize < HUGE_BYTES or not addressable([run]):
                return run.clone(memory_format=torch.contiguous_format)
            return allocate(shape, run).copy_(run)
        large = tensor.is_cpu and torch.Size(shape).numel() * tensor.itemsize >= HUGE_BYTES
        if not large or tensor.dtype in _UNSIGNED or need_gradients([tensor]) or not addressable([tensor]):
            return self.reference()
        index = upload(self.starts, tensor.device)
        return torch.index_select(tensor, self.dim, index, out=allocate(shape, tensor))

    def reference(self) -> Tensor:
        return gather(self.tensor, self.dim, _positions(self.starts, self.lengths))

    def plan(self, out: Tensor, table: Table) -> None:
        source = table.source(self.tensor, self.dim)
        lengths = np.ones_like(self.starts) if self.lengths is None else self.lengths
        addresses = source.tensor.data_ptr() + self.starts * source.step
        targets = out.data_ptr() + run_starts(lengths) * source.unit
        table.add(source.runs(addresses, lengths, targets, out.nbytes // source.lines))

    def backward(self) -> Backward:
        shape, dim = self.tensor.shape, self.dim
        starts, lengths = self.starts.copy(), None if self.lengths is None else self.lengths.copy()
        return lambda grad: [scatter_add(grad, dim, _positions(starts, lengths), shape)]


def _positions(starts: Ints, lengths: Ints | None) -> Ints:
    return starts if lengths is None else run_positions(starts, lengths)


def gather(tensor: Tensor, dim: int, positions: Ints) -> Tensor:
    """`index_select` by a host array, for the dtypes that torch leaves out too."""
    if torch.compiler.is_compiling():
        return tensor.index_select(dim, torch.as_tensor(positions, device=tensor.device))
    index = upload(positions, tensor.device)
    if tensor.dtype in _UNSIGNED:
        return tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize]).index_select(dim, index).view(tensor.dtype)
    return tensor.index_select(dim, index)


def scatter_add(grad: Tensor, dim: int, positions: Ints, shape: Sequence[int]) -> Tensor:
    """The gradient of `gather`."""
    return grad.new_zeros(shape).index_add_(dim, upload(positions, grad.device), grad)

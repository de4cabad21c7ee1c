"""Gather and pad by runs that only the device knows. The host has just their number and their total."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .job import Backward, Copy, Side, connected, resized, rows_apart, rows_end_to_end
from .memory import allocate, index_select, triton_reaches
from .segments import Source, fill_pattern, source_of


class Runs(NamedTuple):
    """Runs that a survey has checked, of `total` entries in all. The kernels trust them.

    Row 0 of the int64 `table` holds their starts. Row 1 holds their offsets when laid end to end, of which
    there is one more. Whatever follows those is undefined.
    """

    table: Tensor
    number: int
    total: int

    @classmethod
    def of_one(cls, starts: Tensor) -> Runs:
        """Runs of one entry each, from indices that are known to be in range."""
        number = len(starts)
        table = torch.arange(number + 1, device=starts.device).repeat(2, 1)
        table[0, :number] = starts
        return cls(table, number, number)

    @property
    def offsets(self) -> Tensor:
        return self.table[1, : self.number + 1]

    def positions(self) -> Tensor:
        """Every index that the runs cover, in order."""
        offsets = self.offsets
        shifts = self.table[0, : self.number] - offsets[:-1]
        # Told the size, torch does not wait to learn it.
        each = shifts.repeat_interleave(offsets.diff(), output_size=self.total)
        return each + torch.arange(self.total, device=offsets.device)


@dataclass(slots=True, eq=False)
class TakeRuns(Copy):
    """The runs of axis `dim`, end to end. With `by_row`, starts count through axes 0 and `dim` together."""

    tensor: Tensor
    runs: Runs
    dim: int
    by_row: bool = False

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.tensor,)

    def run(self) -> Tensor:
        """Queue the copy, without a wait."""
        tensor, (table, number, total), first = self.tensor, self.runs, int(self.by_row)
        if not triton_reaches(self.inputs):
            return self._by_torch()
        from .run_kernels import take_runs

        out = allocate(resized(tensor.shape, self.dim, total)[first:], tensor)
        if out.numel():
            source = _dense_lines(tensor, self.dim, first)
            row_pitch = source.tensor.stride(0) * tensor.itemsize * first
            take_runs(table, number, source, tensor.shape[self.dim], row_pitch, out)
        return connected(self, out)

    def _by_torch(self) -> Tensor:
        """For a gradient that is more than its bytes."""
        flat = rows_end_to_end(self.tensor, self.dim) if self.by_row else self.tensor
        return index_select(flat, self.dim - self.by_row, self.runs.positions())

    def backward(self) -> Backward:
        runs, by_row, shape, axis = self.runs, self.by_row, self.tensor.shape, self.dim - self.by_row
        size = shape[self.dim] * (shape[0] if by_row else 1)

        def spread(grad: Tensor) -> list[Tensor]:
            flat = grad.new_zeros(resized(grad.shape, axis, size)).index_add_(axis, runs.positions(), grad)
            return [rows_apart(flat, shape, axis + 1) if by_row else flat]

        return spread


@dataclass(slots=True, eq=False)
class PadRuns(Copy):
    """`Pad`, for the rows that the runs' offsets cut from axis `dim`. None is longer than `width`."""

    values: Tensor
    runs: Runs
    dim: int
    width: int
    value: complex = 0
    side: Side = "right"

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.values,)

    def run(self) -> Tensor:
        """Queue the copy, without a wait. Triton must reach the values."""
        from .run_kernels import pad_runs

        values = self.values
        out = allocate((self.runs.number, *resized(values.shape, self.dim, self.width)), values)
        if out.numel():
            pattern = fill_pattern(self.value, values.dtype)
            pad_runs(self.runs.offsets, _dense_lines(values, self.dim), out, self.side == "left", pattern)
        return connected(self, out)

    def backward(self) -> Backward:
        offsets, dim = self.runs.offsets, self.dim + 1
        starts = torch.arange(len(offsets), device=offsets.device) * self.width
        if self.side == "left":
            starts[:-1] += self.width - offsets.diff()
        among_padding = self.runs._replace(table=torch.stack([starts, offsets]))
        return lambda grad: [TakeRuns(grad, among_padding, dim, by_row=True).run()]


def _dense_lines(tensor: Tensor, axis: int, first: int = 0) -> Source:
    """A source in which a run is one stretch of bytes in each line."""
    source = source_of(tensor, axis, first)
    return source if source.step == source.unit else source_of(source.tensor.contiguous(), axis, first)

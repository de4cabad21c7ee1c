"""Move between rows laid end to end and rows padded to one width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .job import Backward, Job, Side, check_axis, check_side, resized, rows_apart, rows_end_to_end
from .launch import run
from .segments import (
    Ints,
    Segments,
    Table,
    check_fill,
    check_runs,
    fill_pattern,
    run_positions,
    run_starts,
)
from .take import gather, scatter_add


@dataclass(slots=True, eq=False)
class Pad(Job):
    """Cut axis `dim` into rows of `lengths`, pad each to `width` on `side`, and stack them on axis 0."""

    values: Tensor
    lengths: Ints
    dim: int
    width: int
    value: complex = 0
    side: Side = "right"

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.values,)

    def checked_shape(self) -> tuple[int, ...]:
        shape = self.values.shape
        check_axis(self.dim, len(shape))
        check_side(self.side)
        check_fill(self.value, self.values.dtype)
        if self.width < 0:
            raise ValueError(f"the width is {self.width}")
        total = check_runs(np.zeros_like(self.lengths), self.lengths, self.width)
        if total != shape[self.dim]:
            raise IndexError(f"the lengths sum to {total}, on an axis of size {shape[self.dim]}")
        return (len(self.lengths), *resized(shape, self.dim, self.width))

    def reference(self) -> Tensor:
        values, dim, rows = self.values, self.dim, len(self.lengths)
        total = values.shape[dim]
        extended = torch.cat([values, values.new_full(resized(values.shape, dim, 1), self.value)], dim)
        positions = np.full(rows * self.width, total, np.int64)
        positions[run_positions(np.arange(rows) * self.width + self._columns(), self.lengths)] = np.arange(
            total
        )
        padded = torch.unflatten(gather(extended, dim, positions), dim, (rows, self.width))
        return padded.movedim(dim, 0).clone(memory_format=torch.contiguous_format)

    def plan(self, out: Tensor, table: Table) -> None:
        source, lengths = table.source(self.values, self.dim), self.lengths
        unit, pitch = source.unit, self.width * source.unit
        rows = out.data_ptr() + np.arange(len(lengths), dtype=np.int64) * (source.lines * pitch)
        addresses = source.tensor.data_ptr() + run_starts(lengths) * source.step
        table.add(source.runs(addresses, lengths, rows + self._columns() * unit, pitch))
        gaps = rows + lengths * unit if self.side == "right" else rows
        pattern = fill_pattern(self.value, out.dtype)
        table.add(Segments(*pattern, gaps, pitch, source.lines, pitch - lengths * unit, is_fill=1))

    def backward(self) -> Backward:
        lengths, columns, dim = self.lengths.copy(), self._columns(), self.dim + 1
        return lambda grad: run([Unpad(grad, np.arange(len(lengths), dtype=np.int64), columns, lengths, dim)])

    def _columns(self) -> Ints:
        return np.zeros_like(self.lengths) if self.side == "right" else self.width - self.lengths


@dataclass(slots=True, eq=False)
class Unpad(Job):
    """The runs `[start, start + length)` of axis `dim`, each from its row of axis 0, laid end to end."""

    padded: Tensor
    rows: Ints
    starts: Ints
    lengths: Ints
    dim: int

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.padded,)

    def checked_shape(self) -> tuple[int, ...]:
        shape = self.padded.shape
        check_axis(self.dim, len(shape), first=1)
        total = check_runs(self.starts, self.lengths, shape[self.dim])
        if check_runs(self.rows, None, shape[0]) != len(self.starts):
            raise ValueError(f"{len(self.starts)} starts, but {len(self.rows)} rows")
        return resized(shape, self.dim, total)[1:]

    def reference(self) -> Tensor:
        flat = rows_end_to_end(self.padded, self.dim)
        return gather(flat, self.dim - 1, run_positions(self._flat_starts(), self.lengths))

    def plan(self, out: Tensor, table: Table) -> None:
        source = table.source(self.padded, self.dim, first=1)
        row_bytes = source.tensor.stride(0) * out.itemsize
        addresses = source.tensor.data_ptr() + self.rows * row_bytes + self.starts * source.step
        targets = out.data_ptr() + run_starts(self.lengths) * source.unit
        table.add(source.runs(addresses, self.lengths, targets, out.nbytes // source.lines))

    def backward(self) -> Backward:
        shape, axis = self.padded.shape, self.dim - 1
        starts, lengths = self._flat_starts(), self.lengths.copy()

        def spread(grad: Tensor) -> list[Tensor]:
            flat_shape = resized(grad.shape, axis, shape[0] * shape[axis + 1])
            flat = scatter_add(grad, axis, run_positions(starts, lengths), flat_shape)
            return [rows_apart(flat, shape, axis + 1)]

        return spread

    def _flat_starts(self) -> Ints:
        return self.rows * self.padded.shape[self.dim] + self.starts

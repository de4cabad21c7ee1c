"""Every layout of a value, seen as rows of tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import upload
from ...triton_kernels.rules import Operand
from ..base.errors import ContractError
from ..base.offsets import OffsetTable, as_integer_tensor, host_ints, read_offsets
from ..ragged import layout
from .numbers import NotNumbersError, alike, are_numbers, as_tensor, cells_of, readable
from .subjects import Cutter, Subject


class Grid(Operand):
    """A value as the kernels read it, and the way back to its own axes."""

    __slots__ = ("axis", "device", "has_rows", "offsets", "place", "verify")

    def __init__(
        self,
        values: Tensor,
        axis: int | None,
        has_rows: bool = True,
        starts: Tensor | None = None,
        stops: Tensor | None = None,
        offsets: Sequence[Tensor] = (),
        verify: Callable[[], object] | None = None,
    ) -> None:
        Operand.__init__(self, values, starts, stops)
        self.device = device = values.device
        # Grids with the same place can go into one task as they are.
        self.place = (device, self.rows) if starts is None else None
        # Where the tokens are among a row's own axes. None if a row is one number.
        self.axis = axis
        # False if the whole value is read as one row.
        self.has_rows = has_rows
        # `verify` reads `offsets` on the host, and raises if they don't fit the values.
        self.offsets, self.verify = offsets, verify

    @property
    def row_ndim(self) -> int:
        return 0 if self.axis is None else len(self.shape) - 1

    def operand(self, device: torch.device, rows: int) -> Operand:
        if self.place == (device, rows):
            return self
        values, starts, stops = _on(device, self.values), self.starts, self.stops
        if starts is None or stops is None:
            return Operand(values.expand(rows, *values.shape[1:]))
        return Operand(values, _on(device, starts), _on(device, stops))

    def row(self, index: int) -> Tensor:
        """One row on the host, as (1, tokens, lines)."""
        if self.starts is None or self.stops is None:
            row = self.values[index % len(self.values)]
        else:
            row = self.values[0, int(self.starts[index]) : int(self.stops[index])]
        return row.cpu().reshape(1, len(row), self.lines)

    def position(self, token: int, line: int) -> tuple[int, ...]:
        """An entry's index in its row, by the row's own axes."""
        if self.axis is None:
            return ()
        rest = [int(index) for index in np.unravel_index(line, self.shape[2:])]
        return (*rest[: self.axis], token, *rest[self.axis :])


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=tensor.is_cpu)


def read(subject: Subject, axis: int | None, *, as_one_row: bool = False, is_unordered: bool = False) -> Grid:
    """`axis` is where a row has its tokens, unless its layout says so. By default it is the first.

    A rule that `is_unordered` looks at each entry by itself, so its rows need have no shape in common.
    """
    value, as_one_row = subject.value, as_one_row or not subject.has_rows
    is_dense = type(value) is Tensor and not value.is_nested and subject.cutter is None
    grid: Grid | None
    if is_dense and value.ndim == 2 and not (as_one_row or subject.layout.row_axis):
        grid = subject.only_grid = subject.only_grid or Grid(readable(value), 0)
        return grid
    key = as_one_row if is_dense and value.ndim < 2 else (axis, as_one_row, is_unordered)
    grids = subject.grids = subject.grids or {}
    if (grid := grids.get(key)) is None:
        grid = grids[key] = _read(subject, axis, as_one_row, is_unordered)
    return grid


def _read(subject: Subject, axis: int | None, as_one_row: bool, is_unordered: bool) -> Grid:
    value, declared = subject.value, subject.layout
    if layout.is_jagged(value):
        return _of_jagged(value, subject.path)
    if subject.cutter is not None:
        return _of_packed(as_tensor(value), subject.cutter, axis or 0, subject.path)
    if declared.token_axis is not None:
        axis = declared.token_axis
    cells = cells_of(value)
    if cells and declared.holds_sequences and not as_one_row and all(cell is None for cell in cells):
        cells = [()] * len(cells)
    if cells is not None and not as_one_row and not are_numbers(cells):
        rows = [None if cell is None else as_tensor(cell, may_flatten=is_unordered) for cell in cells]
        if any(row is not None and row.ndim for row in rows):
            return _of_rows(rows, axis or 0, is_unordered)
    tensor = as_tensor(value, may_flatten=is_unordered)
    as_one_row = as_one_row or not tensor.ndim
    if as_one_row:
        tensor = tensor.unsqueeze(0)
    elif declared.row_axis and -tensor.ndim <= declared.row_axis < tensor.ndim:  # an empty list has one axis
        tensor, axis = tensor.movedim(declared.row_axis, 0), -1 if axis is None else axis
    if tensor.ndim == 1:
        return Grid(tensor.unsqueeze(1), None, not as_one_row)
    axis = (axis or 0) % (tensor.ndim - 1)
    return Grid(tensor.movedim(axis + 1, 1) if axis else tensor, axis, not as_one_row)


def _of_jagged(value: Tensor, path: str) -> Grid:
    layout.inspect_shape(value, path=path)
    tensors = layout.offsets_tensors(value)
    offsets, *lengths = map(as_tensor, tensors)
    axis, ends = layout.tagged_dim(value) - 1, offsets.long().contiguous()
    if lengths and lengths[0].shape != ends[1:].shape:
        layout.inspect(value, path=path)  # this raises
    starts = ends[:-1]
    stops = starts + lengths[0] if lengths else ends[1:]
    values = as_tensor(layout.stored_values(value)).movedim(axis, 0).unsqueeze(0)
    return Grid(
        values, axis, True, starts, stops, tensors, functools.partial(layout.inspect, value, path=path)
    )


def _of_packed(tensor: Tensor, cutter: Cutter, axis: int, path: str) -> Grid:
    if not tensor.ndim:
        raise NotNumbersError("one number, which cannot be cut into rows")
    cuts, axis = as_integer_tensor(cutter.value, cutter.path), axis % tensor.ndim if cutter.is_loose else 0
    ends = as_tensor(cuts).long().contiguous()
    if not cutter.is_offsets:
        ends = torch.cat([ends.new_zeros(1), ends.cumsum(0)])

    def verify() -> None:
        if cutter.is_offsets:
            total = read_offsets(cuts, path=cutter.path).total
        else:
            total = OffsetTable.from_lengths(host_ints(cuts, path=cutter.path), "cpu").total
        if total != (size := tensor.shape[axis]):
            problem = (
                f"has {size} entries on axis {axis}, but the rows given by {cutter.path} add up to {total}"
            )
            raise ContractError(problem, "offsets", path=path, expected=total, found=size)

    return Grid(tensor.movedim(axis, 0).unsqueeze(0), axis, True, ends[:-1], ends[1:], [cuts], verify)


def _of_rows(cells: list[Any], axis: int, is_unordered: bool) -> Grid:
    """A list with a sequence for each row. None is a row of no tokens."""
    rows = alike([cell for cell in cells if cell is not None])
    ndim = max(row.ndim for row in rows)
    axis %= ndim
    rests = {(row.shape[:axis], row.shape[axis + 1 :], row.ndim) for row in rows if row.numel()}
    if len(rests) > 1 or any(not row.ndim for row in rows):
        if not is_unordered:
            raise NotNumbersError("rows that differ in more than their length")
        rows, axis = [row.reshape(-1) for row in rows], 0
    full = [row.movedim(axis, 0) for row in rows if row.numel()]
    lengths = iter([row.shape[axis] if row.numel() else 0 for row in rows])
    ends = np.cumsum([0, *(0 if cell is None else next(lengths) for cell in cells)], dtype=np.int64)
    values = torch.cat(full) if full else rows[0].reshape(0)
    cuts = upload(ends, values.device)
    return Grid(values.unsqueeze(0), axis, True, cuts[:-1], cuts[1:])

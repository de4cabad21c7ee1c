"""Where the rows of a tensor lie in its memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..copies import Ints, Side, require_storage, upload


@dataclass(slots=True, eq=False)
class Runs:
    """Rows to hash. `grid` has the axes (row, line, position, entry), and each line is contiguous.

    Positions run along the axis on which rows may differ in length. With `offsets`, the grid has one row,
    which they cut into many. With `padding`, the positions on its `side` that hold nothing else are left out.
    """

    grid: Tensor
    offsets: Ints | None = None
    padding: Tensor | None = None
    side: Side = "right"

    @classmethod
    def dense(cls, tensor: Tensor, dim: int = 1, padding: Tensor | None = None, side: Side = "right") -> Runs:
        """A row for each index of axis 0. `padding` is one number in the tensor's dtype, on axis `dim`."""
        return cls(_as_grid(_readable(tensor), dim), None, padding, side)

    @classmethod
    def packed(cls, values: Tensor, offsets: Ints, dim: int = 0) -> Runs:
        """Rows laid end to end on axis `dim`. The offsets must not fall."""
        if not (len(offsets) and offsets[0] >= 0 and offsets[-1] <= values.shape[dim]):
            raise IndexError(f"the offsets reach outside the {values.shape[dim]} entries of axis {dim}")
        return cls(_as_grid(_readable(values)[None], dim + 1), offsets)

    @property
    def rows(self) -> int:
        return self.grid.shape[0] if self.offsets is None else len(self.offsets) - 1

    def geometry(self) -> tuple[int, int, int, int, int]:
        """The number of lines. Then, in bytes: a row's pitch, a line's pitch, a line, and a position."""
        grid, itemsize = self.grid, self.grid.itemsize
        (_, lines, positions, entries), (row_stride, line_stride, _, _) = grid.shape, grid.stride()
        row_pitch = row_stride * itemsize if self.offsets is None else 0
        return lines, row_pitch, line_stride * itemsize, positions * entries * itemsize, entries * itemsize

    def spans(self) -> Tensor | None:
        """For rows that differ in length, the byte at which each starts in its lines, and where it stops.

        They are the two rows of a tensor on the grid's device, which is never waited for.
        """
        _, _, _, width, unit = self.geometry()
        if self.offsets is not None:
            return upload(self.offsets * unit, self.grid.device).unfold(0, self.rows, 1).contiguous()
        if self.padding is None:
            return None
        grid, padding = self.grid, self.padding
        if grid.itemsize == 1 and grid.is_floating_point():  # float8 lacks comparisons on some devices
            grid, padding = grid.float(), padding.float()
        is_kept = (grid == grid if padding.isnan() else grid != padding).any(3).any(1)
        is_any, gap = (is_kept if self.side == "left" else is_kept.flip(1)).max(1)
        gap = torch.where(is_any, gap * unit, width)
        edge = torch.zeros_like(gap)
        return torch.stack([gap, edge + width] if self.side == "left" else [edge, width - gap])


def _readable(tensor: Tensor) -> Tensor:
    # A subclass may have no memory of its own, and nor have the zeros that autograd hands out.
    if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor._is_zerotensor():
        require_storage(tensor)
    return tensor


def _as_grid(tensor: Tensor, dim: int) -> Tensor:
    shape = tensor.shape
    sizes = math.prod(shape[1:dim]), math.prod(shape[dim : dim + 1]), math.prod(shape[dim + 1 :])
    grid = tensor.detach().resolve_conj().resolve_neg().reshape(shape[0], *sizes)
    _, _, position_stride, entry_stride = grid.stride()
    are_lines_whole = (sizes[2] == 1 or entry_stride == 1) and (sizes[1] == 1 or position_stride == sizes[2])
    return (
        grid
        if are_lines_whole and not grid._is_zerotensor()
        else grid.clone(memory_format=torch.contiguous_format)
    )

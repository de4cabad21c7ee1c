"""Join tensors along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .job import Backward, Job, Side, check_axis, check_side, resized
from .memory import GPU_BYTES_PER_TENSOR, HUGE_BYTES
from .segments import Segments, Table, check_fill, fill_pattern

# Planning takes the host a few microseconds a tensor, which huge pages save on about this size.
CPU_BYTES_PER_TENSOR = 32 << 10


@dataclass(slots=True, eq=False)
class Concat(Job):
    """`torch.cat`. The caller sees to it that the dtypes agree: small jobs go to torch unchecked."""

    tensors: Sequence[Tensor]
    dim: int = 0

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.tensors

    def checked_shape(self) -> tuple[int, ...]:
        shapes = _agreeing_shapes(self.tensors, self.dim, self.dim)
        return resized(shapes[0], self.dim, sum(shape[self.dim] for shape in shapes))

    def shortcut(self) -> Tensor | None:
        tensors = self.tensors
        if not tensors:
            return None
        first = tensors[0]
        # An estimate, so that small jobs cost nothing per tensor.
        each = max(first.numel(), tensors[-1].numel()) * first.itemsize
        least = CPU_BYTES_PER_TENSOR if first.is_cpu else GPU_BYTES_PER_TENSOR
        return self.reference() if each < least or each * len(tensors) < HUGE_BYTES else None

    def reference(self) -> Tensor:
        return torch.cat(tuple(self.tensors), self.dim)

    def plan(self, out: Tensor, table: Table) -> None:
        target = out.data_ptr()
        for tensor in self.tensors:
            source, length = table.source(tensor, self.dim), tensor.shape[self.dim]
            table.add(source.runs(source.tensor.data_ptr(), length, target, out.nbytes // source.lines))
            target += length * source.unit

    def backward(self) -> Backward:
        dim, sizes = self.dim, [tensor.shape[self.dim] for tensor in self.tensors]
        return lambda grad: grad.split_with_sizes(sizes, dim)


@dataclass(slots=True, eq=False)
class ConcatPadded(Job):
    """Join on axis 0, with `value` added on `side` of axis `dim` to make each as wide as the widest."""

    tensors: Sequence[Tensor]
    dim: int
    value: complex = 0
    side: Side = "right"

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.tensors

    def checked_shape(self) -> tuple[int, ...]:
        shapes = _agreeing_shapes(self.tensors, 0, self.dim)
        check_axis(self.dim, len(shapes[0]), first=1)
        check_side(self.side)
        check_fill(self.value, self.tensors[0].dtype)
        return resized(resized(shapes[0], 0, sum(shape[0] for shape in shapes)), self.dim, self._widest())

    def reference(self) -> Tensor:
        out = self.tensors[0].new_full(self.checked_shape(), self.value)
        for tensor, (row, rows, column, width) in zip(self.tensors, self._places(), strict=True):
            out.narrow(0, row, rows).narrow(self.dim, column, width).copy_(tensor)
        return out

    def plan(self, out: Tensor, table: Table) -> None:
        widest, row_bytes = out.shape[self.dim], out.nbytes // len(out)
        pattern = fill_pattern(self.value, out.dtype)
        for tensor, (row, _, column, width) in zip(self.tensors, self._places(), strict=True):
            source = table.source(tensor, self.dim)
            target, unit = out.data_ptr() + row * row_bytes, source.unit
            table.add(source.runs(source.tensor.data_ptr(), width, target + column * unit, widest * unit))
            gap = target + (width * unit if self.side == "right" else 0)
            table.add(
                Segments(*pattern, gap, widest * unit, source.lines, (widest - width) * unit, is_fill=1)
            )

    def backward(self) -> Backward:
        dim, places = self.dim, self._places()
        return lambda grad: [
            grad.narrow(0, row, rows).narrow(dim, column, width) for row, rows, column, width in places
        ]

    def _widest(self) -> int:
        return max([tensor.shape[self.dim] for tensor in self.tensors])

    def _places(self) -> list[tuple[int, int, int, int]]:
        """Each tensor's first row, row count, first column and width in the output."""
        places, row, widest = [], 0, self._widest()
        for tensor in self.tensors:
            rows, width = tensor.shape[0], tensor.shape[self.dim]
            places.append((row, rows, 0 if self.side == "right" else widest - width, width))
            row += rows
        return places


def _agreeing_shapes(tensors: Sequence[Tensor], low: int, high: int) -> list[torch.Size]:
    """The shapes of tensors that may differ in nothing but their sizes on the axes `low` and `high`."""
    if not tensors:
        raise ValueError("there are no tensors to join")
    shapes = [tensor.shape for tensor in tensors]
    dtype, device, model = tensors[0].dtype, tensors[0].device, shapes[0]
    check_axis(high, len(model))
    for index, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        fits = shape == model or (
            len(shape) == len(model)
            and all(shape[axis] == model[axis] for axis in range(len(model)) if axis not in (low, high))
        )
        if not fits or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"tensor {index} ({tensor.dtype}, {tuple(shape)}, {tensor.device}) "
                f"does not fit tensor 0 ({dtype}, {tuple(model)}, {device})"
            )
    return shapes

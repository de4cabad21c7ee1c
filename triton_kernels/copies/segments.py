"""The table that both kernels read.

A segment copies `lines` lines of `width` bytes. The lines begin at the addresses `source` and `target`, and
lie `source_pitch` and `target_pitch` bytes apart. A fill segment has no source: those two entries hold the
fill value, repeated to 16 bytes. A table has one row per entry and one column per segment.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
# One value for all the segments of a batch, or one for each.
Entry = int | Ints

SOURCE, SOURCE_PITCH, TARGET, TARGET_PITCH, LINES, WIDTH, IS_FILL = range(7)
ENTRIES = 7
PATTERN_BYTES = 16
_INT64 = np.dtype(np.int64)


class Segments(NamedTuple):
    """One segment, or as many as `target` has addresses."""

    source: Entry
    source_pitch: Entry
    target: Entry
    target_pitch: Entry
    lines: Entry
    width: Entry
    is_fill: int = 0


class Source(NamedTuple):
    """A tensor seen as `lines` lines along one axis. All sizes are in bytes."""

    tensor: Tensor
    lines: int
    pitch: int
    step: int  # from one index of the axis to the next
    unit: int  # what one index of the axis holds, in one line

    def runs(self, address: Entry, lengths: Entry, target: Entry, target_pitch: int) -> Segments:
        """Copy `lengths` indices of the axis, from `address` on."""
        if self.step == self.unit:
            return Segments(address, self.pitch, target, target_pitch, self.lines, lengths * self.unit)
        return Segments(address, self.step, target, self.unit, lengths, self.unit)


class Table:
    """The segments of one launch, and the tensors that must outlive it."""

    def __init__(self) -> None:
        self._single: list[Segments] = []
        self._batches: list[tuple[int, Segments]] = []
        # By id, which the tensor beside each source keeps taken.
        self._sources: dict[tuple[int, int, int], tuple[Tensor, Source]] = {}

    def source(self, tensor: Tensor, axis: int, first: int = 0) -> Source:
        """Lines along `axis`, one for each index of the axes from `first` up to it.

        A layout that segments can't describe is copied to a contiguous one, once for all its jobs.
        """
        key = id(tensor), axis, first
        if key not in self._sources:
            self._sources[key] = tensor, source_of(tensor, axis, first)
        return self._sources[key][1]

    def add(self, segments: Segments) -> None:
        if isinstance(segments.target, int):
            self._single.append(segments)
        else:
            self._batches.append((len(segments.target), segments))

    def array(self) -> Ints:
        """The table, with a spare last row for the kernel's own running total."""
        start = len(self._single)
        table = np.empty((ENTRIES + 1, start + sum(count for count, _ in self._batches)), np.int64)
        if start:
            table[:ENTRIES, :start].T[...] = self._single
        for count, segments in self._batches:
            for row, entry in enumerate(segments):
                table[row, start : start + count] = entry
            start += count
        return table


def source_of(tensor: Tensor, axis: int, first: int = 0) -> Source:
    """`Table.source`, for a tensor that only one copy reads."""
    require_storage(tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    shape, size = tensor.shape, tensor.itemsize
    lines, inner = math.prod(shape[first:axis]), math.prod(shape[axis + 1 :])
    pitch, step = shape[axis] * inner, inner
    if not tensor.is_contiguous():
        strides = tensor.stride()
        outer = _merged_stride(shape[first:axis], strides[first:axis])
        dense_inner = _merged_stride(shape[axis + 1 :], strides[axis + 1 :]) == 1
        dense_axis = shape[axis] == 1 or strides[axis] == inner
        if outer is not None and dense_inner and (dense_axis or lines == 1):
            pitch, step = outer, inner if dense_axis else strides[axis]
        else:
            tensor = tensor.contiguous()
    return Source(tensor, lines, pitch * size, step * size, inner * size)


def is_freed(tensor: Tensor) -> bool:
    """FSDP and offloading free a tensor's memory but keep its shape. Whatever read it would crash."""
    return bool(tensor.numel() and torch._C._has_storage(tensor) and not tensor.untyped_storage().nbytes())


def require_storage(tensor: Tensor) -> None:
    if is_freed(tensor):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")


def _merged_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one stride that walks these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False):  # noqa: RUF007
        if outer != size * inner:
            return None
    return axes[-1][1] if axes else 1


def check_fill(value: complex, dtype: torch.dtype) -> None:
    """Raise ValueError unless `dtype` can hold `value`. Floats may round, but not overflow."""
    if not isinstance(value, (int, float, complex)):
        raise ValueError(f"a fill value is a Python number, not {type(value).__name__}")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"torch takes no integer of over 64 bits as a fill value, such as {value!r}")
    if dtype.is_complex:
        fits = _holds_float(value.real, dtype) and _holds_float(value.imag, dtype)
    elif isinstance(value, complex):
        fits = False
    elif dtype.is_floating_point:
        fits = _holds_float(value, dtype)
    else:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise ValueError(f"{dtype} can't hold the fill value {value!r}")


def _holds_float(value: float, dtype: torch.dtype) -> bool:
    if abs(value) == math.inf:
        # The fp8 types whose names hold "fn" are finite: they have NaN, but no infinity.
        return "fn" not in str(dtype)
    limits = torch.finfo(dtype)
    return not (value < limits.min or value > limits.max)


def fill_pattern(value: complex, dtype: torch.dtype) -> tuple[int, int]:
    """The `source` and `source_pitch` of a fill segment."""
    repeated = torch.full((PATTERN_BYTES // dtype.itemsize,), value, dtype=dtype, device="cpu")
    low, high = repeated.view(torch.int64).tolist()
    return low, high


def _is_ints(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == _INT64 and array.ndim == 1


def check_runs(starts: Ints, lengths: Ints | None, size: int) -> int:
    """Raise unless every run lies within `size`, and return their total length. None means runs of one."""
    if not (_is_ints(starts) and (lengths is None or _is_ints(lengths))):
        raise ValueError("starts and lengths must be 1-D int64 arrays")
    if lengths is not None and len(starts) == len(lengths) == 1:
        start, length = starts.item(), lengths.item()
        if 0 <= start <= start + length <= size:
            return length
    # Read as unsigned, a negative number is out of range too.
    first = starts.view(np.uint64)
    if lengths is None:
        outside = first >= size
    elif len(lengths) != len(starts):
        raise ValueError(f"{len(starts)} starts, but {len(lengths)} lengths")
    else:
        outside = (first > size) | (lengths.view(np.uint64) > (size - starts).view(np.uint64))
    if np.count_nonzero(outside):
        at = int(outside.argmax())
        length = 1 if lengths is None else lengths[at]
        raise IndexError(f"run {at} (start {starts[at]}, length {length}) is outside an axis of size {size}")
    return len(starts) if lengths is None else int(np.add.reduce(lengths))


def run_starts(lengths: Ints) -> Ints:
    """Where each run begins when they are laid end to end."""
    starts: Ints = np.add.accumulate(lengths) - lengths
    return starts


def run_positions(starts: Ints, lengths: Ints) -> Ints:
    """Every index that the runs cover, in order."""
    positions = (starts - run_starts(lengths)).repeat(lengths)
    positions += np.arange(len(positions))
    return positions

"""Tasks as a table of integers, with one row each, which the numba and Triton kernels read and answer in.

Both load every dtype as sign-extended bits, so that one compiled kernel serves all.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from .tasks import DTYPES, NO_ROW, Kind, Operand, Task, gap_scale

# The verdict: the first bad row, and whether a mask has a 1.
FIRST_BAD, HAS_A_ONE = 0, 1
KIND, ROWS, LINES = 2, 3, 4
# Whether the inner loop runs over a token's lines, and not over a line's tokens.
ACROSS = 5
# Short rows are judged as one long one. This many of its tokens make a true row.
PER_ROW = 6
# The kind's own arguments, under their names for each.
LOWEST_KEY, KEY_SPAN, IS_EMPTY = 7, 8, 9
SIDE, NEEDS_A_ONE = 7, 8
SCALE_BITS, LIMIT_BITS = 7, 8
# An operand's entries. Strides are in bytes, and the width is 0 where there is no such operand.
ADDRESS, ROW_STRIDE, TOKEN_STRIDE, LINE_STRIDE, LENGTH, STARTS, STOPS, WIDTH, MANTISSA = range(9)
SUBJECT, MASK, OTHER, COLUMNS = 10, 19, 28, 37
# The length of a mask whose one token stands for all.
ANY_LENGTH = -1

# Below this many entries, finding a row or a line costs more than reading it.
_SHORT = 128
_HEAD, _OPERAND = struct.Struct(f"{SUBJECT}q"), struct.Struct(f"{MASK - SUBJECT}q")
_ABSENT = bytes(_OPERAND.size)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Looking up a member of an enum takes as long as a call.
_RANGE, _CLOSE = Kind.RANGE, Kind.CLOSE


def table_of(tasks: Sequence[Task]) -> NDArray[np.int64]:
    packed = bytearray().join(map(_row_of, tasks))
    return np.ndarray((len(tasks), COLUMNS), np.int64, packed)


def _row_of(task: Task) -> bytes:
    kind, subject, mask, other = task.kind, task.subject, task.mask, task.other
    tokens, lines, is_across = subject.shape[1], subject.lines, False
    if kind is _RANGE:
        arguments = _keys(subject.dtype, task.low, task.high)
        if 0 < tokens * lines < _SHORT and _lie_alike(subject, mask):
            head = _HEAD.pack(NO_ROW, 0, kind, 1, 1, False, tokens * lines, *arguments)
            return head + _as_one_row(subject) + (_as_one_row(mask) if mask else _ABSENT) + _ABSENT
    else:
        arguments = _tolerance(task.high) if kind is _CLOSE else (task.side, task.needs_a_one, 0)
    if lines > 1 and kind in (_RANGE, _CLOSE):
        _, token_stride, line_stride = subject.values.stride()
        is_across = tokens < lines if min(tokens, lines) < _SHORT else line_stride < token_stride
    return (
        _HEAD.pack(NO_ROW, 0, kind, subject.rows, lines, is_across, NO_ROW, *arguments)
        + (subject.entries or _entries(subject))
        + (_ABSENT if mask is None else _mask_entries(mask))
        + (_ABSENT if other is None else other.entries or _entries(other))
    )


def _lie_alike(subject: Operand, mask: Operand | None) -> bool:
    if subject.starts is not None or not subject.values.is_contiguous():
        return False
    return mask is None or (mask.shape == subject.shape and _lie_alike(mask, None))


def _entries(operand: Operand) -> bytes:
    values, starts, stops, dtype = operand.values, operand.starts, operand.stops, operand.dtype
    strides, width = values.stride(), dtype.itemsize
    by_row, by_line = strides[0] * width, strides[2] * width if operand.lines > 1 else 0
    first = last = 0
    if starts is not None and stops is not None:
        by_row, first, last = 0, starts.data_ptr(), stops.data_ptr()
    operand.entries = entries = _OPERAND.pack(
        values.data_ptr(),
        by_row,
        strides[1] * width,
        by_line,
        operand.shape[1],
        first,
        last,
        width,
        DTYPES[dtype],
    )
    return entries


def _mask_entries(mask: Operand) -> bytes:
    """A mask's only token stands for all, unless the mask is cut into rows."""
    packed = mask.entries or _entries(mask)
    if mask.shape[1] != 1 or mask.starts is not None:
        return packed
    entries = list(_OPERAND.unpack(packed))
    entries[TOKEN_STRIDE], entries[LENGTH] = 0, ANY_LENGTH
    return _OPERAND.pack(*entries)


def _as_one_row(operand: Operand) -> bytes:
    values, width = operand.values, operand.dtype.itemsize
    return _OPERAND.pack(values.data_ptr(), 0, width, 0, values.numel(), 0, 0, width, DTYPES[operand.dtype])


@functools.lru_cache(maxsize=1024)
def _tolerance(atol: float) -> tuple[int, ...]:
    """The bits of the gaps' scale, and of the scaled tolerance."""
    scale = gap_scale(atol)
    return struct.unpack("3q", struct.pack("3d", scale, atol * scale, 0))


@functools.lru_cache(maxsize=1024)
def _keys(dtype: torch.dtype, low: float, high: float) -> tuple[int, ...]:
    """A value is in the range if its key, less the lowest key, is at most the span, as unsigned numbers.

    An integer is its own key. A negative float's key has its magnitude inverted, which orders floats as
    integers are ordered, and puts every NaN beyond the infinities.
    """
    if low > high:
        return 0, 0, True
    ends = [low or -0.0, high or 0.0] if dtype.is_floating_point else [low, high]
    bits = torch.tensor(ends, dtype=dtype, device="cpu").view(_SIGNED[dtype.itemsize]).tolist()
    magnitude = (1 << 8 * dtype.itemsize - 1) - 1 if dtype.is_floating_point else 0
    lowest, highest = (end ^ (magnitude if end < 0 else 0) for end in bits)
    return lowest, (highest - lowest + (1 << 63)) % (1 << 64) - (1 << 63), False

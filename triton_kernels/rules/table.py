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
_ABSENT = (0,) * (MASK - SUBJECT)
_ROW = struct.Struct(f"{COLUMNS}q")
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def table_of(tasks: Sequence[Task]) -> NDArray[np.int64]:
    packed = bytearray().join(map(_row_of, tasks))
    return np.ndarray((len(tasks), COLUMNS), np.int64, packed)


def _row_of(task: Task) -> bytes:
    kind, subject, mask, other = task[:4]
    values, per_row, is_across = subject.values, NO_ROW, False
    rows, (_, tokens, lines) = subject.rows, values.shape
    if kind is Kind.RANGE and 0 < tokens * lines < _SHORT and _lie_alike(subject, mask):
        rows, lines, per_row = 1, 1, tokens * lines
        subject, mask = Operand(values.view(1, -1, 1)), mask and Operand(mask.values.view(1, -1, 1))
    elif lines > 1 and kind in (Kind.RANGE, Kind.CLOSE):
        _, token_stride, line_stride = values.stride()
        is_across = tokens < lines if min(tokens, lines) < _SHORT else line_stride < token_stride
    if kind is Kind.RANGE:
        arguments = _keys(values.dtype, task.low, task.high)
    elif kind is Kind.CLOSE:
        arguments = _tolerance(task.high)
    else:
        arguments = task.side, task.needs_a_one, 0
    head = NO_ROW, 0, kind, rows, lines, is_across, per_row
    operands = _operand(subject) + _operand(mask, may_spread=True) + _operand(other)
    return _ROW.pack(*head, *arguments, *operands)


def _lie_alike(subject: Operand, mask: Operand | None) -> bool:
    if subject.starts is not None or not subject.values.is_contiguous():
        return False
    return mask is None or (mask.values.shape == subject.values.shape and _lie_alike(mask, None))


def _operand(operand: Operand | None, *, may_spread: bool = False) -> tuple[int, ...]:
    if operand is None:
        return _ABSENT
    values, starts, stops = operand
    (_, tokens, lines), (by_row, by_token, by_line), width = values.shape, values.stride(), values.itemsize
    cuts = 0, 0
    if starts is not None and stops is not None:
        by_row, cuts = 0, (starts.data_ptr(), stops.data_ptr())
    elif may_spread and tokens == 1:
        by_token, tokens = 0, ANY_LENGTH
    strides = by_row * width, by_token * width, by_line * width if lines > 1 else 0
    return values.data_ptr(), *strides, tokens, *cuts, width, DTYPES[values.dtype]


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

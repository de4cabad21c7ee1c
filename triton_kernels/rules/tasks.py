"""What the rule kernels are asked, in the terms that all three backends share."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import sys

import torch
from torch import Tensor

NO_ROW = (1 << 63) - 1
"""The verdict of a task that every row passes."""

UNSIGNED = -1
DTYPES: dict[torch.dtype, int] = {
    torch.float64: 52,
    torch.float32: 23,
    torch.float16: 10,
    torch.bfloat16: 7,
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0),
    **dict.fromkeys((torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64), UNSIGNED),
}
"""The dtypes that the kernels read, each float with the bits of its mantissa."""


class Kind(enum.IntEnum):
    RANGE = 0  # from `low` to `high`, wherever the mask is not 0
    MASK = 1  # only 0 and 1, padded on `side`, and 0 wherever the mask is
    POSITIONS = 2  # 0, 1, 2 and so on, along the tokens that the mask keeps
    CLOSE = 3  # a mean gap to `other` of at most `high`, over the entries that the mask keeps


class Side(enum.IntEnum):
    ANY = 0
    RIGHT = 1
    LEFT = 2
    BOTH = 3


class Operand:
    """Values of the shape (rows, tokens, *rest), with any strides. Several tasks may share one.

    A token's further axes are flattened into its *lines*: the vocabulary, for logits. Most fields have one.

    With `starts` and `stops`, which are contiguous int64, the shape is (1, all rows' tokens, *rest). They
    need not have been checked: a row is cut off where the values end.
    """

    __slots__ = ("dtype", "entries", "lines", "rows", "shape", "starts", "stops", "values")

    def __init__(self, values: Tensor, starts: Tensor | None = None, stops: Tensor | None = None) -> None:
        self.shape = shape = values.shape
        self.values = values.flatten(2) if len(shape) > 3 else values
        self.dtype, self.starts, self.stops = values.dtype, starts, stops
        self.rows = shape[0] if starts is None else starts.shape[0]
        self.lines = math.prod(shape[2:]) if len(shape) > 2 else 1
        # Its part of a row in the kernels' table, once a task has needed it.
        self.entries = b""


@dataclasses.dataclass(slots=True, eq=False)
class Task:
    """One rule on one field. All operands are on one device and have the same rows.

    A dense mask may have one token, and any mask one line, for all. Otherwise a row in which the operands
    differ in length breaks the rule. For RANGE, `low` and `high` come from `bounds_in`.
    """

    kind: Kind
    subject: Operand
    mask: Operand | None = None
    other: Operand | None = None
    low: float = 0
    high: float = 0
    side: Side = Side.ANY
    needs_a_one: bool = False


@functools.lru_cache(maxsize=1024)
def bounds_in(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """A closed range as values of `dtype`. If it holds none, the first is the greater.

    A float's bounds are rounded as `clamp` rounds them, so that what was clamped passes.
    """
    if dtype.is_floating_point:
        return _rounded_low(low, dtype), -_rounded_low(-high, dtype)
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    low, high = max(low, least), min(high, most)
    return (math.ceil(low), math.floor(high)) if low <= high else (1, 0)


def _rounded_low(bound: float, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    nearest = float(bound) if abs(bound) <= sys.float_info.max else math.inf if bound > 0 else -math.inf
    rounded: float = torch.tensor(nearest, dtype=dtype, device="cpu").item()
    # Rounding must let in no infinity, nor a zero where the bound is above it.
    if bound > 0:
        return max(rounded, info.smallest_normal * info.eps)
    return rounded if bound == -math.inf else max(rounded, info.min)


def gap_scale(tolerance: float) -> float:
    """Gaps are multiplied by this power of two and rounded down, to about 24 bits of the tolerance.

    Whole numbers add up exactly in any order, so every backend reaches the same verdict.
    """
    return 2.0 ** min(25 - math.frexp(tolerance)[1] if tolerance else 1000, 1000)

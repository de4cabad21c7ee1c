"""Turn the ways to name rows into checked plain numbers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...triton_kernels.copies import Ints
from .errors import ContractError

Indices = Sequence[int] | Sequence[bool] | NDArray[Any] | Tensor | slice
Parts = int | Sequence[int] | NDArray[Any] | Tensor

_INDEX_KINDS = "1-D integers, a slice or a bool mask"


def row_indices(indices: Indices, rows: int) -> Ints:
    """The chosen rows, as a fresh array of numbers in `[0, rows)`. Negative indices count from the end."""
    if isinstance(indices, slice):
        try:
            return np.arange(*indices.indices(rows), dtype=np.int64)
        except (TypeError, ValueError) as error:
            raise ContractError(f"not a slice of rows: {error}", "argument", found=indices) from None
    array = _as_array(indices)
    if array.ndim != 1:
        is_index = array.ndim == 0 and array.dtype.kind in "iu"
        raise ContractError(
            "these are not row indices",
            "argument",
            expected=_INDEX_KINDS,
            found=f"shape {array.shape}" if array.ndim else type(indices).__name__,
            fix=f"for one row, pass [{array}]" if is_index else None,
        )
    if (kind := array.dtype.kind) == "b":
        if len(array) != rows:
            raise ContractError("a mask has one entry per row", "argument", expected=rows, found=len(array))
        return np.flatnonzero(array).astype(np.int64, copy=False)
    if not len(array):
        return np.empty(0, np.int64)
    if kind not in "iu":
        raise ContractError(
            "these are not row indices", "argument", expected=_INDEX_KINDS, found=str(array.dtype)
        )
    lowest, highest = array.item(array.argmin()), array.item(array.argmax())
    if lowest < -rows or highest >= rows:
        index = highest if highest >= rows else lowest
        expected = f"{-rows} to {rows - 1}" if rows else "no index"
        raise ContractError(
            f"index {index} is out of range for {rows} rows", "argument", expected=expected, found=index
        )
    chosen = array.astype(np.int64)
    if lowest < 0:
        chosen[chosen < 0] += rows
    return chosen


def part_sizes(parts: Parts, rows: int) -> list[int]:
    """The row count of each part. From a number of parts, the first ones get a row more than the rest."""
    count, sizes = (parts, None) if type(parts) is int else _count_and_sizes(parts)
    if count < 1:
        raise ContractError("there must be at least one part", "argument", expected="1 or more", found=count)
    if sizes is None:
        size, larger = divmod(rows, count)
        return [size + 1] * larger + [size] * (count - larger)
    if min(sizes) < 0:
        raise ContractError("a part's size is negative", "argument", expected="0 or more", found=min(sizes))
    if sum(sizes) != rows:
        raise ContractError(
            "the parts' sizes must sum to the row count", "argument", expected=rows, found=sum(sizes)
        )
    return sizes


def _count_and_sizes(parts: Parts) -> tuple[int, list[int] | None]:
    given: Any = parts.tolist() if isinstance(parts, (Tensor, np.ndarray)) else parts
    try:
        sizes = list(map(whole_number, given)) if isinstance(given, Sequence) else None
        return whole_number(given) if sizes is None else len(sizes), sizes
    except TypeError as error:
        raise ContractError(f"parts is a count or a list of sizes: {error}", "argument") from None


def whole_number(value: Any) -> int:
    """`value` as an int. Raises TypeError for a float or a bool."""
    if isinstance(value, bool):
        raise TypeError("'bool' object is not a number of things")
    return operator.index(value)


def _as_array(indices: object) -> NDArray[Any]:
    try:
        if not isinstance(indices, Tensor):
            if isinstance(indices, range):
                return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
            return np.asarray(indices)
        if indices.dtype is not torch.uint8:
            return indices.numpy() if indices.is_cpu else indices.numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ContractError(
            f"these are not row indices: {error}", "argument", expected=_INDEX_KINDS
        ) from None
    raise ContractError(
        "torch reads a uint8 tensor as a mask, and NumPy as indices",
        "argument",
        expected=_INDEX_KINDS,
        found=indices.dtype,
        fix="say which with .bool() or .long()",
    )

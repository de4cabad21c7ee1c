"""`select`, `split`, `to_padded` and `from_padded` where the offsets lie on a GPU, and stay there.

A call waits once, for its output's size and for the verdict on its input. These functions only ever accept:
for a fault, and for input that the kernels can't read, they return None. The host then reads the offsets and
words the error, so the two can't disagree about one.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels import copies
from ..base.errors import ContractError
from ..base.host_copies import INTEGER_DTYPES
from ..base.plan import Plan
from ..base.rows import Indices, Parts, part_sizes, row_indices, whole_number
from ..base.selections import Ranges
from .internals import connected_values, is_jagged, stored_parts, wrap

_PICK_DTYPES = INTEGER_DTYPES - {torch.uint8} | {torch.bool}


class _Unchecked(NamedTuple):
    values: Tensor
    rows: copies.Rows
    dim: int


def select(t: Tensor, indices: Indices) -> Tensor | None:
    if (opened := _open(t)) is None or (picks := _picks(indices, opened.rows)) is None:
        return None
    values, rows, dim = opened
    if (found := copies.survey(rows, picks)) is None:
        return None
    [part] = found
    taken = copies.TakeRuns(values, part.runs, dim - 1).run()
    return wrap(taken, _offsets(part, rows.offsets.dtype), dim, part.shortest, part.longest)


def split(t: Tensor, parts: Parts) -> list[Tensor] | None:
    if (opened := _open(t)) is None or (cuts := _cuts(parts, opened.rows)) is None:
        return None
    values, rows, dim = opened
    if (found := copies.survey(rows, range(rows.number), cuts)) is None:
        return None
    if rows.lengths is None:
        plan, totals = Plan(), Ranges([part.runs.total for part in found])
        pieces = plan.finish(totals.of_tensors([values], plan, dim - 1)[0])
    else:
        pieces = [copies.TakeRuns(values, part.runs, dim - 1).run() for part in found]
    # To torch, equal lengths are the same size only if they are the same offsets tensor.
    offsets = {twin: _offsets(found[twin], rows.offsets.dtype) for twin in {part.twin for part in found}}
    return [
        wrap(piece, offsets[part.twin], dim, part.shortest, part.longest)
        for piece, part in zip(pieces, found, strict=True)
    ]


def to_padded(t: Tensor, value: complex, length: int | None, side: copies.Side) -> Tensor | None:
    if (opened := _open(t)) is None:
        return None
    values, rows, dim = opened
    try:
        width = None if length is None else whole_number(length)
        copies.check_side(side)
        copies.check_fill(value, values.dtype)
    except (TypeError, ValueError):
        return None
    if (found := copies.survey(rows, range(rows.number))) is None:
        return None
    [(runs, _, longest, _)] = found
    if width is not None and width < longest:
        return None
    if rows.lengths is not None:
        values = copies.TakeRuns(values, runs, dim - 1).run()
    return copies.PadRuns(values, runs, dim - 1, longest if width is None else width, value, side).run()


def from_padded(x: Tensor, mask: Tensor, dim: int) -> Tensor | None:
    """The caller has checked the shapes."""
    if not copies.triton_reaches((x, mask)) or (found := copies.survey_mask(mask)) is None:
        return None
    rows, runs = found
    values = copies.TakeRuns(x, runs, dim, by_row=True).run()
    return wrap(values, _offsets(rows, torch.int64), dim, rows.shortest, rows.longest)


def _open(t: Tensor) -> _Unchecked | None:
    """A jagged tensor's parts, if a kernel can read them and nothing is wrong but perhaps their numbers."""
    if not is_jagged(t):
        return None
    values, offsets, lengths, dim = stored_parts(t)
    tables = (offsets,) if lengths is None else (offsets, lengths)
    if not copies.triton_reaches((values, *tables)) or not 0 < dim <= values.ndim:
        return None
    if any(table.ndim != 1 or table.dtype not in INTEGER_DTYPES for table in tables):
        return None
    number = offsets.shape[0] - 1
    if number < 0 or (lengths is not None and lengths.shape[0] != number):
        return None
    return _Unchecked(connected_values(t), copies.Rows(offsets, lengths, number, values.shape[dim - 1]), dim)


def _is_beside(argument: object, rows: copies.Rows) -> bool:
    return isinstance(argument, Tensor) and copies.triton_reaches((rows.offsets, argument))


def _picks(indices: Indices, rows: copies.Rows) -> range | Tensor | None:
    try:
        if isinstance(indices, slice):
            return range(rows.number)[indices]
        if not (isinstance(indices, Tensor) and _is_beside(indices, rows)):
            return copies.upload(row_indices(indices, rows.number), rows.offsets.device)
    except (ContractError, TypeError, ValueError):
        return None
    if indices.ndim != 1 or indices.dtype not in _PICK_DTYPES:
        return None
    return None if indices.dtype is torch.bool and len(indices) != rows.number else indices


def _cuts(parts: Parts, rows: copies.Rows) -> int | Tensor | None:
    """The number of near-equal parts, or the rows at which the parts stop."""
    if isinstance(parts, Tensor) and _is_beside(parts, rows) and parts.ndim == 1:
        is_list = len(parts) and parts.dtype in INTEGER_DTYPES
        return parts.to(torch.int64).cumsum(0) if is_list else None
    try:
        sizes = part_sizes(parts, rows.number)
    except ContractError:
        return None
    if sizes == part_sizes(len(sizes), rows.number):
        return len(sizes)
    return copies.upload(np.fromiter(itertools.accumulate(sizes), np.int64), rows.offsets.device)


def _offsets(part: copies.Survey, dtype: torch.dtype) -> Tensor:
    """A tensor of their own, since a backward pass still needs the table."""
    # An inference tensor would have no version counter, which a CUDA graph's capture goes by.
    with torch.inference_mode(False):
        return part.runs.offsets.to(dtype, copy=True)

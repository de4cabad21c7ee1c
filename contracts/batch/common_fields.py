"""Hold a field that both batches of a union have to being equal."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError
from ..columns.column import Column
from ..columns.rows import RowsColumn
from ..containers.kinds import ARRAY, LIST, TENSOR
from ..markers import Packed
from ..ragged import layout
from ..values import MAX_DEPTH, is_lazy, show
from ..values.equality import TooDeepError, first_difference, plainly_equal
from ..values.hashing import Hasher
from .moved import is_among
from .node import Node

_FIX = "leave it out of one of them, or rename it"


def require_equal(left: Node, ours: Column, right: Node, theirs: Column) -> None:
    """Per-row fields are equal where a fingerprint says so, and others as shared values are."""
    x, y = left.values[ours.index][0], right.values[theirs.index][0]
    if ours.per_row:
        # Equal packed values may yet be cut differently.
        is_packed = isinstance(ours.field.marker, Packed)
        if not _surely_equal(ours, theirs, x, y) or (
            is_packed and not np.array_equal(left.notes[ours, 0], right.notes.get((theirs, 0), ()))
        ):
            _require_equal_rows(left, ours, right, theirs)
    elif not (x is y or plainly_equal([x, y])):
        _require_equal_values(ours, x, y)


def _surely_equal(ours: Column, theirs: Column, x: Any, y: Any) -> bool:
    """A quick comparison. False proves nothing."""
    if x is y:
        return True
    if ours.kind is TENSOR and theirs.kind is TENSOR:
        is_alike = layout.is_dense(x) and layout.is_dense(y) and x.dtype is y.dtype and x.device == y.device
        return is_alike and not x.is_meta and torch.equal(x, y)
    if ours.kind is ARRAY and theirs.kind is ARRAY:
        if x.dtype != object or y.dtype != object:
            return bool(x.dtype == y.dtype and np.array_equal(x, y))
        x, y = x.tolist(), y.tolist()
    elif not ((ours.kind is LIST and theirs.kind is LIST) or is_lazy(x)):
        return False
    try:
        return (x == y) is True
    except (TypeError, ValueError, RuntimeError):  # a cell holds an array
        return False


def _require_equal_rows(left: Node, ours: Any, right: Node, theirs: Any) -> None:
    hasher = Hasher()
    x, y = ours.hashed(left, 0, hasher), theirs.hashed(right, 0, hasher)
    if x is None or y is None:
        raise ours.error(
            "is in both `a` and `b`, but its rows are not at hand to compare", "type", None, fix=_FIX
        )
    hasher.run()
    old, new = x.hashes(), y.hashes()
    if not len(rows := np.flatnonzero(old != new)):
        return
    problem = f"differs between `a` and `b` in {len(rows)} of {len(old)} rows, first in row {rows[0]}"
    fix, (expected, found) = _FIX, (x.form, y.form)
    if is_among(new, old).all() and is_among(old, new).all():
        problem += ": it has the same values in another order"
        fix = "mark a field that names the rows with RowIds(), and they are matched by it"
    if expected == found:
        expected, found = _shown_row(left, ours, rows[0]), _shown_row(right, theirs, rows[0])
    raise ours.error(problem, "value", 1, row=int(rows[0]), expected=expected, found=found, fix=fix)


def _shown_row(node: Node, column: Column, row: int) -> str | None:
    """A row that is one number or one cell."""
    if type(column.field.marker) is Packed or not isinstance(column, RowsColumn):
        return None
    cell = node.values[column.index][0][row]
    if getattr(cell, "ndim", 0):
        return None
    return show(cell.item() if isinstance(cell, (torch.Tensor, np.generic)) else cell)


def _require_equal_values(column: Column, x: Any, y: Any) -> None:
    try:
        difference = first_difference(x, y)
    except TooDeepError:
        raise column.error(f"nests more than {MAX_DEPTH} levels deep", "container", None) from None
    if difference:
        path, left, right = difference
        problem = f"is {left!r} in `a`, but {right!r} in `b`"
        raise ContractError(
            problem, "shared", path=column.path + path, shard=1, expected=left, found=right, fix=_FIX
        )

"""Hold a field that both batches of a union have to being equal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.copies import mesh_of
from ..base.errors import ContractError
from ..base.offsets import host_ints, prefetch
from ..columns.column import Column
from ..columns.packed import PackedColumn
from ..columns.ragged import RaggedColumn
from ..columns.rows import RowsColumn
from ..containers.kinds import ARRAY, LIST
from ..ragged import layout
from ..values import MAX_DEPTH, is_lazy, show
from ..values.equality import TooDeepError, comparable, first_difference, plainly_equal
from ..values.hashing import Hasher
from .moved import is_among
from .node import Node

_FIX = "leave it out of one of them, or rename it"


class Common(NamedTuple):
    """One field, in each of the two batches."""

    left: Node
    ours: Column
    right: Node
    theirs: Column

    def values(self) -> tuple[Any, Any]:
        return self.left.values[self.ours.index][0], self.right.values[self.theirs.index][0]


Postponed = tuple[Common, torch.Tensor]
"""A field, and whether it is surely equal: a number that is still on its device."""


def require_equal(field: Common, postponed: list[Postponed]) -> None:
    """Compare now, or leave the verdict on its GPU for `settle`."""
    verdict = _surely_equal(field)
    if isinstance(verdict, torch.Tensor):
        postponed.append((field, verdict))
    elif not verdict:
        _require_equal(field)


def settle(postponed: list[Postponed]) -> None:
    """One wait for all the fields."""
    if postponed:
        with prefetch(verdict for _, verdict in postponed):
            doubtful = [field for field, verdict in postponed if not host_ints(verdict)]
        for field in doubtful:
            _require_equal(field)


def _require_equal(field: Common) -> None:
    """Per-row fields are equal where a fingerprint says so, and others as shared values are."""
    if field.ours.per_row:
        _require_equal_rows(*field)
    else:
        _require_equal_values(field.ours, *field.values())


def _surely_equal(field: Common) -> bool | torch.Tensor:
    """A quick comparison. False proves nothing."""
    (left, ours, right, theirs), (x, y) = field, field.values()
    # Equal packed values may yet be cut differently.
    if isinstance(ours, PackedColumn) and not (
        isinstance(theirs, PackedColumn) and np.array_equal(left.notes[ours, 0], right.notes[theirs, 0])
    ):
        return False
    if x is y:
        return True
    if isinstance(ours, RaggedColumn) and isinstance(theirs, RaggedColumn):
        a, b = ours.read(left, 0), theirs.read(right, 0)
        return a.dim == b.dim and a.table.same_lengths(b.table) and _equal_tensors(a.values, b.values)
    if isinstance(x, torch.Tensor):
        return _equal_tensors(x, y)
    if not ours.per_row:
        return plainly_equal([x, y])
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


def _equal_tensors(x: Any, y: Any) -> bool | torch.Tensor:
    if not (layout.is_dense(x) and layout.is_dense(y)) or mesh_of(x) is not None or mesh_of(y) is not None:
        return False
    if (x.dtype, x.device, x.shape) != (y.dtype, y.device, y.shape) or x.is_meta:
        return False
    return torch.equal(x, y) if x.is_cpu else (comparable(x) == comparable(y)).all().to(torch.uint8)


def _require_equal_rows(left: Node, ours: Any, right: Node, theirs: Any) -> None:
    hasher = Hasher(floats_by_value=True)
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
    if isinstance(column, PackedColumn) or not isinstance(column, RowsColumn):
        return None
    cell = node.values[column.index][0][row]
    if getattr(cell, "ndim", 0) or cell is np.ma.masked:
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

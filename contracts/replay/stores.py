"""One store for each per-row field of a buffer. Reading and writing cost what the rows at hand cost.

A store is made from the field's column in a batch of one row. It takes new rows in two steps, so that every
field can refuse them before any is changed: `cut` copies the first shard of a column, and `put` can't fail.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..batch.assemble import take
from ..batch.node import Node
from ..batch.plan import Plan, Selection
from ..errors import ContractError
from ..markers.column import Column, Pending
from ..markers.offsets import OffsetsColumn
from ..markers.packed import PackedColumn
from ..markers.padded import PaddedColumn
from ..markers.ragged import RaggedColumn
from ..markers.row_ids import RowIdsColumn, with_fresh_repeats
from ..markers.rows import DenseColumn, RowsColumn
from ..markers.traits import Widening
from ..offsets import OffsetTable
from ..ragged import layout
from ..values import object_array
from .copying import copied, unshared


class Store:
    """`ring` is a tensor or array with an entry for each slot. `kind` is part of the stored format."""

    kind = "rows"
    ring: Any

    def __init__(self, model: Any, capacity: int) -> None:
        self.model = model
        self.ring = self.allocate(capacity)

    def allocate(self, capacity: int) -> Any:
        return np.empty(capacity, dtype=object)

    def cut(self, column: Any, slots: Ints) -> Any:
        raise NotImplementedError

    def put(self, start: int, rows: Any) -> None:
        fitting = len(self.ring) - start
        if len(rows) <= fitting:
            self.ring[start : start + len(rows)] = rows
        else:
            self.ring[start:], self.ring[: len(rows) - fitting] = rows[:fitting], rows[fitting:]

    def get(self, selection: Selection, plan: Plan) -> Pending:
        raise NotImplementedError

    def groups(self, count: int) -> list[Hashable] | None:
        """A label for each of the first rows, if joining rows with different labels would change them."""
        return None


class _Tensors(Store):
    def allocate(self, capacity: int) -> torch.Tensor:
        first = self.model.values[0]
        with torch.inference_mode(False):
            return torch.empty((capacity, *first.shape[1:]), dtype=first.dtype, device=first.device)

    def cut(self, column: Column, slots: Ints) -> Any:
        return column.values[0]

    def get(self, selection: Selection, plan: Plan) -> Pending:
        return plan.take(self.ring, selection, self.model.path)


class _Arrays(_Tensors):
    def allocate(self, capacity: int) -> Any:
        first = self.model.values[0]
        return np.zeros((capacity, *first.shape[1:]), dtype=first.dtype)

    def cut(self, column: Column, slots: Ints) -> Any:
        """A DataProto column may widen, if that changes no value, be it new or stored."""
        rows = column.values[0]
        if rows.dtype == self.ring.dtype:
            return rows
        wide = np.result_type(rows.dtype, self.ring.dtype)
        for side in (rows, self.ring):
            if side.dtype != wide and not Widening.of(side).joins(Widening(wide.name, exact_as_float=True)):
                problem, fix = f"{wide} would round some of its integers", "emit one dtype in every batch"
                raise column.error(
                    problem, None, expected=self.ring.dtype.name, found=rows.dtype.name, fix=fix
                )
        return rows.astype(wide)

    def put(self, start: int, rows: Any) -> None:
        self.ring = self.ring.astype(rows.dtype, copy=False)
        super().put(start, rows)


class _Cells(Store):
    """A list, or an array of objects or of strings, whose widths may differ."""

    def allocate(self, capacity: int) -> Any:
        return np.empty((capacity, *getattr(self.model.values[0], "shape", ())[1:]), dtype=object)

    def cut(self, column: Column, slots: Ints) -> Any:
        rows = column.values[0]
        return unshared(rows.astype(object) if isinstance(rows, np.ndarray) else object_array(rows), column)

    def get(self, selection: Selection, plan: Plan) -> Pending:
        return lambda: self.like_input(copied(self.ring[selection.indices]))

    def like_input(self, cells: Any) -> Any:
        first = self.model.values[0]
        if isinstance(first, np.ndarray):
            return cells.astype(first.dtype.kind, copy=False)
        return cells.tolist() if isinstance(first, list) else tuple(cells)


class _Ids(_Cells):
    kind = "ids"

    def __init__(self, model: Column, capacity: int) -> None:
        super().__init__(model, capacity)
        self.slots: dict[str, int] = {}

    def cut(self, column: Any, slots: Ints) -> Any:
        ids, overwritten, seen = column.ids(0), set(slots.tolist()), set()
        for row, row_id in enumerate(ids):
            if row_id in seen or (row_id in self.slots and self.slots[row_id] not in overwritten):
                holder = "an earlier row of the batch" if row_id in seen else f"slot {self.slots[row_id]}"
                raise ContractError(
                    f"row id {row_id!r} repeats that of {holder}",
                    path=f"{column.path}[{row}]",
                    expected="an id that no other row in the buffer has",
                    found=row_id,
                    fix="put the step or the episode in the id",
                )
            seen.add(row_id)
        return object_array(ids)

    def put(self, start: int, rows: Any) -> None:
        slots = (start + np.arange(len(rows))) % len(self.ring)
        for row_id in self.ring[slots]:
            self.slots.pop(row_id, None)
        self.slots.update(zip(rows, slots.tolist(), strict=True))
        super().put(start, rows)

    def get(self, selection: Selection, plan: Plan) -> Pending:
        slots, positions = np.unique(selection.indices, return_inverse=True)
        ids = with_fresh_repeats(self.ring[slots].tolist(), positions.tolist())
        return lambda: self.like_input(object_array(ids))


class _Offsets(Store):
    kind = "offsets"

    def allocate(self, capacity: int) -> Any:
        return np.zeros(capacity, dtype=np.int64)

    def cut(self, column: OffsetsColumn, slots: Ints) -> Any:
        return column.table(0).lengths

    def get(self, selection: Selection, plan: Plan) -> Pending:
        column: OffsetsColumn = copy.copy(self.model)
        column.tables = {0: OffsetTable.from_lengths(self.ring[selection.indices], "cpu")}
        return column.join(plan)


class _Jagged(Store):
    """Each row owns its memory, so that overwriting it frees that memory at once."""

    kind = "ragged"

    def cut(self, column: Column, slots: Ints) -> Any:
        values, table, dim = layout.read(column.values[0])
        rows = values.split_with_sizes(table.lengths.tolist(), dim - 1)
        return object_array([row.detach().clone(memory_format=torch.contiguous_format) for row in rows])

    def get(self, selection: Selection, plan: Plan) -> Pending:
        rows, dim = self.ring[selection.indices].tolist(), layout.tagged_dim(self.model.values[0])
        lengths, device = tuple(row.size(dim - 1) for row in rows), rows[0].device
        # To torch, equal lengths are the same size only if they are the same offsets tensor.
        table = plan.once((device, lengths), lambda: OffsetTable.from_lengths(lengths, device))
        return lambda: layout.build(layout.Jagged(torch.cat(rows, dim - 1), table, dim))


class _Shards(Store):
    """Any other column, as shards of one row that the column itself takes and joins."""

    KINDS: ClassVar[dict[type, str]] = {PaddedColumn: "padded", PackedColumn: "packed"}

    def __init__(self, model: Column, capacity: int) -> None:
        super().__init__(model, capacity)
        self.kind = self.KINDS.get(type(model), "rows")

    def cut(self, column: Column, slots: Ints) -> Any:
        plan = Plan()
        pending = [column.take(selection, plan) for selection in _each_row(len(slots))]
        plan.run()
        return object_array([unshared(row(), column) for row in pending])

    def get(self, selection: Selection, plan: Plan) -> Pending:
        column: Column = copy.copy(self.model)
        column.values = self.ring[selection.indices].tolist()
        column.live, column.rows = range(len(column.values)), [1] * len(column.values)
        joined = column.join(plan)
        return lambda: unshared(joined(), column)

    def groups(self, count: int) -> list[Hashable]:
        return [tuple(getattr(row, "shape", None) or ())[1:] for row in self.ring[:count]]


class _Batches(Store):
    """A nested class with its own `concat`, as batches of one row."""

    kind = "batches"

    def cut(self, column: Node, slots: Ints) -> Any:
        return unshared(object_array(take(column, _each_row(len(slots)))), column)

    def get(self, selection: Selection, plan: Plan) -> Pending:
        return lambda: self.model.own_concat(copied(self.ring[selection.indices].tolist()))

    def groups(self, count: int) -> list[Hashable]:
        return list(range(count))


def _each_row(count: int) -> list[Selection]:
    return [Selection(row, is_range=True) for row in np.arange(count).reshape(count, 1)]


def store_for(model: Column | Node, capacity: int) -> Store:
    if isinstance(model, Node):
        return _Batches(model, capacity)
    by_column: dict[type, type[Store]] = {RowIdsColumn: _Ids, OffsetsColumn: _Offsets, RaggedColumn: _Jagged}
    store, first = by_column.get(type(model), _Shards), model.values[0]
    if type(model) in (RowsColumn, DenseColumn):
        if isinstance(first, torch.Tensor):
            store = _Tensors
        elif isinstance(first, np.ndarray):
            store = _Cells if first.dtype.kind in "OSU" else _Arrays
        elif isinstance(first, list | tuple):
            store = _Cells
    return store(model, capacity)

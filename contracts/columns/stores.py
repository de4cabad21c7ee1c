"""The stores of plain per-row fields. Reading and writing cost what the rows at hand cost."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..base.plan import Output, Plan, then
from ..base.selections import Picks, Ranges
from ..values import as_cells, object_array
from ..values.copying import copied, unshared
from .column import Column, Shards, Store
from .traits import Widening


class TensorStore(Store):
    def allocate(self, capacity: int) -> torch.Tensor:
        model = self.model
        with torch.inference_mode(False):
            return torch.empty((capacity, *model.shape[1:]), dtype=model.dtype, device=model.device)

    def cut(self, at: Shards, column: Column, slots: Ints) -> Any:
        return at.values[column.index][0].detach()

    def get(self, picks: Picks, plan: Plan) -> Output:
        return picks.of_tensors([self.ring], plan)[0]


class _NumPyStore(Store):
    """The ring takes on a mask with the first rows that have one."""

    def put(self, slots: slice, rows: Any) -> None:
        if np.ma.isMaskedArray(rows) and not np.ma.isMaskedArray(self.ring):
            self.ring = np.ma.array(self.ring, mask=False, fill_value=rows.fill_value)
        super().put(slots, rows)


class ArrayStore(_NumPyStore):
    def allocate(self, capacity: int) -> Any:
        return np.zeros((capacity, *self.model.shape[1:]), dtype=self.model.dtype)

    def cut(self, at: Shards, column: Column, slots: Ints) -> Any:
        """A DataProto column may widen, if that changes no value, be it new or stored."""
        rows = at.values[column.index][0]
        if rows.dtype == self.ring.dtype:
            return rows
        wide = np.result_type(rows.dtype, self.ring.dtype)
        for side in map(np.asarray, (rows, self.ring)):
            if side.dtype != wide and not Widening.of(side).joins(Widening(wide.name, exact_as_float=True)):
                problem, fix = f"{wide} would round some of its integers", "emit one dtype in every batch"
                expected = self.ring.dtype.name
                raise column.error(problem, "dtype", None, expected=expected, found=rows.dtype.name, fix=fix)
        return rows.astype(wide)

    def put(self, slots: slice, rows: Any) -> None:
        self.ring = self.ring.astype(rows.dtype, copy=False)
        super().put(slots, rows)

    def get(self, picks: Picks, plan: Plan) -> Output:
        return picks.of_array(self.ring)


class CellStore(_NumPyStore):
    """A list, or an array of objects or of strings, whose widths may differ."""

    def allocate(self, capacity: int) -> Any:
        return np.empty((capacity, *getattr(self.model, "shape", ())[1:]), dtype=object)

    def cut(self, at: Shards, column: Column, slots: Ints) -> Any:
        rows = at.values[column.index][0]
        if isinstance(rows, np.ndarray) and rows.ndim > self.ring.ndim:
            rows = as_cells(rows)
        cells = rows.astype(object) if isinstance(rows, np.ndarray) else object_array(rows)
        return unshared(cells, column.path)

    def get(self, picks: Picks, plan: Plan) -> Output:
        return [self.like_input(copied(self.ring[picks.indices]))]

    def like_input(self, cells: Any) -> Any:
        if isinstance(self.model, np.ndarray):
            return cells.astype(self.model.dtype.kind, copy=False)
        return cells.tolist() if isinstance(self.model, list) else tuple(cells)


class ShardStore(Store):
    """Shards of one row, which the column itself takes and joins."""

    def __init__(self, column: Column, at: Shards, capacity: int, kind: str) -> None:
        super().__init__(column, at, capacity)
        self.kind = kind

    def cut(self, at: Shards, column: Column, slots: Ints) -> Any:
        plan = Plan()
        rows = plan.finish(column.take(at, Ranges([1] * len(slots)), plan))
        return object_array([unshared(row, column.path) for row in rows])

    def get(self, picks: Picks, plan: Plan) -> Output:
        joined = self.column.join_values(self.ring[picks.indices].tolist(), plan)
        return then(joined, lambda parts: [unshared(parts[0], self.column.path)])

    def groups(self, start: int, stop: int) -> list[Hashable]:
        return [tuple(getattr(row, "shape", None) or ())[1:] for row in self.ring[start:stop]]

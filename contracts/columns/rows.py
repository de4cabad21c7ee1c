"""Rows: one entry per row, in a tensor, an array, a list or a lazy reference."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import mesh_of
from ..base.errors import PASSED_ON, call_theirs, not_local
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.container import has_own_concat
from ..containers.kinds import ARRAY, LAZY, LIST, TENSOR
from ..markers.rows import WideningRows
from ..ragged import layout
from ..values import as_cells, is_lazy, show
from ..values.hashing import Hashed, Hasher
from .column import Column, Shards, Store, is_empty_list
from .filling import fill_cells
from .repeats import Repeats
from .stores import ArrayStore, CellStore, ShardStore, TensorStore
from .traits import Traits, traits_of

_storage = attrgetter("layout", "is_nested", "device")


class RowsColumn(Column):
    def variants(self, at: Shards) -> Sequence[int]:
        values = self.live_values(at)
        if self.kind is TENSOR:
            is_alike = layout.is_dense(values[0]) and len(set(map(_storage, values))) == 1
        else:
            is_alike = self.field.kinds == (ARRAY,) and (
                self.kind is ARRAY or {v.dtype.kind for v in values} == {"U"}
            )
        if self.kind is LIST or (is_alike and len({value.shape[1:] for value in values}) == 1):
            return ()
        return at.live[self.index]

    def _require_dense(self, value: Any, shard: int) -> None:
        if isinstance(value, torch.Tensor) and not layout.is_dense(value):
            found = show(value) if value.is_nested else f"a {value.layout} tensor"
            fix = "use ragged.pack or to_dense"
            raise self.error("is neither dense nor jagged", "type", shard, found=found, fix=fix)

    def traits(self, at: Shards, shard: int) -> Traits:
        self._require_dense(value := at.values[self.index][shard], shard)
        free_axes = None if self.field.joins_itself else ()
        traits = traits_of(value, free_axes=free_axes, widens=isinstance(self.field.marker, WideningRows))
        return traits | {"row axis": self.field.marker.row_axis}

    def absent(self, at: Shards, rows: int) -> Any:
        fill, is_list = self.field.fill, self.field.is_list
        if fill and is_list is None:
            # A number may stand for a tensor.
            is_list = not isinstance(fill.value, (numbers.Number, torch.Tensor, np.ndarray))
        if fill and is_list:
            return fill_cells(fill, rows)
        return next((copy.copy(value) for value in at.values[self.index] if is_empty_list(value)), None)

    def join(self, at: Shards, plan: Plan) -> Output:
        return self.join_values(self.live_values(at), plan)

    def join_values(self, values: Sequence[Any], plan: Plan) -> Output:
        first = values[0]
        if isinstance(first, np.ndarray):
            if isinstance(self.field.marker, WideningRows) and len({v.shape[1:] for v in values}) > 1:
                values = list(map(as_cells, values))
            is_masked = any(map(np.ma.isMaskedArray, values))
            return [(np.ma.concatenate if is_masked else np.concatenate)(values)]
        if isinstance(first, torch.Tensor):
            return plan.concat(values)
        if not is_lazy(first):
            return [(tuple if isinstance(first, tuple) else list)(itertools.chain.from_iterable(values))]
        if not has_own_concat(type(first)):
            raise self.error(
                f"{type(first).__name__} has no class method concat(references)",
                "type",
                None,
                fix="fetch it first",
            )
        name = f"{type(first).__name__}.concat"
        return plan.later(lambda: [call_theirs(name, "type", self.path, type(first).concat, list(values))])

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        value = at.values[self.index][0]
        if isinstance(value, np.ndarray):
            return selection.of_array(value)
        if isinstance(value, torch.Tensor):
            self._require_dense(value, 0)
            return selection.of_tensors([value], plan)[0]
        if self.kind is LIST or not is_lazy(value):
            parts = selection.of_list(value)
            return list(map(tuple, parts)) if isinstance(value, tuple) else parts
        return self._take_by_reference(value, selection)

    def amends(self, at: Shards, selection: Selection, part: int) -> bool:
        # A class's own select would let the repeats share their cells.
        return isinstance(selection, Repeats) and self.kind not in (TENSOR, LAZY)

    def _take_by_reference(self, reference: Any, selection: Selection) -> list[Any]:
        can_slice = hasattr(reference, "slice")
        try:
            if can_slice and has_own_concat(type(reference)) and (runs := selection.runs()):
                # Packed pixels have millions of positions in a few runs.
                return [type(reference).concat([reference.slice(a, b) for a, b in runs])]
            if can_slice and (selection.spans or not len(selection.positions()[0])):
                return [
                    reference.slice(a, b) if a < b else reference.slice(0, 0)
                    for a, b in selection.spans or [(0, 0)]
                ]
            return [reference.select(torch.from_numpy(positions)) for positions in selection.positions()]
        except PASSED_ON:
            raise
        except Exception as cause:
            problem = f"{type(reference).__name__} cannot select rows: {cause}"
            raise self.error(
                problem, "type", None, fix="fetch it first, or take a contiguous range"
            ) from cause

    def hashed(self, at: Shards, shard: int, hasher: Hasher) -> Hashed | None:
        if not self.is_at_hand(at, shard):
            return None
        # NumPy changes the dtype and the axes of such a column as shards are joined.
        by_value = isinstance(self.field.marker, WideningRows)
        return hasher.rows(at.values[self.index][shard], self.path, by_value=by_value)

    def is_at_hand(self, at: Shards, shard: int) -> bool:
        """Whether the rows can be read, without a fetch."""
        self._require_dense(value := at.values[self.index][shard], shard)
        if mesh_of(value) is not None:
            raise not_local("be hashed", self.path)
        return not (is_lazy(value) or getattr(value, "is_meta", False))

    def store(self, at: Shards, capacity: int) -> Store:
        model = at.values[self.index][0]
        if isinstance(model, torch.Tensor):
            return TensorStore(self, at, capacity)
        if isinstance(model, np.ndarray) and model.dtype.kind not in "OSU":
            return ArrayStore(self, at, capacity)
        return ShardStore(self, at, capacity, "rows") if is_lazy(model) else CellStore(self, at, capacity)

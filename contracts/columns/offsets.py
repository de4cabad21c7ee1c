"""Offsets: where each row starts in the packed fields beside it."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..base.offsets import OffsetTable, as_integer_tensor, read_offsets
from ..base.plan import Output, Plan
from ..base.selections import Picks, Selection
from ..markers import Fill
from ..values import leading_size
from ..values.hashing import Hashed, Hasher
from .column import Column, Shards, Store
from .traits import Traits, traits_of


class OffsetsColumn(Column):
    sets_row_count = is_checked = reads_offsets = True

    def counts(self, at: Shards) -> list[Any]:
        return [None if count is None else max(count - 1, 0) for count in super().counts(at)]

    def device_offsets(self, at: Shards) -> list[torch.Tensor]:
        return [value for value in at.values[self.index] if isinstance(value, torch.Tensor)]

    def table(self, at: Shards, shard: int) -> OffsetTable:
        if (table := at.notes.get((self, shard))) is None:
            offsets = as_integer_tensor(at.values[self.index][shard], self.path)
            table = at.notes[self, shard] = read_offsets(offsets, path=self.path)
        return table

    def check(self, at: Shards, shard: int) -> None:
        if leading_size(at.values[self.index][shard]):
            self.table(at, shard)

    def traits(self, at: Shards, shard: int) -> Traits:
        return {"marker": "Offsets()", **traits_of(at.values[self.index][shard])}

    def filled(self, at: Shards, shard: int, fill: Fill) -> Any:
        return self.offsets_like(self.live_values(at)[0], np.zeros(at.rows[shard], dtype=np.int64))

    def _lengths(self, at: Shards, shard: int) -> Ints:
        return self.table(at, shard).lengths if at.rows[shard] else np.zeros(0, dtype=np.int64)

    def join(self, at: Shards, plan: Plan) -> Output:
        lengths = np.concatenate([self._lengths(at, shard) for shard in at.live[self.index]])
        return [self.offsets_like(self.live_values(at)[0], lengths)]

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        model = at.values[self.index][0]
        return [self.offsets_like(model, lengths) for lengths in selection.of_array(self._lengths(at, 0))]

    def offsets_like(self, model: Any, lengths: Ints) -> Any:
        if not leading_size(model):
            return copy.copy(model)
        table = OffsetTable.from_lengths(lengths, "cpu")
        if isinstance(model, (list, tuple)):
            return type(model)(table.host.tolist())
        dtype = str(model.dtype).removeprefix("torch.")
        if table.total > np.iinfo(dtype).max:
            problem = f"the packed length {table.total} overflows {dtype}"
            raise self.error(problem, "offsets", None, fix="use int64 offsets")
        return table.host.astype(dtype) if isinstance(model, np.ndarray) else table.like(model).tensor

    def hashed(self, at: Shards, shard: int, hasher: Hasher) -> Hashed | None:
        return hasher.rows(self._lengths(at, shard), self.path)

    def store(self, at: Shards, capacity: int) -> Store:
        return _LengthStore(self, at, capacity)


class _LengthStore(Store):
    kind = "offsets"

    def allocate(self, capacity: int) -> Any:
        return np.zeros(capacity, dtype=np.int64)

    def cut(self, at: Shards, column: OffsetsColumn, slots: Ints) -> Any:
        return column.table(at, 0).lengths

    def get(self, picks: Picks, plan: Plan) -> Output:
        return [self.column.offsets_like(self.model, self.ring[picks.indices])]

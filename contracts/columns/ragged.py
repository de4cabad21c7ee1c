"""Ragged: a jagged tensor, ragged at a declared axis."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from ...triton_kernels.copies import Ints, home_of
from ..base.errors import Sentence
from ..base.offsets import OffsetTable
from ..base.plan import Output, Plan
from ..base.selections import Picks, Selection
from ..containers.kinds import JAGGED, TENSOR
from ..hints.scope import Lengths
from ..markers import Fill, Ragged
from ..ragged import layout, moves
from ..values import dtype_name, object_array, show
from ..values.hashing import Hashed, Hasher
from .column import Column, Field, Shards, Store
from .traits import DENSE_BESIDE_JAGGED, Traits


class RaggedColumn(Column):
    """With `dim` None the field is unmarked: the tensors' own tags must agree, and none may be dense.

    It notes each shard's dtype, device, row shape (with None at the ragged axis) and offsets.
    """

    is_checked = reads_offsets = True

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.dim: int | None = field.marker.dim if isinstance(field.marker, Ragged) else None

    def counts(self, at: Shards) -> list[Any]:
        return [1] * len(at.batches) if self.field.key in at.lone_rows else super().counts(at)

    def device_offsets(self, at: Shards) -> list[torch.Tensor]:
        jagged = filter(layout.is_jagged, at.values[self.index]) if JAGGED in self.field.kinds else ()
        return [offsets for value in jagged for offsets in layout.offsets_tensors(value)]

    def check(self, at: Shards, shard: int) -> None:
        value = at.values[self.index][shard]
        if self.kind is not TENSOR and layout.is_jagged(value):
            shape, table = layout.inspect(value, dim=layout.counted_forward(value, self.dim), path=self.path)
            stored = layout.stored_values(value)
            at.notes[self, shard] = (stored.dtype, home_of(stored), shape[1:]), table
            return
        if not isinstance(value, torch.Tensor):
            raise self.error("is not a tensor", "type", shard, expected="a jagged tensor", found=show(value))
        if self.dim is None:
            problem = Sentence("is dense in {0}, but jagged in another", (shard,), {})
            details = {"expected": "a jagged tensor", "found": show(value), "fix": DENSE_BESIDE_JAGGED}
            raise self.error(problem, "ragged", shard, **details)
        if not at.rules.dense_may_be_ragged or value.is_nested or value.layout is not torch.strided:
            raise layout.not_jagged(value, self.path)
        # Many shards, such as the rows given to collate, have few shapes between them.
        if (known := at.notes.get(key := (self, value.dtype, home_of(value), value.shape))) is None:
            batch = value[None] if self.field.key in at.lone_rows else value
            shape, table = layout.inspect_dense(batch, layout.counted_forward(batch, self.dim), self.path)
            known = at.notes[key] = (value.dtype, home_of(value), shape[1:]), table
        at.notes[self, shard] = known

    def array(self, at: Shards, shard: int) -> tuple[Any, Sequence[Any]]:
        (dtype, _, row_shape), table = at.notes[self, shard]
        return dtype, Lengths.into_shape((table.rows, *row_shape), table)

    def variants(self, at: Shards) -> Sequence[int]:
        return sorted({at.notes[self, shard][0]: shard for shard in reversed(at.live[self.index])}.values())

    def traits(self, at: Shards, shard: int) -> Traits:
        dtype, device, row_shape = at.notes[self, shard][0]
        return {
            "kind": "jagged tensor",
            "ragged axis": row_shape.index(None) + 1,
            "dtype": dtype_name(dtype),
            "device": device,
            "row shape": row_shape,
        }

    def filled(self, at: Shards, shard: int, fill: Fill) -> torch.Tensor:
        if fill.value is not None:
            problem, fix = (
                f"{fill} does not say how long the rows are",
                "use Fill(None), for rows of length zero",
            )
            raise self.error(problem, "declaration", shard, fix=fix)
        model, row_shape = self.first_live(at), at.notes[self, at.live[self.index][0]][0][2]
        model = layout.stored_values(model) if layout.is_jagged(model) else model
        dense = model.new_empty([at.rows[shard], *(size or 0 for size in row_shape)])
        return layout.from_dense(dense, row_shape.index(None) + 1)

    def read(self, at: Shards, shard: int) -> layout.Jagged:
        (_, _, row_shape), table = at.notes[self, shard]
        dim = row_shape.index(None) + 1
        return layout.Jagged(layout.end_to_end(at.values[self.index][shard], table, dim), table, dim)

    def join(self, at: Shards, plan: Plan) -> Output:
        live = at.live[self.index]
        dim = at.notes[self, live[0]][0][2].index(None) + 1
        tables = [at.notes[self, shard][1] for shard in live]
        values = self.live_values(at)
        if self.field.key not in at.lone_rows:
            values = list(map(layout.end_to_end, values, tables, repeat(dim)))
        return moves.join(values, OffsetTable.concat(tables), dim, plan)

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        return moves.take(self.read(at, 0), selection, plan)

    def hashed(self, at: Shards, shard: int, hasher: Hasher) -> Hashed | None:
        values, table, dim = self.read(at, shard)
        return None if values.is_meta else hasher.packed(values, table.host, dim - 1, self.path)

    def store(self, at: Shards, capacity: int) -> Store:
        return _RowStore(self, at, capacity)


class _RowStore(Store):
    """Each row owns its memory, so that overwriting it frees that memory at once."""

    kind = "ragged"

    def cut(self, at: Shards, column: RaggedColumn, slots: Ints) -> Any:
        values, table, dim = column.read(at, 0)
        rows = values.split_with_sizes(table.lengths.tolist(), dim - 1)
        return object_array([row.detach().clone(memory_format=torch.contiguous_format) for row in rows])

    def get(self, picks: Picks, plan: Plan) -> Output:
        rows, dim = self.ring[picks.indices].tolist(), layout.tagged_dim(self.model)
        table = OffsetTable.from_lengths([row.size(dim - 1) for row in rows], rows[0].device)
        return moves.join(rows, table, dim, plan)

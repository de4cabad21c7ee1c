"""Packed: rows laid end to end on axis 0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..base.offsets import OffsetTable, as_integer_tensor, host_ints
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..markers import Fill
from ..values import leading_size
from ..values.hashing import Hashed, Hasher
from .column import Column, Field, Shards, Store, is_empty_list
from .filling import fill_like
from .offsets import OffsetsColumn
from .rows import RowsColumn
from .stores import ShardStore
from .traits import Traits


class PackedColumn(RowsColumn):
    """It notes each shard's lengths. The field that cuts it speaks for it in the count of rows."""

    is_checked = reads_offsets = True
    cutter: Column | None = None

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.is_counted, self.has_gaps = False, True
        self.cut_by = field.marker.offsets or field.marker.lengths

    def link(self, siblings: Mapping[Any, Column]) -> None:
        if isinstance(self.cut_by, str):
            self.cutter = siblings.get(self.cut_by)
        elif self.cut_by is None:
            offsets = {column for column in siblings.values() if isinstance(column, OffsetsColumn)}
            self.cutter = offsets.pop() if len(offsets) == 1 else None

    def settle(self, at: Shards) -> Sequence[int]:
        sizes, live = self.counts(at), list(super().settle(at))
        for shard, value in enumerate(at.values[self.index]):
            if sizes[shard] and not at.rows[shard]:
                self.check(at, shard)  # data with no rows to own it: this raises
            if at.rows[shard] and is_empty_list(value):
                # Not absent, if every row is of length zero.
                lengths = self._read_lengths(at, shard)
                live += [shard] if lengths is not None and not lengths.any() else []
        return sorted(live)

    def device_offsets(self, at: Shards) -> list[torch.Tensor]:
        cuts = at.values[self.cutter.index] if self.cutter else ()
        return [value for value in cuts if isinstance(value, torch.Tensor)]

    def _read_lengths(self, at: Shards, shard: int) -> Ints | None:
        cutter = self.cutter
        if callable(self.cut_by):
            try:
                given = self.cut_by(at.batches[shard])
            except Exception as cause:
                raise self.error(f"its lengths function failed with {cause!r}", "offsets", shard) from cause
        else:
            given = at.values[cutter.index][shard] if cutter else None
        if given is None or (is_empty_list(given) and at.rows[shard]):
            return None
        if isinstance(cutter, OffsetsColumn):
            return cutter.table(at, shard).lengths
        return host_ints(as_integer_tensor(given, cutter.path if cutter else f"lengths of {self.path}"))

    def check(self, at: Shards, shard: int) -> None:
        if (self, shard) in at.notes:  # filled to fit
            return
        size, rows, name = leading_size(at.values[self.index][shard]), at.rows[shard], self.cut_by
        lengths = self._read_lengths(at, shard) if size or rows else np.zeros(0, dtype=np.int64)
        cutter = repr(name) if isinstance(name, str) else "its lengths" if name else "its Offsets() field"
        if lengths is None:
            fix = "name the sibling that cuts it, as in Packed('cu_seqlens'), and set that field"
            raise self.error(f"is packed, but {cutter} is absent", "absent", shard, fix=fix)
        if len(lengths) != rows:
            problem = f"is cut into {len(lengths)} rows by {cutter}, but the batch has {rows}"
            raise self.error(problem, "rows", shard, expected=rows, found=len(lengths))
        if (lengths < 0).any():
            problem, row = f"has a negative length in {cutter}", int(lengths.argmin())
            raise self.error(problem, "offsets", shard, row=row, found=int(lengths[row]))
        if (total := int(lengths.sum())) != size:
            problem = f"has {size} entries on axis 0, but the rows given by {cutter} add up to {total}"
            hint = "if it has one entry for each row, mark it Rows()" if size == rows else None
            raise self.error(problem, "offsets", shard, expected=total, found=size, fix=hint)
        at.notes[self, shard] = lengths

    def traits(self, at: Shards, shard: int) -> Traits:
        return {"marker": "Packed()", **super().traits(at, shard)}

    def filled(self, at: Shards, shard: int, fill: Fill) -> Any:
        lengths = self._read_lengths(at, shard)
        lengths = at.notes[self, shard] = np.zeros(at.rows[shard], np.int64) if lengths is None else lengths
        return fill_like(fill, self.first_live(at), int(lengths.sum()), self.path, shard)

    def compare(self, at: Shards) -> None:
        if self.cutter:
            self.cutter.compare(at)  # it may have to be filled first
        super().compare(at)

    def absent(self, at: Shards, rows: int) -> None:
        return None

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        return super().take(at, selection.within(OffsetTable.from_lengths(at.notes[self, 0], "cpu")), plan)

    def hashed(self, at: Shards, shard: int, hasher: Hasher) -> Hashed | None:
        if not self.is_at_hand(at, shard):
            return None
        table = OffsetTable.from_lengths(at.notes[self, shard], "cpu")
        return hasher.packed(at.values[self.index][shard], table.host, 0, self.path)

    def store(self, at: Shards, capacity: int) -> Store:
        return ShardStore(self, at, capacity, "packed")

"""Packed: rows laid end to end on axis 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...triton_kernels.copies import run_starts
from ..offsets import host_ints
from ..values import leading_size, show
from .column import Column, Field, Pending, is_empty_list
from .marker import Marker
from .offsets import OffsetsColumn, as_integer_tensor
from .traits import Traits, traits_of

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection
    from .fill import Fill


class Packed(Marker):
    """Rows laid end to end on axis 0, cut by the sibling field `offsets` or by `lengths`.

    `lengths` is a sibling's name or a function of the batch. With neither, the one Offsets() sibling cuts.
    """

    def __init__(
        self, offsets: str | None = None, *, lengths: str | Callable[[Any], Any] | None = None
    ) -> None:
        if offsets is not None and lengths is not None:
            raise ValueError("Packed takes offsets or lengths, not both")
        if not isinstance(offsets, (str, type(None))):
            raise TypeError(f"Packed takes the name of the offsets field, not {show(offsets)}")
        if not (isinstance(lengths, (str, type(None))) or callable(lengths)):
            raise TypeError(f"Packed takes as lengths a field's name or a function, not {show(lengths)}")
        self.offsets = offsets
        self.lengths = lengths

    def column(self, field: Field) -> Column:
        return PackedColumn(field, self)


class PackedColumn(Column):
    def __init__(self, field: Field, marker: Packed) -> None:
        super().__init__(field)
        self.marker = marker
        self.lengths: dict[int, np.ndarray[Any, Any]] = {}

    def counts(self) -> list[int | None]:
        self.sizes = super().counts()
        return [None] * len(self.values)  # the field that cuts this one speaks for it

    def settle(self, rows: Sequence[int]) -> None:
        super().settle(rows)
        for shard, value in enumerate(self.values):
            if self.sizes[shard] and not rows[shard]:
                self.check(shard)  # data with no rows to own it: this raises
            if rows[shard] and is_empty_list(value):
                # Not absent, if every row is of length zero.
                lengths = self._read_lengths(shard)
                if lengths is not None and not lengths.any():
                    self.live = sorted([*self.live, shard])

    def _cutter(self) -> Column | None:
        parent, name = self.field.parent, self.marker.offsets or self.marker.lengths
        if isinstance(name, str):
            return parent.sibling(name)
        offsets = [child for child in parent.children.values() if isinstance(child, OffsetsColumn)]
        return offsets[0] if name is None and len(offsets) == 1 else None

    def device_offsets(self) -> list[torch.Tensor]:
        cutter = self._cutter()
        return [value for value in cutter.values if isinstance(value, torch.Tensor)] if cutter else []

    def _read_lengths(self, shard: int) -> np.ndarray[Any, Any] | None:
        cutter = self._cutter()
        if callable(self.marker.lengths):
            try:
                given = self.marker.lengths(self.field.parent.batches[shard])
            except Exception as cause:
                raise self.error(f"its lengths function failed with {cause!r}", shard) from cause
        else:
            given = cutter.values[shard] if cutter else None
        if given is None or (is_empty_list(given) and self.rows[shard]):
            return None
        if isinstance(cutter, OffsetsColumn):
            return cutter.table(shard).lengths
        return host_ints(as_integer_tensor(given, cutter.path if cutter else f"lengths of {self.path}"))

    def check(self, shard: int) -> None:
        if shard in self.lengths:  # filled to fit
            return
        size = leading_size(self.values[shard])
        lengths = self._read_lengths(shard) if size or self.rows[shard] else np.zeros(0, dtype=np.int64)
        name = self.marker.offsets or self.marker.lengths
        cutter = repr(name) if isinstance(name, str) else "its lengths" if name else "its Offsets() field"
        if lengths is None:
            fix = "name the sibling that cuts it, as in Packed('cu_seqlens'), and set that field"
            raise self.error(f"is packed, but {cutter} is absent", shard, fix=fix)
        if len(lengths) != self.rows[shard]:
            problem = f"is cut into {len(lengths)} rows by {cutter}, but the batch has {self.rows[shard]}"
            raise self.error(problem, shard, expected=self.rows[shard], found=len(lengths))
        if (lengths < 0).any():
            raise self.error(f"has a negative length in {cutter}", shard, found=int(lengths.min()))
        if (total := int(lengths.sum())) != size:
            problem = f"has {size} entries on axis 0, but the rows given by {cutter} add up to {total}"
            raise self.error(problem, shard, expected=total, found=size)
        self.lengths[shard] = lengths

    def traits(self, shard: int) -> Traits:
        return {"marker": "Packed()", **traits_of(self.values[shard])}

    def filled(self, shard: int, fill: Fill) -> Any:
        lengths = self._read_lengths(shard)
        self.lengths[shard] = np.zeros(self.rows[shard], dtype=np.int64) if lengths is None else lengths
        return fill.like(self.values[self.live[0]], int(self.lengths[shard].sum()), self.path, shard)

    def compare(self) -> None:
        if cutter := self._cutter():
            cutter.compare()  # it may have to be filled first
        super().compare()

    def absent(self, rows: int) -> None:
        return None

    def join(self, plan: Plan) -> Pending:
        return plan.concat([self.values[shard] for shard in self.live], self.path)

    def take(self, selection: Selection, plan: Plan) -> Pending:
        lengths = self.lengths[0]
        starts = plan.once(self, lambda: run_starts(lengths))
        return plan.take_runs(self.values[0], *selection.runs(starts, lengths), self.path)

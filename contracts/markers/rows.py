"""Rows: one entry per row, in a tensor, an array, a list or a lazy reference."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import torch

from ..ragged import layout
from ..values import show
from .column import Column, Field, Pending
from .marker import Marker
from .ragged import RaggedColumn
from .traits import Traits, traits_of

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection

_shape, _storage = attrgetter("shape"), attrgetter("layout", "dtype", "device")


class Rows(Marker):
    """One entry per row. `name` binds the row count, like the name of an axis."""

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"Rows({name!r}): the name must be an identifier, such as 'n'")
        self.name = name and name.strip()

    def column(self, field: Field) -> Column:
        if any(map(layout.is_jagged, field.values)):
            return RaggedColumn(field, None)
        return RowsColumn(field)


class WideningRows(Rows):
    """A NumPy column whose bools, ints and floats may widen where no value changes."""

    def column(self, field: Field) -> Column:
        return RowsColumn(field, widens=True)


class RowsColumn(Column):
    def __init__(self, field: Field, *, widens: bool = False) -> None:
        super().__init__(field)
        self.widens = widens

    def _require_movable(self, shard: int) -> None:
        value = self.values[shard]
        if isinstance(value, torch.Tensor) and not layout.is_dense(value):
            found = show(value) if value.is_nested else f"a {value.layout} tensor"
            fix = "use ragged.pack or to_dense"
            raise self.error("is neither dense nor jagged", shard, found=found, fix=fix)

    def traits(self, shard: int) -> Traits:
        self._require_movable(shard)
        free_axes = None if self.field.parent.joins_itself else ()
        return traits_of(self.values[shard], free_axes=free_axes, widens=self.widens)

    def join(self, plan: Plan) -> Pending:
        return plan.concat([self.values[shard] for shard in self.live], self.path)

    def take(self, selection: Selection, plan: Plan) -> Pending:
        self._require_movable(0)
        return plan.take(self.values[0], selection, self.path)


class DenseColumn(RowsColumn):
    """The commonest field, a plain tensor in every shard, with no Python loop over the shards."""

    def __init__(self, field: Field, shapes: list[torch.Size]) -> None:
        super().__init__(field)
        self.shapes = shapes

    @classmethod
    def of(cls, field: Field) -> DenseColumn | None:
        """The column, if the shards differ in nothing but their row counts."""
        values = field.values
        count = len(values)
        if list(map(type, values)).count(torch.Tensor) != count:
            return None
        storages = list(map(_storage, values))
        if storages.count(storages[0]) != count or storages[0][0] is not torch.strided:
            return None
        try:
            shapes = list(map(_shape, values))
        except RuntimeError:  # a strided nested tensor has no shape
            return None
        agree = shapes.count(shapes[0]) == count or len({shape[1:] for shape in set(shapes)}) == 1
        return cls(field, shapes) if agree and all(shapes) else None

    def counts(self) -> list[int | None]:
        return [shape[0] for shape in self.shapes]

    def settle(self, rows: Sequence[int]) -> None:
        if all(rows):
            self.rows, self.live = rows, range(len(rows))
        else:
            super().settle(rows)

    def compare(self) -> None:
        """`of` has compared them."""

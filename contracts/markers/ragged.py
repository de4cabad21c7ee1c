"""Ragged: a jagged tensor, ragged at a declared axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ContractError
from ..hints.scope import Lengths
from ..ragged import layout
from ..values import dtype_name, show
from .column import Column, Field, Pending
from .marker import Marker, require_axis
from .traits import DENSE_BESIDE_JAGGED, Traits

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection
    from ..offsets import OffsetTable
    from .fill import Fill


class Ragged(Marker):
    """A sound jagged tensor, ragged at `dim`, counted as torch's `jagged_dim` is."""

    def __init__(self, dim: int) -> None:
        self.dim = require_axis("Ragged", dim)

    def column(self, field: Field) -> Column:
        return RaggedColumn(field, self.dim)

    def holds_for(self, value: Any) -> bool:
        if not layout.is_jagged(value):
            return value is None  # the hint itself decides whether None is allowed
        try:
            layout.inspect(value, dim=self.dim)
        except ContractError:
            return False
        return True


class RaggedColumn(Column):
    """With `dim` None the field is unmarked: the tensors' own tags must agree, and none may be dense."""

    def __init__(self, field: Field, dim: int | None) -> None:
        super().__init__(field)
        self.dim = dim
        self.layouts: dict[int, tuple[Sequence[int | None], OffsetTable]] = {}

    def device_offsets(self) -> list[torch.Tensor]:
        return [t for value in self.values if layout.is_jagged(value) for t in layout.offsets_tensors(value)]

    def check(self, shard: int) -> None:
        value = self.values[shard]
        if not layout.is_jagged(value):
            if not isinstance(value, torch.Tensor):
                raise self.error("is not a tensor", shard, expected="a jagged tensor", found=show(value))
            if self.dim is not None and not self.field.parent.rules.dense_may_be_ragged:
                raise layout.not_jagged(value, self.path)
            if self.dim is None:
                problem = f"is dense in shard {shard}, but jagged in another"
                raise self.error(
                    problem, shard, expected="a jagged tensor", found=show(value), fix=DENSE_BESIDE_JAGGED
                )
            value = self.values[shard] = layout.build(layout.read(value, dim=self.dim, path=self.path))
        self.layouts[shard] = layout.inspect(value, dim=self.dim, path=self.path)

    def array(self, shard: int) -> tuple[Any, Sequence[Any]]:
        return layout.stored_values(self.values[shard]).dtype, Lengths.into_shape(*self.layouts[shard])

    def traits(self, shard: int) -> Traits:
        stored, shape = layout.stored_values(self.values[shard]), tuple(self.layouts[shard][0])
        return {
            "kind": "jagged tensor",
            "ragged axis": shape.index(None),
            "dtype": dtype_name(stored.dtype),
            "device": stored.device,
            "row shape": shape[1:],
        }

    def filled(self, shard: int, fill: Fill) -> torch.Tensor:
        stored = layout.stored_values(self.values[self.live[0]])
        row_shape = self.layouts[self.live[0]][0][1:]
        if fill.value is not None:
            problem = f"{fill} does not say how long the rows are"
            raise self.error(problem, shard, fix="use Fill(None), which gives rows of length zero")
        dense = stored.new_empty([self.rows[shard], *(size or 0 for size in row_shape)])
        return layout.build(layout.read(dense, dim=list(row_shape).index(None) + 1))

    def absent(self, rows: int) -> None:
        return None

    def join(self, plan: Plan) -> Pending:
        return plan.concat_jagged([layout.read(self.values[shard]) for shard in self.live])

    def take(self, selection: Selection, plan: Plan) -> Pending:
        return plan.take_jagged(plan.once(self, lambda: layout.read(self.values[0])), selection)

"""Padded: per-row, where shards may differ in width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import ConcatPadded
from ..base.plan import Output, Plan
from ..markers import Fill
from ..ragged import layout
from ..values import is_lazy, show
from ..values.hashing import Hashed, Hasher
from .column import Column, Shards, Store
from .filling import exact_scalar, fill_like
from .rows import RowsColumn
from .stores import ShardStore
from .traits import Traits, traits_of


class PaddedColumn(RowsColumn):
    is_checked = True
    # The siblings whose padded axis is annotated with the same name. A fill must be as wide as they are.
    as_wide: Sequence[PaddedColumn] = ()

    def link(self, siblings: Mapping[Any, Column]) -> None:
        if self.field.fill and (name := self.axis_name()):
            padded = (other for other in set(siblings.values()) if isinstance(other, PaddedColumn))
            self.as_wide = [other for other in padded if other is not self and other.axis_name() == name]

    def axis_name(self) -> Any:
        spec, marker = self.field.spec, self.field.marker
        if spec is None or marker.row_axis or marker.dim >= len(spec.axes[: spec.variadic_at]):
            return None
        return spec.axes[marker.dim].value if spec.axes[marker.dim].kind == "named" else None

    def check(self, at: Shards, shard: int) -> None:
        value, dim = at.values[self.index][shard], self.field.marker.dim
        if is_lazy(value) or not at.rows[shard]:
            return
        if not (layout.is_dense(value) or isinstance(value, np.ndarray)) or value.ndim <= dim:
            problem, expected = (
                f"cannot be padded on axis {dim}",
                f"a dense tensor or array with an axis {dim}",
            )
            raise self.error(problem, "shape", shard, expected=expected, found=show(value))
        if shard == at.live[self.index][0]:
            exact_scalar(self.field.marker.value, value, self.path, shard)

    def traits(self, at: Shards, shard: int) -> Traits:
        marker = self.field.marker
        return {"marker": repr(marker), **traits_of(at.values[self.index][shard], free_axes=(marker.dim,))}

    def gains_values(self, at: Shards) -> bool:
        return len(self.widths(at)) > 1 or super().gains_values(at)

    def filled(self, at: Shards, shard: int, fill: Fill) -> Any:
        if (self, "widest") not in at.notes:
            at.notes[self, "widest"] = self._widest(at)
        model = at.notes[self, "widest"]
        for other in self.as_wide if at.is_padded_later else ():
            if shard in at.live[other.index] and not is_lazy(sibling := at.values[other.index][shard]):
                model = self._as_wide_as(model, sibling.shape[other.field.marker.dim])
        return fill_like(fill, model, at.rows[shard], self.path, shard)

    def _widest(self, at: Shards) -> Any:
        """A model for a fill. Any narrower, and a row would be part fill and part padding."""
        dim, width = self.field.marker.dim, max((w for o in self.as_wide for w in o.widths(at)), default=0)
        widest = max(self.live_values(at), key=lambda value: tuple(value.shape or ())[dim:])
        return widest if is_lazy(widest) or width <= widest.shape[dim] else self._as_wide_as(widest, width)

    def _as_wide_as(self, model: Any, width: int) -> Any:
        dim = self.field.marker.dim
        return (
            model
            if is_lazy(model)
            else model[:0].reshape(0, *model.shape[1:dim], width, *model.shape[dim + 1 :])
        )

    def widths(self, at: Shards) -> set[int]:
        return {value.shape[self.field.marker.dim] for value in self.live_values(at) if not is_lazy(value)}

    def join_values(self, values: Sequence[Any], plan: Plan) -> Output:
        marker = self.field.marker
        if len(values) == 1 or is_lazy(values[0]):
            return super().join_values(values, plan)
        if isinstance(values[0], torch.Tensor):
            padding = exact_scalar(marker.value, values[0], self.path, None).item()
            return plan.copy([ConcatPadded(values, marker.dim, padding, marker.side)])
        widest = max(value.shape[marker.dim] for value in values)
        return super().join_values([self._pad_array(value, widest) for value in values], plan)

    def _pad_array(self, array: np.ndarray[Any, Any], width: int) -> Any:
        marker, shape = self.field.marker, list(array.shape)
        shape[marker.dim] = width - shape[marker.dim]
        padding = np.broadcast_to(exact_scalar(marker.value, array, self.path, None), shape)
        parts = [array, padding] if marker.side == "right" else [padding, array]
        return (np.ma.concatenate if np.ma.isMaskedArray(array) else np.concatenate)(parts, marker.dim)

    def hashed(self, at: Shards, shard: int, hasher: Hasher) -> Hashed | None:
        if not self.is_at_hand(at, shard):
            return None
        value, marker = at.values[self.index][shard], self.field.marker
        padding = exact_scalar(marker.value, value, self.path, shard)
        return hasher.padded(value, marker.dim, padding, marker.side, self.path)

    def store(self, at: Shards, capacity: int) -> Store:
        return ShardStore(self, at, capacity, "padded")

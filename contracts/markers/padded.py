"""Padded: per-row, where shards may differ in width."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from ..ragged import layout
from ..values import is_lazy, show
from .column import Column, Field, Pending
from .fill import exact_scalar
from .marker import Marker, require_axis
from .rows import RowsColumn
from .traits import Traits, traits_of

if TYPE_CHECKING:
    from ..batch.plan import Plan


class Padded(Marker):
    """Per-row. Shards may differ in width on `dim`, and are padded to the widest with `value` on `side`."""

    def __init__(self, dim: int, value: Any = 0, side: Literal["left", "right"] = "right") -> None:
        if side not in ("left", "right"):
            raise ValueError(f"Padded: side must be 'left' or 'right', not {side!r}")
        self.dim = require_axis("Padded", dim)
        self.value = value
        self.side = side

    def column(self, field: Field) -> Column:
        return PaddedColumn(field, self)


class PaddedColumn(RowsColumn):
    def __init__(self, field: Field, marker: Padded) -> None:
        super().__init__(field)
        self.marker = marker

    def check(self, shard: int) -> None:
        value, dim = self.values[shard], self.marker.dim
        if is_lazy(value) or not self.rows[shard]:
            return
        if not (layout.is_dense(value) or isinstance(value, np.ndarray)) or value.ndim <= dim:
            expected = f"a dense tensor or array with an axis {dim}"
            raise self.error(f"cannot be padded on axis {dim}", shard, expected=expected, found=show(value))
        if shard == self.live[0]:
            exact_scalar(self.marker.value, value, self.path, shard)

    def traits(self, shard: int) -> Traits:
        return {"marker": repr(self.marker), **traits_of(self.values[shard], free_axes=(self.marker.dim,))}

    def join(self, plan: Plan) -> Pending:
        values, marker = [self.values[shard] for shard in self.live], self.marker
        if len(values) == 1 or is_lazy(values[0]):
            return super().join(plan)
        if isinstance(values[0], torch.Tensor):
            return plan.concat_padded(values, marker.dim, marker.value, marker.side)
        widest = max(value.shape[marker.dim] for value in values)
        return plan.concat([self._pad_array(value, widest) for value in values], self.path)

    def _pad_array(self, array: np.ndarray[Any, Any], width: int) -> np.ndarray[Any, Any]:
        dim, shape = self.marker.dim, list(array.shape)
        shape[dim] = width - shape[dim]
        padding = np.broadcast_to(exact_scalar(self.marker.value, array, self.path, None), shape)
        return np.concatenate([array, padding] if self.marker.side == "right" else [padding, array], axis=dim)

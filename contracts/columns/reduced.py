"""Reduced: a per-worker value, such as a timing or a metric."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..base.errors import call_theirs
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.kinds import ATOM
from ..values import dtype_name, show
from .column import Column, Field, Shards
from .traits import Traits


class ReducedColumn(Column):
    per_row = False

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.how = field.marker.how
        self.is_checked = not callable(self.how) and self.how != "collect"

    def may_be_absent(self, at: Shards) -> bool:
        # A mean over some of the rows would be weighted by all of them in the next merge.
        return bool(self.how != "mean")

    def settle(self, at: Shards) -> Sequence[int]:
        return self.present(at)

    def check(self, at: Shards, shard: int) -> None:
        value = at.values[self.index][shard]
        if not isinstance(value, (float, numbers.Real, np.bool_, torch.Tensor, np.ndarray)):
            expected, fix = "a number or array", "use Reduced('collect') or a function"
            raise self.error(
                f"has no {self.how}", "type", shard, expected=expected, found=show(value), fix=fix
            )
        is_whole = isinstance(value, torch.Tensor) and not value.is_floating_point()
        is_bool = hasattr(value, "dtype") and dtype_name(value.dtype) in ("bool", "bool_")
        if (self.how == "mean" and is_whole) or (self.how == "sum" and is_bool):
            fix = "cast it where it is produced; nothing is promoted"
            raise self.error(
                f"its dtype cannot hold a {self.how}", "dtype", shard, found=show(value), fix=fix
            )

    def variants(self, at: Shards) -> Sequence[int]:
        return () if self.kind is ATOM else at.live[self.index]

    def compare(self, at: Shards) -> None:
        if self.is_checked:
            super().compare(at)

    def traits(self, at: Shards, shard: int) -> Traits:
        value = at.values[self.index][shard]
        traits: Traits = {"marker": f"Reduced({getattr(self.how, '__name__', self.how)})"}
        if self.is_checked:
            is_array = isinstance(value, (torch.Tensor, np.ndarray))
            traits["kind"] = type(value).__name__ if is_array else "number"
            if is_array:
                traits |= {"dtype": dtype_name(value.dtype), "shape": tuple(value.shape)}
        return traits

    def join(self, at: Shards, plan: Plan) -> Output:
        values = list(self.live_values(at))
        if callable(self.how):
            return plan.later(
                lambda: [call_theirs("its Reduced function", "value", self.path, self.how, values)]
            )
        if self.how == "collect":
            if self.kind is ATOM:
                return [values]
            return [[item for value in values for item in (value if isinstance(value, list) else [value])]]
        if isinstance(values[0], torch.Tensor):
            values = [value.to(values[0].device) for value in values]
        if self.how == "mean":
            return [_mean(values, [at.rows[shard] for shard in at.live[self.index]])]
        if self.how == "sum":
            return [functools.reduce(operator.add, values)]
        if isinstance(values[0], (torch.Tensor, np.ndarray)):
            library = torch if isinstance(values[0], torch.Tensor) else np
            return [functools.reduce(library.minimum if self.how == "min" else library.maximum, values)]
        # Python's own min and max keep or drop a NaN depending on where it stands.
        return [math.nan if any(map(math.isnan, values)) else {"min": min, "max": max}[self.how](values)]

    def amends(self, selection: Selection, part: int) -> bool:
        return part > 0

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        """The first part keeps a total, so that joining the parts counts it once."""
        return [self._share(at.values[self.index][0], part) for part in range(len(selection.sizes))]

    def _share(self, value: Any, part: int) -> Any:
        if not part or self.how not in ("sum", "collect"):
            return list(value) if isinstance(value, list) else value
        if self.how == "collect":
            return []
        if isinstance(value, torch.Tensor):
            return torch.zeros_like(value)
        return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)


def _mean(values: list[Any], rows: list[int]) -> Any:
    """Weighted by rows, so that grouping makes no difference. Equal values come back bit for bit."""
    pairs = [(value, count) for value, count in zip(values, rows, strict=True) if count or not any(rows)]
    first, total = pairs[0][0], sum(count or 1 for _, count in pairs)
    if isinstance(first, torch.Tensor):
        wide = torch.float32 if first.device.type == "mps" else torch.float64
        mean = sum(value.to(wide) * ((count or 1) / total) for value, count in pairs)
        agree = torch.stack([value == first for value, _ in pairs]).all(0)
        return (
            torch.as_tensor(mean).to(first.dtype)
            if first.requires_grad
            else torch.where(agree, first, mean).to(first.dtype)
        )
    if all(np.array_equal(value, first) for value, _ in pairs):
        return first
    mean = sum(np.float64(count or 1) * value for value, count in pairs) / total
    if isinstance(first, np.ndarray):
        return np.asarray(mean, dtype=first.dtype if first.dtype.kind == "f" else None)
    return float(mean)

"""Reduced: a per-worker value, such as a timing or a metric."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from ..values import dtype_name, show
from .column import Column, Field, Pending
from .marker import Marker
from .traits import Traits, compare_traits

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection

_NAMES = ("sum", "mean", "min", "max", "collect")


class Reduced(Marker):
    """A per-worker value. `how` names the reduction, or is a function of the list of the shards' values."""

    per_row = False

    def __init__(
        self, how: Literal["sum", "mean", "min", "max", "collect"] | Callable[[list[Any]], Any]
    ) -> None:
        if not callable(how) and how not in _NAMES:
            raise ValueError(f"Reduced({how!r}): use one of {', '.join(_NAMES)}, or a function")
        self.how = how

    def column(self, field: Field) -> Column:
        return ReducedColumn(field, self)

    def reaches_into_mappings(self) -> bool:
        return not callable(self.how)


class ReducedColumn(Column):
    per_row = False

    def __init__(self, field: Field, marker: Reduced) -> None:
        super().__init__(field)
        self.how = marker.how
        self.is_arithmetic = not callable(self.how) and self.how != "collect"

    @property
    def may_be_absent(self) -> bool:
        # A mean over some of the rows would be weighted by all of them in the next merge.
        return self.how != "mean"

    def counts(self) -> list[int | None]:
        return [None] * len(self.values)

    def settle(self, rows: Sequence[int]) -> None:
        self.rows = rows
        self.live = [shard for shard, value in enumerate(self.values) if value is not None]

    def check(self, shard: int) -> None:
        value = self.values[shard]
        if not self.is_arithmetic:
            return
        if not isinstance(value, (numbers.Real, np.bool_, torch.Tensor, np.ndarray)):
            fix = "use Reduced('collect') or a function"
            raise self.error(
                f"has no {self.how}", shard, expected="a number or array", found=show(value), fix=fix
            )
        is_whole = isinstance(value, torch.Tensor) and not value.is_floating_point()
        is_bool = dtype_name(getattr(value, "dtype", None)) in ("bool", "bool_")
        if (self.how == "mean" and is_whole) or (self.how == "sum" and is_bool):
            fix = "cast it where it is produced; nothing is promoted"
            raise self.error(f"its dtype cannot hold a {self.how}", shard, found=show(value), fix=fix)

    def traits(self, shard: int) -> Traits:
        value = self.values[shard]
        traits: Traits = {"marker": f"Reduced({getattr(self.how, '__name__', self.how)})"}
        if self.is_arithmetic:
            is_array = isinstance(value, (torch.Tensor, np.ndarray))
            traits["kind"] = type(value).__name__ if is_array else "number"
            if is_array:
                traits |= {"dtype": dtype_name(value.dtype), "shape": tuple(value.shape)}
        return traits

    def compare(self) -> None:
        self.check_presence()
        compare_traits(self.path, ((shard, self.traits(shard)) for shard in self.live))

    def absent(self, rows: int) -> None:
        return None

    def join(self, plan: Plan) -> Pending:
        return self._reduce

    def _reduce(self) -> Any:
        values = [self.values[shard] for shard in self.live]
        if callable(self.how):
            return self.how(values)
        if self.how == "collect":
            return [item for value in values for item in (value if isinstance(value, list) else [value])]
        if isinstance(values[0], torch.Tensor):
            values = [value.to(values[0].device) for value in values]
        if self.how == "mean":
            return _mean(values, [self.rows[shard] for shard in self.live])
        if self.how == "sum":
            return functools.reduce(operator.add, values)
        if isinstance(values[0], (torch.Tensor, np.ndarray)):
            library = torch if isinstance(values[0], torch.Tensor) else np
            return functools.reduce(library.minimum if self.how == "min" else library.maximum, values)
        # Python's own min and max keep or drop a NaN depending on where it stands.
        return math.nan if any(map(math.isnan, values)) else {"min": min, "max": max}[self.how](values)

    def take(self, selection: Selection, plan: Plan) -> Pending:
        value = self.values[0]
        if selection.keeps_totals or self.how not in ("sum", "collect"):
            return lambda: list(value) if isinstance(value, list) else value
        if self.how == "collect":
            return list
        if isinstance(value, torch.Tensor):
            return lambda: torch.zeros_like(value)
        return lambda: np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)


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

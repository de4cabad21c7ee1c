"""Reduced: a per-worker value, such as a timing or a metric."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..base.errors import call_theirs
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.kinds import ATOM
from ..ragged import layout
from ..values import dtype_name, show
from ..values.equality import comparable
from .column import Column, Field, Shards
from .traits import Traits

_FLOAT32_RANGE = 1e38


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
        if isinstance(value, torch.Tensor) and not _can_reduce(value, self.how):
            found = show(value) if value.is_nested or value.is_quantized else f"a {value.layout} tensor"
            raise self.error(f"has no {self.how}", "type", shard, expected="a dense tensor", found=found)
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
        try:
            result = _reduce(self.how, values, [at.rows[shard] for shard in at.live[self.index]])
            return [_copied(result) if any(result is value for value in values) else result]
        except OverflowError as cause:
            problem, fix = f"its {self.how} does not fit its dtype", "widen it where it is produced"
            raise self.error(problem, "dtype", None, found=show(values[0]), fix=fix) from cause
        except (TypeError, RuntimeError) as cause:
            raise self.error(f"has no {self.how}: {cause}", "type", None, found=show(values[0])) from cause

    def amends(self, at: Shards, selection: Selection, part: int) -> bool:
        return part > 0

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        """The first part keeps a total, so that joining the parts counts it once."""
        shares = [self._share(at.values[self.index][0], part) for part in range(len(selection.sizes))]
        return list(map(_copied, shares)) if selection.copy else shares

    def _share(self, value: Any, part: int) -> Any:
        if not part or self.how not in ("sum", "collect"):
            return list(value) if isinstance(value, list) else value
        if self.how == "collect":
            return []
        if isinstance(value, torch.Tensor):
            return torch.zeros_like(value)
        return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)(0)


def _copied(value: Any) -> Any:
    """A trainer may add to a metric in place."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _can_reduce(tensor: torch.Tensor, how: str) -> bool:
    if tensor.is_quantized or tensor.is_mkldnn:
        return False
    return layout.is_dense(tensor) or layout.is_jagged(tensor) or (how == "sum" and not tensor.is_nested)


def _reduce(how: str, values: list[Any], rows: list[int]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        values = [value.to(first.device) for value in values]
    if how == "mean":
        return _mean(values, rows)
    if how == "sum":
        return _tensor_sum(values) if isinstance(first, torch.Tensor) else _sum(values)
    if isinstance(first, torch.Tensor):
        extreme = functools.reduce(torch.minimum if how == "min" else torch.maximum, map(comparable, values))
        return extreme.to(first.dtype)
    if isinstance(first, np.ndarray):
        return functools.reduce(np.minimum if how == "min" else np.maximum, values)
    # Python's own min and max keep or drop a NaN depending on where it stands.
    return math.nan if any(value != value for value in values) else {"min": min, "max": max}[how](values)


def _added(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _wide(tensor: torch.Tensor) -> torch.dtype:
    if tensor.device.type == "mps":
        return torch.complex64 if tensor.is_complex() else torch.float32
    return torch.complex128 if tensor.is_complex() else torch.float64


def _tensor_sum(values: list[torch.Tensor]) -> Any:
    """Added in a wide dtype, and rounded once. Only a dtype that may overflow is read back from a device."""
    first = values[0]
    is_whole = not (first.is_floating_point() or first.is_complex())
    wide = _added(value.to(torch.int64 if is_whole else _wide(first)) for value in values)
    total = wide.to(first.dtype)
    if is_whole and not first.is_meta:
        host_total, *terms = _on_host([total, *values])
        _require_unwrapped(host_total, terms, first.itemsize)
    elif not first.is_meta and (largest := torch.finfo(first.dtype).max) < _FLOAT32_RANGE:
        _require_in_range(_on_host([wide]), largest)
    return total


def _on_host(tensors: list[torch.Tensor]) -> Any:
    """Tensors of one shape and dtype, in one transfer."""
    dense = [tensor.values() if tensor.is_nested else tensor.to_dense() for tensor in tensors]
    return torch.stack(dense).numpy(force=True)


def _sum(values: list[Any]) -> Any:
    """Of NumPy's arrays and scalars, as `_tensor_sum`. Python's numbers are wide already."""
    typed = [value.dtype for value in values if isinstance(value, (np.ndarray, np.generic))]
    if not typed or any(dtype.kind not in "iufc" for dtype in typed):
        return _added(values)
    # As in NumPy, a Python number has a kind but no width.
    dtype = np.result_type(*set(typed), *[0.0 for value in values if type(value) is float][:1])
    arrays = [np.asanyarray(value)[None] for value in values]  # without an axis, NumPy warns as it wraps
    is_whole = dtype.kind in "iu"
    wide = _added(array.astype(np.int64 if is_whole else np.promote_types(dtype, "f8")) for array in arrays)
    if is_whole:
        _require_unwrapped(wide.astype(dtype), arrays, dtype.itemsize)
    elif (largest := float(np.finfo(dtype).max)) < _FLOAT32_RANGE:
        _require_in_range(wide, largest)
    total = wide.astype(dtype)
    return total[0, ...] if isinstance(values[0], np.ndarray) else total[0]


def _require_unwrapped(total: Any, terms: Iterable[Any], itemsize: int) -> None:
    """A sum that has wrapped is off by the whole range of its dtype, which even a sum of floats can tell."""
    if np.any(abs(_added(term.astype(float) for term in terms) - total) >= 2.0 ** (8 * itemsize - 1)):
        raise OverflowError


def _require_in_range(total: Any, largest: float) -> None:
    if np.any(np.isfinite(total) & (abs(total) > largest)):
        raise OverflowError


def _mean(values: list[Any], rows: list[int]) -> Any:
    """Weighted by rows, so that grouping makes no difference. Equal values come back bit for bit."""
    pairs = [(value, count) for value, count in zip(values, rows, strict=True) if count or not any(rows)]
    first, total = pairs[0][0], sum(count or 1 for _, count in pairs)
    if isinstance(first, torch.Tensor):
        wide = [value.to(_wide(first)) for value, _ in pairs]
        mean = _added(value * ((count or 1) / total) for value, (_, count) in zip(wide, pairs, strict=True))
        if not any(value.requires_grad for value in wide):
            mean = torch.where(torch.stack([value == wide[0] for value in wide]).all(0), wide[0], mean)
        return mean.to(first.dtype)
    if all(np.array_equal(value, first) for value, _ in pairs):
        return first
    mean = sum(np.float64(count or 1) * value for value, count in pairs) / total
    if isinstance(first, np.ndarray):
        return np.asanyarray(mean, dtype=first.dtype if first.dtype.kind == "f" else None)
    return float(mean)

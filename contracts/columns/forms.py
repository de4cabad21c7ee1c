"""Per-row values that no column takes as they are. A form turns them into ones that it does, and back."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError
from ..ragged import layout
from ..values import show


class Listed:
    """A deque or a UserList, as a list. A deque's `maxlen` is not kept: it would drop rows."""

    def __init__(self, index: int) -> None:
        self.index = index

    def opened(self, value: Any, shard: int, rows: int | None) -> Any:
        return list(value) if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) else value

    def closed(self, result: Any, given: Sequence[Any], is_view: bool) -> Any:
        listed = [value for value in given if isinstance(value, Sequence)]
        model = next(filter(len, listed), listed[0])
        if not isinstance(result, (list, tuple)) or isinstance(model, (list, tuple)):
            return result
        # A subclass's constructor may take anything.
        cls: Any = type(model)
        cells = cls.__new__(cls)
        getattr(cells, "__dict__", {}).update(getattr(model, "__dict__", {}))
        if isinstance(cells, collections.deque):
            collections.deque.extend(cells, result)
        else:
            cells.data = list(result)
        return cells


class Transposed:
    """An array whose rows are on another axis, with that axis first."""

    def __init__(self, index: int, path: str, axis: int, must_lead: bool) -> None:
        self.index, self.path, self.axis, self.must_lead = index, path, axis, must_lead

    def opened(self, value: Any, shard: int, rows: int | None) -> Any:
        # Counted from the end, the axis may well be the first, as it is in what is not dense.
        is_array = layout.is_dense(value) or isinstance(value, np.ndarray)
        if value is None or (isinstance(value, list) and not value) or (self.axis < 0 and not is_array):
            return value
        if not (is_array and -value.ndim <= self.axis < value.ndim):
            problem, expected = f"has no axis {self.axis} to hold its rows", "a dense tensor or an array"
            raise ContractError(
                problem, "shape", path=self.path, shard=shard, expected=expected, found=show(value)
            )
        if self.must_lead and rows is not None and self.axis % value.ndim:
            problem, fix = "its container keeps the rows on axis 0", "store it with that axis first"
            raise ContractError(problem, "declaration", path=self.path, shard=shard, fix=fix)
        return (torch if isinstance(value, torch.Tensor) else np).moveaxis(value, self.axis, 0)

    def closed(self, result: Any, given: Sequence[Any], is_view: bool) -> Any:
        if layout.is_dense(result):
            return result.moveaxis(0, self.axis) if is_view else result.moveaxis(0, self.axis).contiguous()
        if isinstance(result, np.ndarray):
            return np.moveaxis(result, 0, self.axis) if is_view else np.moveaxis(result, 0, self.axis).copy()
        return result

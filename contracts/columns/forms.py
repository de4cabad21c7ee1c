"""Per-row values that no column takes as they are. A form turns them into ones that it does, and back."""

from __future__ import annotations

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

    def opened(self, value: Any, shard: int) -> Any:
        return list(value) if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) else value

    def closed(self, result: Any, given: Sequence[Any], is_view: bool) -> Any:
        model = next(value for value in given if value is not None)
        return result if result is None else type(model)(result)


class Transposed:
    """An array whose rows are on another axis, with that axis first."""

    def __init__(self, index: int, path: str, axis: int) -> None:
        self.index, self.path, self.axis = index, path, axis

    def opened(self, value: Any, shard: int) -> Any:
        if value is None or (isinstance(value, list) and not value):
            return value
        if not (layout.is_dense(value) or isinstance(value, np.ndarray)) or value.ndim <= self.axis:
            problem, expected = f"has no axis {self.axis} to hold its rows", "a dense tensor or an array"
            raise ContractError(
                problem, "shape", path=self.path, shard=shard, expected=expected, found=show(value)
            )
        return (torch if isinstance(value, torch.Tensor) else np).moveaxis(value, self.axis, 0)

    def closed(self, result: Any, given: Sequence[Any], is_view: bool) -> Any:
        if isinstance(result, torch.Tensor):
            return result.moveaxis(0, self.axis) if is_view else result.moveaxis(0, self.axis).contiguous()
        if isinstance(result, np.ndarray):
            return np.moveaxis(result, 0, self.axis) if is_view else np.moveaxis(result, 0, self.axis).copy()
        return result

"""Offsets: where each row starts in the packed fields beside it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..errors import ContractError
from ..offsets import OffsetTable, read_offsets
from ..values import leading_size, show
from .column import Column, Field, Pending
from .marker import Marker
from .traits import Traits, traits_of

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection
    from .fill import Fill


class Offsets(Marker):
    """One entry more than there are rows: from 0, never falling, and ending at the packed length."""

    def column(self, field: Field) -> Column:
        return OffsetsColumn(field)


class OffsetsColumn(Column):
    sets_row_count = True

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.tables: dict[int, OffsetTable] = {}

    def counts(self) -> list[int | None]:
        return [None if count is None else max(count - 1, 0) for count in super().counts()]

    def device_offsets(self) -> list[torch.Tensor]:
        return [value for value in self.values if isinstance(value, torch.Tensor)]

    def table(self, shard: int) -> OffsetTable:
        if shard not in self.tables:
            self.tables[shard] = read_offsets(
                as_integer_tensor(self.values[shard], self.path), path=self.path
            )
        return self.tables[shard]

    def check(self, shard: int) -> None:
        if leading_size(self.values[shard]):
            self.table(shard)

    def traits(self, shard: int) -> Traits:
        return {"marker": "Offsets()", **traits_of(self.values[shard])}

    def filled(self, shard: int, fill: Fill) -> Any:
        return self._like_input(np.zeros(self.rows[shard] + 1, dtype=np.int64))

    def absent(self, rows: int) -> None:
        return None

    def join(self, plan: Plan) -> Pending:
        return self._cumulate([self.table(shard).lengths for shard in self.live if self.rows[shard]])

    def take(self, selection: Selection, plan: Plan) -> Pending:
        return self._cumulate([self.table(0).lengths[selection.indices]] if self.rows[0] else [])

    def _cumulate(self, lengths: list[np.ndarray[Any, Any]]) -> Pending:
        offsets = self._like_input(np.concatenate([[0], *lengths]).cumsum())
        return lambda: offsets

    def _like_input(self, offsets: np.ndarray[Any, Any]) -> Any:
        template = self.values[self.live[0]]
        if not leading_size(template):
            return copy.copy(template)
        if isinstance(template, (list, tuple)):
            return type(template)(offsets.tolist())
        is_tensor = isinstance(template, torch.Tensor)
        dtype = str(template.dtype).removeprefix("torch.")
        if offsets[-1] > np.iinfo(dtype).max:
            raise self.error(
                f"the packed length {offsets[-1]} overflows {dtype}", None, fix="use int64 offsets"
            )
        if not is_tensor:
            return offsets.astype(dtype)
        return OffsetTable.from_lengths(np.diff(offsets), template.device, template.dtype).tensor


def as_integer_tensor(value: Any, path: str) -> torch.Tensor:
    """Offsets or lengths as a tensor, be they a list or an array."""
    if isinstance(value, (list, tuple, np.ndarray)):
        numbers = list(value)
        if all(isinstance(n, (int, np.integer)) and not isinstance(n, bool) for n in numbers):
            return torch.from_numpy(np.array(numbers, dtype=np.int64))
    elif isinstance(value, torch.Tensor) and value.ndim == 1 and "int" in str(value.dtype):
        return value
    raise ContractError("is not a flat list of integers", path=path, expected="integers", found=show(value))

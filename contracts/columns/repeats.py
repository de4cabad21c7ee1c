"""The selection that takes every row n times, and gives each repeat cells of its own."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from torch import Tensor

from ...triton_kernels.copies import Ints
from ..base.offsets import OffsetTable
from ..base.selections import Picks, Selection
from ..values import MAX_DEPTH, is_lazy, is_named_tuple, object_array
from ..values.copying import attributes, masked_like
from ..values.equality import TooDeepError

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class UncopyableError(Exception):
    """Its argument is a cell that refused to be copied."""


class Repeats(Picks):
    """`indices` name each of the rows `n` times."""

    def __init__(self, indices: Ints, rows: int, n: int, lengths: Ints | None = None) -> None:
        super().__init__(indices, rows, lengths)
        self.n = n
        self.repeats = n > 1 and rows > 0

    def within(self, table: OffsetTable) -> Selection:
        return Repeats(table.host[self.indices], table.total, self.n, table.lengths[self.indices])

    def of_array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        if not array.dtype.hasobject:
            return super().of_array(array)
        if array.dtype.names:
            [taken] = super().of_array(array)
            for name in array.dtype.names:
                [taken[name]] = self.of_array(array[name])
            return [taken]
        if array.dtype.kind != "O" or _are_immutable(cells := np.asarray(array).ravel().tolist()):
            return super().of_array(array)
        [positions] = super().of_array(np.arange(array.size).reshape(array.shape))
        fresh = np.fromiter(self._copied(cells, positions.ravel()), object, positions.size)
        fresh = fresh.reshape(positions.shape)
        return [masked_like(super().of_array(array)[0], fresh) if np.ma.isMaskedArray(array) else fresh]

    def of_list(self, cells: Sequence[Any]) -> list[Any]:
        if _are_immutable(cells):
            return super().of_list(cells)
        return [list(self._copied(cells, self.positions()[0]))]

    def _copied(self, cells: Sequence[Any], positions: Ints) -> Iterator[Any]:
        if set(map(type, cells)) == {dict} and _are_immutable(chain.from_iterable(map(dict.values, cells))):
            return map(dict.copy, object_array(cells)[positions].tolist())
        stocks = []
        for cell in cells:
            try:
                stocks.append(iter(_copies_of_cell(cell, self.n)))
            except (TypeError, RuntimeError, copy.Error) as cause:
                raise UncopyableError(cell) from cause
        return map(next, map(stocks.__getitem__, positions.tolist()))


def _are_immutable(values: Iterable[Any]) -> bool:
    return _IMMUTABLE.issuperset(map(type, values))


def _copies_of_cell(cell: Any, n: int) -> list[Any]:
    try:
        return _copies(cell, n, 0)
    except TooDeepError:  # or it holds a cycle, which deepcopy can follow
        return [copy.deepcopy(cell) for _ in range(n)]


def _copies(value: Any, n: int, depth: int) -> list[Any]:
    """`n` deep copies, from one walk. Unlike with `deepcopy`, gradients flow through their tensors."""
    cls = type(value)
    if depth > MAX_DEPTH:
        raise TooDeepError
    if cls is dict or cls is list:
        copies: list[Any] = list(map(cls.copy, repeat(value, n)))
        if not _are_immutable(value.values() if cls is dict else value):
            for key, item in value.items() if cls is dict else enumerate(value):
                if type(item) not in _IMMUTABLE:
                    for whole, part in zip(copies, _copies(item, n, depth + 1), strict=True):
                        whole[key] = part
        return copies
    if cls in _IMMUTABLE or is_lazy(value):
        return [value] * n
    if isinstance(value, Tensor):
        return [value.clone() for _ in range(n)]
    if cls is tuple or is_named_tuple(cls):
        return list(map(getattr(cls, "_make", tuple), _copies(list(value), n, depth)))
    if dataclasses.is_dataclass(cls) and not (isinstance(value, dict) or hasattr(cls, "_is_tensorclass")):
        records = [copy.copy(value) for _ in range(n)]
        for record, fields in zip(records, _copies(attributes(value), n, depth), strict=True):
            for name, item in fields.items():
                object.__setattr__(record, name, item)
        return records
    return [copy.deepcopy(value) for _ in range(n)]

"""Add and read batches that hold nothing but plain tensors, arrays and lists, in a few microseconds a field.

For such a batch the full checks depend only on its structure, on its fields' dtypes, shapes and devices, and
on its row count. So one that matches the buffer's model, with a row count that has passed, is sound but for
its value rules. This code only ever accepts: in any doubt the full checks run, and they word every error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Ints, direct_bytes
from ..base.errors import ContractError
from ..batch.collate import as_mapping
from ..batch.node import Node
from ..columns.column import Column, Store
from ..columns.rows import RowsColumn
from ..columns.shared import SharedColumn
from ..columns.stores import ArrayStore, CellStore, TensorStore
from ..containers.container import short_key
from ..markers import Finite, Within
from ..markers.rows import WideningRows
from ..values import object_array

Puts = list[tuple[Callable[[Any, Any], object], Any]]
"""For each field, a function that writes rows to a slot or a slice of slots, and the rows."""

_ATOMS = frozenset({bool, int, float, str})
_FLOATS, _INTEGERS = (float, np.float64, np.float32), (int, np.int64, np.int32)
_ANY_COUNT = -1
# Up to this size, Python compares numbers one by one sooner than a library finds their least and largest.
_LISTED_BYTES = 256


class _Doubt(Exception):
    pass


def _plain_numbers(dtype: np.dtype[Any]) -> dict[type, tuple[Any, Any]]:
    """For each class of number, a range in which NumPy converts it to `dtype` just as `collate` does."""
    ranges: dict[type, tuple[Any, Any]] = dict.fromkeys((bool, np.bool_), (False, True))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return ranges | dict.fromkeys(_INTEGERS, (limits.min, min(limits.max, 2**63 - 1)))
    if dtype in (np.float32, np.float64):
        largest = float(np.finfo(np.float32).max)
        ranges |= dict.fromkeys(_INTEGERS, (-(2**24), 2**24))
        return ranges | dict.fromkeys(_FLOATS, (-largest, largest))
    return ranges if dtype.kind == "b" else {}


def _castable(number: Any) -> Any:
    """Under `np.seterr(all="raise")`, a tiny float64 can't be cast to float32, but Python's own float can."""
    return float(number) if type(number) is np.float64 else number


class _Lane:
    """One field. `of_batch` returns the row count that a value claims."""

    row_bytes = 0

    def of_batch(self, value: Any, puts: Puts) -> int:
        raise NotImplementedError

    def of_row(self, cell: Any, puts: Puts) -> None:
        raise NotImplementedError

    def read(self, positions: Ints) -> Any:
        raise NotImplementedError


class _Constant(_Lane):
    """A shared number or string, or None."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def of_batch(self, value: Any, puts: Puts) -> int:
        self.of_row(value, puts)
        return _ANY_COUNT

    def of_row(self, cell: Any, puts: Puts) -> None:
        if type(cell) is not type(self.value) or cell != self.value:
            raise _Doubt

    def read(self, positions: Ints) -> Any:
        return self.value


class _Arrays(_Lane):
    def __init__(self, store: ArrayStore) -> None:
        self.store, self.dtype, self.shape = store, store.ring.dtype, store.ring.shape[1:]
        self.numbers = {} if self.shape else _plain_numbers(self.dtype)

    def of_batch(self, value: Any, puts: Puts) -> int:
        is_array = type(value) is np.ndarray and value.ndim
        if not (is_array and value.dtype == self.dtype and value.shape[1:] == self.shape):
            raise _Doubt
        puts.append((self.store.ring.__setitem__, value))
        return len(value)

    def of_row(self, cell: Any, puts: Puts) -> None:
        if type(cell) is np.ndarray:
            if cell.dtype != self.dtype or cell.shape != self.shape:
                raise _Doubt
        elif not ((limits := self.numbers.get(type(cell))) and limits[0] <= cell <= limits[1]):
            raise _Doubt
        puts.append((self.store.ring.__setitem__, _castable(cell)))

    def read(self, positions: Ints) -> Any:
        return self.store.ring.take(positions, 0)


class _Tensors(_Lane):
    """NumPy reads the ring and writes numbers to it, which it does several times as fast as torch."""

    def __init__(self, store: TensorStore) -> None:
        ring = store.ring
        self.store, self.traits, self.shape = store, (ring.dtype, ring.device, torch.strided), ring.shape[1:]
        try:
            self.array, self.row_bytes = ring.numpy(), ring[0].nbytes
        except TypeError:  # on a GPU, or of a dtype that NumPy lacks
            self.array = None
        self.numbers = {} if self.shape or self.array is None else _plain_numbers(self.array.dtype)

    def _shape_of(self, value: Any) -> torch.Size:
        if type(value) is not Tensor or (value.dtype, value.device, value.layout) != self.traits:
            raise _Doubt
        if value.is_nested:
            raise _Doubt
        return value.shape

    def of_batch(self, value: Any, puts: Puts) -> int:
        if not (shape := tuple(self._shape_of(value))) or shape[1:] != self.shape:
            raise _Doubt
        puts.append((self.store.ring.__setitem__, value.detach() if value.requires_grad else value))
        return shape[0]

    def of_row(self, cell: Any, puts: Puts) -> None:
        if (limits := self.numbers.get(type(cell))) and limits[0] <= cell <= limits[1]:
            puts.append((self.array.__setitem__, _castable(cell)))
        elif self._shape_of(cell) == self.shape:
            puts.append((self.store.ring.__setitem__, cell.detach() if cell.requires_grad else cell))
        else:
            raise _Doubt

    def read(self, positions: Ints) -> Any:
        if self.array is None:
            raise _Doubt
        return torch.from_numpy(self.array.take(positions, 0))


class _Cells(_Lane):
    """A list of numbers or strings."""

    _CLASSES = _ATOMS | {np.bool_, *_FLOATS, *_INTEGERS}

    def __init__(self, store: CellStore) -> None:
        self.store = store

    def of_batch(self, value: Any, puts: Puts) -> int:
        if type(value) is not list or not self._CLASSES.issuperset(map(type, value)):
            raise _Doubt
        puts.append((self.store.ring.__setitem__, object_array(value)))
        return len(value)

    def of_row(self, cell: Any, puts: Puts) -> None:
        if type(cell) not in self._CLASSES:
            raise _Doubt
        puts.append((self.store.ring.__setitem__, cell))

    def read(self, positions: Ints) -> Any:
        cells = self.store.ring.take(positions).tolist()
        if not self._CLASSES.issuperset(map(type, cells)):  # others must be copied
            raise _Doubt
        return cells


class _Ruled(_Lane):
    """A field with value rules. It can vouch only for a fixed range, of real numbers on the CPU."""

    def __init__(self, lane: _Lane, rules: Sequence[Any], model: Any) -> None:
        self.lane, self.row_bytes = lane, lane.row_bytes
        array = model if isinstance(lane, _Arrays) else getattr(lane, "array", None)
        self.as_stored = None if array is None else array.dtype.type
        self.can_judge = isinstance(lane, _Cells) or (array is not None and array.dtype.kind in "fi")
        self.low, self.high = -sys.float_info.max, sys.float_info.max
        for rule in rules:
            bounds = [rule.low, rule.high] if type(rule) is Within else []
            if type(rule) not in (Finite, Within) or rule.where or str in map(type, bounds):
                self.can_judge = False
            elif bounds:
                self.low = self.low if rule.low is None else max(self.low, rule.low)
                self.high = self.high if rule.high is None else min(self.high, rule.high)

    def of_batch(self, value: Any, puts: Puts) -> int:
        rows = self.lane.of_batch(value, puts)
        self._judge(value)
        return rows

    def of_row(self, cell: Any, puts: Puts) -> None:
        self.lane.of_row(cell, puts)
        is_array = type(cell) in (Tensor, np.ndarray)
        self._judge(cell if is_array else (self.as_stored or np.asarray)(_castable(cell)))

    def _judge(self, value: Any) -> None:
        if not self.can_judge:
            raise _Doubt
        if type(value) is not Tensor and (value := np.asarray(value)).dtype.kind not in "fi":
            raise _Doubt
        if value.nbytes <= _LISTED_BYTES:
            numbers = (value if value.ndim == 1 else value.reshape(-1)).tolist()
        else:
            numbers = [value.min().item(), value.max().item()]
        for number in numbers:
            if not self.low <= number <= self.high:
                raise _Doubt

    def read(self, positions: Ints) -> Any:
        return self.lane.read(positions)


class _Container(_Lane):
    def __init__(self, node: Node, stores: Mapping[Any, Store]) -> None:
        recipe = node.recipe
        expressions = [expression for _, spec in recipe.annotated for expression in spec.expressions]
        reads_values = recipe.ragged_items or any(expression.uses_arguments for expression in expressions)
        if node.own_concat or recipe.forms or recipe.holds_tracks or recipe.to_spread or reads_values:
            raise _Doubt
        self.cls, self.structure, self.context = type(node.first), node.structures[0], node.contexts[0]
        self.flatten, self.build = recipe.container.flatten, recipe.build
        self.names = list(map(short_key, recipe.keys))
        self.lanes = [_lane_for(node, part, stores) for part in recipe.parts]
        for key, rules in recipe.ruled:
            index = recipe.keys.index(key)
            self.lanes[index] = _Ruled(self.lanes[index], rules, node.values[index][0])
        self.row_bytes = max((lane.row_bytes for lane in self.lanes), default=0)

    def of_batch(self, value: Any, puts: Puts) -> int:
        if type(value) is not self.cls:
            raise _Doubt
        structure, leaves, claimed, _ = self.flatten(value)
        if structure != self.structure:
            raise _Doubt
        rows: int = _ANY_COUNT if claimed is None else claimed
        for lane, leaf in zip(self.lanes, leaves):
            if (count := lane.of_batch(leaf, puts)) != rows and count != _ANY_COUNT:
                if rows != _ANY_COUNT:
                    raise _Doubt
                rows = count
        return rows

    def of_row(self, cell: Any, puts: Puts) -> None:
        cells = cell if type(cell) is dict else dict(as_mapping(cell, 0).items())
        if len(cells) != len(self.names):
            raise _Doubt
        for name, lane in zip(self.names, self.lanes):
            lane.of_row(cells[name], puts)

    def read(self, positions: Ints) -> Any:
        return self.build([lane.read(positions) for lane in self.lanes], self.context, len(positions))


def _lane_for(node: Node, part: Column, stores: Mapping[Any, Store]) -> _Lane:
    if inner := node.nested.get(part.index):
        if not part.per_row:
            raise _Doubt
        return _Container(inner, stores)
    value, store = node.values[part.index][0], stores.get(part)
    if type(part) is SharedColumn and type(value) in _ATOMS:
        return _Constant(value)
    if type(part) is RowsColumn and not isinstance(part.field.marker, WideningRows):
        if value is None and not part.field.fill:
            return _Constant(None)
        if type(store) is TensorStore and type(value) is Tensor:
            return _Tensors(store)
        if type(store) is ArrayStore and type(value) is np.ndarray:
            return _Arrays(store)
        if type(store) is CellStore and type(value) is list:
            return _Cells(store)
    raise _Doubt


class Quick:
    """Each method returns None where the full way must be taken."""

    def __init__(self, model: Node, stores: Mapping[Any, Store]) -> None:
        # What has passed the full checks. Annotations may allow one row count and not another.
        self._row_counts: set[int] = set()
        self.row_classes: set[type] = set()
        try:
            self._root: _Container | None = _Container(model, stores)
        except _Doubt:
            self._root = None

    def passed(self, batch: Any, rows: int) -> None:
        """Note a batch that has passed the full checks. It vouches for others only if it has every field."""
        if self._match(batch):
            self._row_counts.add(rows)

    def of_batch(self, batch: Any) -> tuple[int, Puts] | None:
        found = self._match(batch)
        return found if found and found[0] in self._row_counts else None

    def _match(self, batch: Any) -> tuple[int, Puts] | None:
        puts: Puts = []
        try:
            return (self._root.of_batch(batch, puts), puts) if self._root else None
        except (_Doubt, ContractError):
            return None

    def of_row(self, row: Any) -> Puts | None:
        if not (self._root and type(row) in self.row_classes and 1 in self._row_counts):
            return None
        puts: Puts = []
        try:
            self._root.of_row(row, puts)
        except (_Doubt, ContractError, KeyError):
            return None
        return puts

    def read(self, positions: Ints) -> Any:
        # The copy kernels are faster at large sizes.
        if not self._root or len(positions) * self._root.row_bytes >= direct_bytes():
            return None
        try:
            return self._root.read(positions)
        except _Doubt:
            return None

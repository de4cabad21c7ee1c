"""Sort leaves into kinds: all that a recipe may know about a value."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from operator import countOf
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from ..base.caches import per_class
from ..hints.records import declares_rules
from ..ragged import layout
from ..values import is_lazy, is_named_tuple
from . import container_for
from .container import Container


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """Each class has its own, which stands for it in a cache and does not keep it alive."""

    # Whether such a value is per-row where nothing marks it.
    has_rows: bool = False
    container: Container | None = None
    nests: bool = False
    is_mapping: bool = False
    is_tuple: bool = False
    # Whether the class's own concat is used: for a whole batch, and inside another.
    joins_itself: tuple[bool, ...] = (False, False)
    selects_itself: bool = False
    # A deque or a UserList.
    is_listable: bool = False
    # Whether the class annotates its fields with value rules.
    has_rules: bool = False


# NO_ROWS is for arrays with no axis, and for what else is no rows by its type.
NOTHING, ATOM, NO_ROWS = Kind(), Kind(), Kind()
TENSOR, ARRAY, JAGGED, LAZY = Kind(True), Kind(True), Kind(True), Kind(True)
LIST = Kind(True, container_for(list))
DICT = Kind(False, container_for(dict), nests=True, is_mapping=True)
_BUILT_IN: dict[type, Kind] = {
    type(None): NOTHING,
    list: LIST,
    dict: DICT,
    torch.Size: NO_ROWS,
    **dict.fromkeys((bool, int, float, str), ATOM),
}
_ARRAYS = {Tensor: TENSOR, ndarray: ARRAY}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32}
# Tensor's own __len__ is written in Python, and takes ten times as long.
# For a tensor with no axis this one gives 0, or a TypeError under a mode such as `torch.device`.
tensor_len = vars(torch._C.TensorBase)["__len__"]


@per_class
def class_kind(cls: type) -> Kind:
    if issubclass(cls, (collections.deque, collections.UserList)) and not container_for(cls):
        return Kind(True, is_listable=True)
    container = container_for(cls)
    has_rows = issubclass(cls, (Tensor, ndarray, list, tuple)) and not is_named_tuple(cls)
    if container is None:
        return Kind(has_rows)
    joins = tuple(container.defers(cls, "concat", is_nested=is_nested) for is_nested in (False, True))
    selects = container.defers(cls, "select", is_nested=True)
    is_mapping, is_tuple = issubclass(cls, Mapping), issubclass(cls, tuple)
    has_rules = declares_rules(container.schema(cls) or object)
    return Kind(
        has_rows, container, container.nests(cls), is_mapping, is_tuple, joins, selects, False, has_rules
    )


def kind_of(value: Any) -> Kind:
    if kind := _BUILT_IN.get(cls := type(value)):
        return kind
    if cls is ndarray or (cls is Tensor and not value.is_nested):
        return _ARRAYS[cls] if value.ndim else NO_ROWS
    if layout.is_jagged(value):
        return JAGGED
    if hasattr(cls, "_pass_through"):  # tensordict's UnbatchedTensor
        return NO_ROWS
    if isinstance(value, (Tensor, ndarray)):
        return class_kind(cls) if value.ndim else NO_ROWS
    return LAZY if is_lazy(value) else class_kind(cls)


def kinds_of(fields: Sequence[Sequence[Any]], lengths: list[Any]) -> tuple[Any, ...]:
    """For each field, its one kind if its values are of one class and dtype, else a tuple of their kinds.

    `lengths` gains an entry for each: its values' lengths if they are plain tensors or arrays, else None.
    Asking a tensor anything is the costliest part of a small call, and its length shows that it has an axis.
    """
    kinds: list[Any] = []
    is_one = bool(fields) and len(fields[0]) == 1
    for values in fields:
        first, sizes = values[0], None
        try:
            if type(first) is Tensor:
                kind, sizes = TENSOR, [tensor_len(first)] if is_one else _lengths_if_alike(values, tensor_len)
            elif type(first) is ndarray:
                kind, sizes = ARRAY, [len(first)] if is_one else _lengths_if_alike(values, len)
        except (TypeError, RuntimeError):  # one with no axis, or a nested one
            pass
        if sizes and (sizes[0] or first.ndim):
            kinds.append(kind)
        elif is_one:
            kinds.append(kind_of(first))
        elif type(first) in _BUILT_IN and countOf(map(type, values), type(first)) == len(values):
            kinds.append(_BUILT_IN[type(first)])
        else:
            kinds.append(tuple(dict.fromkeys(map(kind_of, values))))
        lengths.append(sizes)
    return tuple(kinds)


def _lengths_if_alike(values: Sequence[Any], length: Callable[[Any], int]) -> list[int] | None:
    """A tensor with no axis that follows one with an axis may pass here, but then fails the count of rows."""
    cls, dtype = type(values[0]), values[0].dtype
    if dtype in _QUANTIZED:  # their scales must agree too
        return None
    lengths = []
    for value in values:
        if type(value) is not cls or (value.dtype is not dtype and value.dtype != dtype):
            return None
        lengths.append(length(value))
    return lengths

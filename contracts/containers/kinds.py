"""Sort leaves into kinds: all that a recipe may know about a value."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch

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
_ARRAYS = {torch.Tensor: TENSOR, np.ndarray: ARRAY}


@per_class
def class_kind(cls: type) -> Kind:
    if issubclass(cls, (collections.deque, collections.UserList)) and not container_for(cls):
        return Kind(True, is_listable=True)
    container = container_for(cls)
    has_rows = issubclass(cls, (torch.Tensor, np.ndarray, list, tuple)) and not is_named_tuple(cls)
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
    if cls in _ARRAYS:
        return _ARRAYS[cls] if value.ndim else NO_ROWS
    if layout.is_jagged(value):
        return JAGGED
    if hasattr(cls, "_pass_through"):  # tensordict's UnbatchedTensor
        return NO_ROWS
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return class_kind(cls) if value.ndim else NO_ROWS
    return LAZY if is_lazy(value) else class_kind(cls)


def kinds_of(fields: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """For each field, its one kind if its values are of one class and dtype, else a tuple of their kinds.

    An array with no axis that follows one with an axis goes unseen here: it fails the count of rows.
    """
    if fields and len(fields[0]) == 1:
        return tuple([_ARRAYS[type(v)] if type(v) in _ARRAYS and v.ndim else kind_of(v) for (v,) in fields])
    kinds: list[Any] = []
    kind: Kind | None
    for values in fields:
        cls = type(first := values[0])
        if cls in _ARRAYS and first.ndim:
            kind, dtype = _ARRAYS[cls], first.dtype
            for value in values[1:]:
                if type(value) is not cls or (value.dtype is not dtype and value.dtype != dtype):
                    kind = None
                    break
        else:
            kind = _BUILT_IN.get(cls) if countOf(map(type, values), cls) == len(values) else None
        kinds.append(kind or tuple(dict.fromkeys(map(kind_of, values))))
    return tuple(kinds)

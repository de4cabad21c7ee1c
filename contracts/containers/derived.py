"""Derived: an attribute outside a dataclass's `__init__`, such as a size, that `__post_init__` may work out.

It counts as derived only where constructing the batch again gives the value that it has. Otherwise somebody
assigned it, and it is shared. A private one that construction leaves unset is a cache, and starts afresh.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

import torch

from ..base.errors import ContractError
from ..values import is_lazy, leading_size
from ..values.equality import first_difference

_FIX = "give it a marker, such as Shared() or Reduced(how), or make it a property"


class _Stale(enum.Enum):
    RECOMPUTE = enum.auto()


RECOMPUTE = _Stale.RECOMPUTE


def may_be_cache(cls: Any, name: str) -> bool:
    return name[0] == "_" and name not in cls.__dataclass_fields__


def may_be_derived(batch: Any, name: str) -> bool:
    """For an attribute outside `__init__`: whether the batch has it, and it holds no rows."""
    cls, value = type(batch), getattr(batch, name, None)
    if not (name in cls.__dataclass_fields__ or name in getattr(batch, "__dict__", ())):
        return False
    if isinstance(value, Mapping):
        has_rows = any(leading_size(item) is not None for item in value.values())
    else:
        has_rows = (
            is_lazy(value)
            or isinstance(value, (collections.deque, collections.UserList))
            or (not isinstance(value, tuple) and leading_size(value) is not None)
        )
    return not has_rows and (hasattr(cls, "__post_init__") or may_be_cache(cls, name))


def recompute(cls: Any, values: Mapping[str, Any], names: list[str], rows: int) -> dict[str, Any]:
    """The derived attributes of a batch of these values."""
    if not hasattr(cls, "__post_init__"):
        return {}
    try:
        fresh = _construct(cls, values, names[0])
    except ContractError:
        if rows:
            raise
        return dict.fromkeys(names)  # the largest of no rows, say
    return {name: getattr(fresh, name) for name in names if hasattr(fresh, name)}


def _construct(cls: Any, values: Mapping[str, Any], path: str) -> Any:
    """Run the constructor on copies, since `__post_init__` may change what it is given."""
    try:
        return cls(
            **_copied({field.name: values[field.name] for field in dataclasses.fields(cls) if field.init})
        )
    except Exception as cause:
        problem = f"cannot be worked out again, since constructing {cls.__name__} fails"
        raise ContractError(
            problem, "declaration", path=path, found=f"{type(cause).__name__}: {cause}", fix=_FIX
        ) from cause


def _copied(value: Any) -> Any:
    """A deep copy. `copy.deepcopy` would refuse a tensor with a history, and might fetch a reference."""
    kept: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, torch.Tensor):
                kept.append(item.clone())
            elif isinstance(item, (type, types.FunctionType, types.ModuleType)) or is_lazy(item):
                kept.append(item)
            else:
                return None
            return len(kept) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return kept[index]

    stream = io.BytesIO()
    Writer(stream).dump(value)
    stream.seek(0)
    copy = Reader(stream).load()
    kept.clear()  # the classes above outlive this call
    return copy


def constructed_again(batch: Any, path: str) -> Any:
    return _construct(type(batch), _given(batch), path) if hasattr(batch, "__post_init__") else None


def _given(batch: Any) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}


def reproduces(batch: Any, again: Any, name: str, path: str) -> bool:
    """Whether an attribute is what construction makes it. `again` is `constructed_again(batch)`."""
    cls, fresh = type(batch), getattr(again, name, None)
    if fresh is None and may_be_cache(cls, name):
        return True
    if hasattr(again, name) and first_difference(getattr(batch, name, None), fresh) is None:
        return True
    if fresh is None or fresh is getattr(cls.__dataclass_fields__.get(name), "default", None):
        return False
    # It was assigned later, unless our construction differed from the first one.
    if len(inspect.signature(cls.__post_init__).parameters) > 1:
        reason = "the InitVar arguments are not known"
    elif changed := [key for key, old in _given(batch).items() if first_difference(old, getattr(again, key))]:
        reason = f"__post_init__ changes {changed[0]} each time it runs"
    else:
        return False
    raise ContractError(f"cannot be worked out again, since {reason}", "declaration", path=path, fix=_FIX)

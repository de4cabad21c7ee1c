"""Copy values, so that nothing in a buffer is tied to the caller's objects or to an autograd graph."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..base.errors import ContractError
from . import is_lazy, is_named_tuple, object_array

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


def attributes(record: Any) -> dict[str, Any]:
    """What an object holds, in its dict or in a dataclass's slots."""
    names = [field.name for field in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else []
    slots = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return {**slots, **getattr(record, "__dict__", {})}


def copied(value: Any, copy_opaque: Callable[[Any], Any] = copy.deepcopy) -> Any:
    """A deep copy, but for lazy references. `copy_opaque` serves all but plain data and dataclasses."""
    cls = type(value)
    if cls in _IMMUTABLE or is_lazy(value):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if cls in (list, tuple):
        if _IMMUTABLE.issuperset(map(type, value)):
            return cls(value)
        return cls(copied(item, copy_opaque) for item in value)
    if cls is dict:
        return {key: copied(item, copy_opaque) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value.copy()
        cells = object_array(copied(np.asarray(value).ravel().tolist(), copy_opaque)).reshape(value.shape)
        return masked_like(value, cells) if np.ma.isMaskedArray(value) else cells
    if is_named_tuple(cls):
        return cls._make(copied(list(value), copy_opaque))
    if dataclasses.is_dataclass(cls) and not (isinstance(value, dict) or hasattr(cls, "_is_tensorclass")):
        record = copy.copy(value)
        for name, item in attributes(value).items():
            object.__setattr__(record, name, copied(item, copy_opaque))
        return record
    return copy_opaque(value)


def masked_like(model: Any, data: Any) -> Any:
    return np.ma.array(data, mask=np.ma.getmaskarray(model).copy(), fill_value=model.fill_value)


def unshared(rows: Any, path: str) -> Any:
    """Rows that were just taken or joined: a tensor is new already, but a new list still shares its cells."""
    try:
        return rows if isinstance(rows, Tensor) else copied(rows)
    except (TypeError, RuntimeError, copy.Error) as cause:
        problem = f"holds a value that can't be copied: {cause}"
        raise ContractError(problem, "value", path=path, fix="leave it out, or store a key for it") from cause


def copied_shared(value: Any) -> Any:
    """A shared tokenizer or model is kept as it is: a copy would be costly, and might not equal it."""
    return copied(
        value, lambda opaque: copy.copy(opaque) if isinstance(opaque, dict | list | set) else opaque
    )

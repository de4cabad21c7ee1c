"""Tell what kind of value a field holds, and show it briefly in an error."""

from __future__ import annotations

import reprlib
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..base.caches import per_class
from ..ragged import layout

MAX_DEPTH = 32
"""How deep containers may nest. Real batches stay under ten, and Python's own stack holds this many."""

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2


def is_lazy(value: Any) -> bool:
    """Whether this is a reference to a tensor that lives elsewhere."""
    return _may_be_lazy(type(value)) and hasattr(value, "shape") and hasattr(value, "dtype")


@per_class
def _may_be_lazy(cls: type) -> bool:
    has_method = hasattr(cls, "concat") or hasattr(cls, "select") or hasattr(cls, "to_local")
    return has_method and not (issubclass(cls, (torch.Tensor, Mapping)) or hasattr(cls, "_is_tensorclass"))


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def record_names(cls: Any) -> list[str] | None:
    """The fields of an attrs class or a pydantic model. None for any other class."""
    if hasattr(cls, "__attrs_attrs__"):
        return [attribute.name for attribute in cls.__attrs_attrs__]
    return (
        list(cls.model_fields)
        if hasattr(cls, "__pydantic_core_schema__") and hasattr(cls, "model_fields")
        else None
    )


def leading_size(value: Any) -> int | None:
    """The length of axis 0, or None for a value that has no rows."""
    if isinstance(value, (list, tuple)):
        return len(value)
    if layout.is_jagged(value):
        return len(layout.offsets_tensors(value)[0]) - 1
    if isinstance(value, torch.Tensor):
        return value.size(0) if value.ndim else None
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    if is_lazy(value):
        # A reference to nothing has no shape.
        return 0 if value.shape is None else next(map(int, value.shape), None)
    return None


def dtype_name(dtype: Any) -> str:
    """The name by which jaxtyping knows a dtype of any library."""
    if isinstance(dtype, np.dtype) and dtype.names:
        return str(dtype)
    scalar_type = getattr(dtype, "type", None)
    return getattr(scalar_type, "__name__", None) or str(dtype).rpartition(".")[2]


def show_array(dtype: Any, shape: Iterable[object]) -> str:
    """As in `f32[2,3]`."""
    name = dtype_name(dtype)
    for word in ("float", "uint", "int", "complex"):
        name = name.replace(word, word[0])
    return f"{name}[{','.join(map(str, shape))}]"


def show(value: Any) -> str:
    """A few words on any value: never a whole tensor, and never a fetch."""
    if layout.is_jagged(value):
        stored = layout.stored_values(value)
        shape: list[object] = [leading_size(value), *stored.shape]
        dim = layout.tagged_dim(value)
        shape[dim : dim + 1] = ["ragged"]
        return show_array(stored.dtype, shape)
    if isinstance(value, torch.Tensor):
        return "a strided nested tensor" if value.is_nested else show_array(value.dtype, value.shape)
    if isinstance(value, np.ndarray):
        return f"numpy {show_array(value.dtype, value.shape)}"
    if is_lazy(value):
        return f"{type(value).__name__} to {show_array(value.dtype, value.shape or ())}"
    if isinstance(value, (list, tuple, set, frozenset, Mapping)):
        if type(value) in (list, tuple, set) and all(isinstance(item, (int, float, str)) for item in value):
            return _BRIEF.repr(value)
        return f"{type(value).__name__} of {len(value.keys() if isinstance(value, Mapping) else value)}"
    if hasattr(value, "__dataclass_fields__"):
        return f"{type(value).__name__}(...)"
    return _BRIEF.repr(value)


def join_path(parent: str, key: object) -> str:
    """The path of `key` inside `parent`: `a.b` for a name, `a[0]` for an index."""
    step = f"[{key}]" if isinstance(key, int) else str(key)
    return f"{parent}.{step}" if parent and step and step[0] != "[" else parent + step


def tensor_view(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """An array of numbers as a tensor that is only to be read. A copy where torch has no such strides."""
    is_viewable = all(stride >= 0 and not stride % array.itemsize for stride in array.strides)
    array = np.require(array, array.dtype.newbyteorder("="), ["A", "E"] if is_viewable else ["C", "A", "E"])
    # torch warns of an array that is read-only, as all from Ray are.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array)))


def object_array(cells: Sequence[Any]) -> np.ndarray[Any, Any]:
    """One cell a row, where `np.array` would turn cells of equal length into another axis."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def as_cells(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """One object a row: where the array has further axes, a list."""
    return object_array(array.tolist())

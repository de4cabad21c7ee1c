"""Structural equality of shared values, which says where they first differ."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.copies import mesh_of
from ..ragged import layout
from . import MAX_DEPTH, dtype_name, is_lazy, show, show_array

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_ATOMS = {type(None), bool, int, float, str}
_PLAIN = {*_ATOMS, list, tuple, dict}


class Difference(NamedTuple):
    """`path` continues the field's own path, as in `.sde_indices[1]`."""

    path: str
    left: object
    right: object


class Text(str):
    """A description that stands in for a value, and prints without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class Parts:
    """An object taken apart: two are equal when their kinds and their named parts are."""

    kind: str
    parts: Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class Elements:
    """A tensor or an array as a description and its elements in order."""

    kind: str
    flat: Any


class TooDeepError(Exception):
    """A shared value nests past MAX_DEPTH."""


def take_apart(value: Any) -> Any:
    """One level of structure: a Parts, an Elements, a list, or the value itself where it is atomic."""
    if isinstance(value, (*SCALARS, Parts, Elements, set, frozenset, range, bytearray)):
        return value
    if layout.is_jagged(value):
        jagged = layout.read(value)
        return Parts(f"jagged at {jagged.dim}", {"lengths": jagged.table.lengths, "values": jagged.values})
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            return Text(f"meta {show(value)}")
        if mesh_of(value) is not None:
            value = value.full_tensor()  # type: ignore[attr-defined]
        return Elements(show(value), (value.to_dense() if value.is_sparse else value).detach().reshape(-1))
    if isinstance(value, np.ndarray):
        return Elements(show(value), value.reshape(-1))
    if is_lazy(value):
        return Text(f"a reference to {show_array(value.dtype, value.shape or ())}")
    if isinstance(value, Mapping):
        return Parts("mapping", dict(value.items()))
    kind = type(value).__qualname__
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Parts(kind, dict(zip(value._fields, value, strict=True)))
    if isinstance(value, Sequence):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return Parts(kind, {name: getattr(value, name, None) for name in names})
    if _has_own_equality(value) or isinstance(value, (type, types.ModuleType)) or inspect.isroutine(value):
        return value
    return Parts(kind, state) if (state := _attributes(value)) else value


def _has_own_equality(value: object) -> bool:
    owner = next(cls for cls in type(value).__mro__ if "__eq__" in vars(cls))
    return owner not in (object, types.SimpleNamespace)


def _attributes(value: object) -> dict[str, Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    state = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    state.update(getattr(value, "__dict__", {}))
    # An enum member is its name; its other attributes lead back to its class.
    return {"name": state["_name_"]} if "_name_" in state and "_value_" in state else state


def plainly_equal(values: Sequence[Any]) -> bool:
    """Whether these are equal numbers, strings or small collections of those. False proves nothing."""
    classes = set(map(type, values))
    if torch.Tensor in classes and len(classes) == 1:
        # Reading a number is cheaper than comparing two tensors.
        is_number = {(v.ndim, v.dtype, v.is_cpu) for v in values} == {(0, values[0].dtype, True)}
        return is_number and len(set(map(torch.Tensor.item, values))) == 1
    items = values
    for _ in range(3):
        if classes <= _ATOMS:
            return values.count(values[0]) == len(values)
        if not classes <= _PLAIN or len(items) > 1000:
            break
        if classes != {list}:
            items = [
                item.values() if type(item) is dict else item for item in items if type(item) not in _ATOMS
            ]
        items = list(itertools.chain.from_iterable(items))
        classes = set(map(type, items))
    return False


def first_difference(left: Any, right: Any) -> Difference | None:
    """Where two values first differ, or None. NaN equals NaN."""
    return _compare(left, right, ())


def _compare(left: Any, right: Any, open_pairs: tuple[tuple[int, int], ...]) -> Difference | None:
    if type(left) in _ATOMS and type(left) is type(right) and left == right:
        return None
    pair = (id(left), id(right))
    if left is right or pair in open_pairs:
        return None
    if len(open_pairs) > MAX_DEPTH:
        raise TooDeepError
    a, b = take_apart(left), take_apart(right)
    if isinstance(a, list) and isinstance(b, list):
        children = [
            (f"[{index}]", x, y) for index, (x, y) in enumerate(zip(a, b, strict=False)) if x is not y
        ]
        if len(a) != len(b):
            return Difference("", Text(f"{len(a)} items"), Text(f"{len(b)} items"))
    elif isinstance(a, Parts) and isinstance(b, Parts) and a.kind == b.kind:
        missing = Text("missing")
        keys = {**a.parts, **b.parts}
        children = [(f".{key}", a.parts.get(key, missing), b.parts.get(key, missing)) for key in keys]
    elif isinstance(a, Elements) and isinstance(b, Elements) and a.kind == b.kind:
        children = _differing_elements(a, b)
    else:
        atomic = not isinstance(a, (list, Parts, Elements)) and not isinstance(b, (list, Parts, Elements))
        return None if atomic and _atoms_equal(a, b) else Difference("", _brief(a), _brief(b))
    for step, x, y in children:
        if found := _compare(x, y, (*open_pairs, pair)):
            return found._replace(path=step + found.path)
    return None


def _differing_elements(a: Elements, b: Elements) -> list[tuple[str, Any, Any]]:
    """The pairs still to compare: every cell of an object array, else the first that differs."""
    x, y = a.flat, b.flat
    if isinstance(x, Text) or isinstance(y, Text):
        return [("", x, y)]
    if isinstance(x, torch.Tensor):
        x, y = comparable(x), comparable(y.to(x.device))
        positions = [] if torch.equal(x, y) else ((x != y) & ((x == x) | (y == y))).nonzero()[:1, 0].tolist()
    elif x.dtype == object:
        return [(f".flat[{index}]", *cells) for index, cells in enumerate(zip(x, y, strict=True))]
    else:
        positions = np.flatnonzero((x != y) & ((x == x) | (y == y)))[:1].tolist()
    scalar = a.kind.endswith("[]")
    return [("" if scalar else f".flat[{i}]", *_as_numbers(x[i], y[i])) for i in positions]


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same numbers in a dtype that has comparisons, and that NumPy has."""
    name = dtype_name(tensor.dtype)
    if name.startswith(("float8", "bfloat")):
        return tensor.float()
    return tensor.to(torch.complex64) if name == "complex32" else tensor


def _as_numbers(x: Any, y: Any) -> tuple[Any, Any]:
    """Python scalars, without the digits that widening adds (0.1 in float32) if they still differ so."""
    x, y = x.item(), y.item()
    if isinstance(x, float):
        short = float(f"{x:.7g}"), float(f"{y:.7g}")
        return short if short[0] != short[1] else (x, y)
    return x, y


def _atoms_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Text) != isinstance(b, Text):
        return False
    try:
        if a == b or (a != a and b != b):
            return True
    except (TypeError, ValueError, RuntimeError):
        pass  # an __eq__ that trips over the arrays it holds
    else:
        if _has_own_equality(a):
            return False
    # What is left has no usable equality (a generator of random numbers, say), but may have equal state.
    with contextlib.suppress(pickle.PickleError, TypeError, AttributeError):
        return type(a) is type(b) and pickle.dumps(a) == pickle.dumps(b)
    return False


def _brief(value: Any) -> object:
    if isinstance(value, (Parts, Elements)):
        return Text(value.kind)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, SCALARS) and not (isinstance(value, (str, bytes)) and len(value) > 60):
        return value
    return Text(show(value))

"""Structural equality of shared values, which says where they first differ."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.copies import mesh_of
from ..ragged import layout
from . import MAX_DEPTH, dtype_name, is_lazy, show, show_array

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_ATOMS = {type(None), bool, int, float, str}
_COLLECTIONS = {list, tuple, dict}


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
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return _array_apart(value)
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
    if code := _code_apart(value):
        return code
    if _has_own_equality(value) or isinstance(value, (type, types.ModuleType)) or inspect.isroutine(value):
        return value
    if isinstance(value, np.random.BitGenerator):
        return Parts(kind, value.state)  # its pickle also says how it was seeded
    attributes = _attributes(value)
    if attributes and not _has_hidden_state(type(value)):
        return Parts(kind, attributes)
    pickled = pickled_apart(value)
    return Parts(kind, {**attributes, **pickled.parts}) if pickled else value


def _array_apart(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        if array.is_meta:
            return Text(f"meta {show(array)}")
        if mesh_of(array) is not None:
            array = array.full_tensor()  # type: ignore[attr-defined]
        if array.is_nested:
            return Parts(show(array), {"rows": array.unbind()})
        numbers = array.dequantize() if array.is_quantized else array.detach()
        return Elements(
            show(array), (numbers if layout.is_dense(numbers) else numbers.to_dense()).reshape(-1)
        )
    if np.ma.is_masked(array):
        return Parts(f"masked {show(array)}", {"mask": array.mask, "unmasked": array.compressed()})
    flat = np.asarray(array).reshape(-1)
    if flat.dtype == object:
        return Parts(show(array), {f"flat[{index}]": cell for index, cell in enumerate(flat)})
    return Elements(show(array), flat)


def _code_apart(value: Any) -> Parts | None:
    """A function is its code and what it has captured, so that it equals its twin in another process."""
    if isinstance(value, functools.partial):
        return Parts("partial", {"func": value.func, "args": value.args, "keywords": value.keywords})
    if isinstance(value, types.CodeType):
        return Parts("code", {"names": value.co_names, "constants": value.co_consts, "bytes": value.co_code})
    if isinstance(value, types.FunctionType):
        closure, scope = [], value.__globals__
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                closure.append(cell.cell_contents)
        # A module's name stands for its globals. A function made by `eval` may have no module.
        used = {} if value.__module__ else {n: scope[n] for n in value.__code__.co_names if n in scope}
        defaults = value.__defaults__, value.__kwdefaults__
        parts = {"closure": closure, "defaults": defaults, "code": value.__code__, "globals": used}
        return Parts(name_of(value), parts)
    owner = getattr(value, "__self__", None) if inspect.isroutine(value) else None
    if owner is None or isinstance(owner, types.ModuleType):
        return None
    name = getattr(value, "__name__", "")
    if getattr(sys.modules.get(type(owner).__module__), "__dict__", {}).get(name) is value:
        return Parts(f"{type(owner).__module__}.{name}", {})  # as `random.random`, which each process seeds
    return Parts(f"method {name}", {"__self__": owner, "__func__": getattr(value, "__func__", None)})


def name_of(value: Any) -> str:
    """The name of a class, function or module. A spawned process has its own name for the script."""
    module = getattr(value, "__module__", None) or ""
    name = getattr(value, "__qualname__", None) or value.__name__
    return f"{module}.{name}".lstrip(".").replace("__mp_main__", "__main__")


def pickled_apart(value: Any) -> Parts | None:
    """What pickle would store for an object, or None if it stores only a name, or refuses."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # classes refuse with whatever error they like
        return None
    if isinstance(reduced, str):
        return None
    state = [
        list(item) if index > 2 and isinstance(item, Iterator) else item for index, item in enumerate(reduced)
    ]
    return Parts(
        type(value).__qualname__,
        dict(zip(("__new__", "args", "state", "items", "pairs"), state, strict=False)),
    )


def _has_own_equality(value: object) -> bool:
    owner = next(cls for cls in type(value).__mro__ if "__eq__" in vars(cls))
    return owner not in (object, types.SimpleNamespace)


def _has_hidden_state(cls: type) -> bool:
    """Whether a base is written in C, as that of `random.Random` is, and so holds more than attributes."""
    bases = [base for base in cls.__mro__ if base not in (object, types.SimpleNamespace)]
    return any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)


def _attributes(value: object) -> dict[str, Any]:
    members = [item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    state.update(getattr(value, "__dict__", {}))
    # An enum member is its name; its other attributes lead back to its class.
    return {"name": state["_name_"]} if "_name_" in state and "_value_" in state else state


def plainly_equal(values: Sequence[Any]) -> bool:
    """Whether these are equal numbers, strings or small collections of those. False proves nothing."""
    if type(values[0]) is torch.Tensor:
        return _are_one_number(values)
    items = values
    for _ in range(2):
        inner: list[Any] = []
        for item in items:
            if type(item) in _COLLECTIONS:
                inner += item.values() if type(item) is dict else item
            elif type(item) not in _ATOMS:
                return False
        if _ATOMS.issuperset(map(type, inner)):
            return values.count(values[0]) == len(values)
        if len(items := inner) > 1000:
            break
    return False


def _are_one_number(values: Sequence[Any]) -> bool:
    """Reading a number is cheaper than comparing two tensors."""
    dtype = values[0].dtype
    are_numbers = all(
        type(v) is torch.Tensor and not v.ndim and v.dtype is dtype and v.is_cpu for v in values
    )
    return are_numbers and len(set(map(torch.Tensor.item, values))) == 1


def first_difference(left: Any, right: Any) -> Difference | None:
    """Where two values first differ, or None. NaN equals NaN."""
    # Breadth first, so that objects which link to each other are met by the shortest way, and opened once.
    queue: collections.deque[tuple[tuple[int, ...], str, Any, Any]] = collections.deque(
        [((), "", left, right)]
    )
    opened = {}  # holding a pair keeps its ids from being reused
    first: Difference | None = None
    first_position: tuple[int, ...] = ()
    while queue:
        position, path, x, y = queue.popleft()
        if x is y or (id(x), id(y)) in opened or (first and position > first_position):
            continue
        if len(position) > MAX_DEPTH:
            raise TooDeepError
        opened[id(x), id(y)] = x, y
        a, b = take_apart(x), take_apart(y)
        if (pairs := _pairs(a, b)) is None:
            if isinstance(a, list) and isinstance(b, list):
                a, b = Text(f"{len(a)} items"), Text(f"{len(b)} items")
            first, first_position = Difference(path, _brief(a), _brief(b)), position
        for index, (step, x, y) in enumerate(pairs or ()):
            if not _are_same(x, y):
                queue.append(((*position, index), path + step, x, y))
    return first


def _are_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) in _ATOMS and type(x) is type(y) and x == y)


def _pairs(a: Any, b: Any) -> list[tuple[str, Any, Any]] | None:
    """The parts that are still to compare, or None where the two differ at this level."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return [(f"[{index}]", x, y) for index, (x, y) in enumerate(zip(a, b, strict=True)) if x is not y]
    if isinstance(a, Parts) and isinstance(b, Parts) and a.kind == b.kind:
        missing, keys = Text("missing"), {**a.parts, **b.parts}
        return [(f".{key}", a.parts.get(key, missing), b.parts.get(key, missing)) for key in keys]
    if isinstance(a, Elements) and isinstance(b, Elements) and a.kind == b.kind:
        return _differing_elements(a, b)
    opened = list, Parts, Elements
    if isinstance(a, opened) or isinstance(b, opened) or isinstance(a, Text) != isinstance(b, Text):
        return None
    try:
        return [] if a == b or (a != a and b != b) else None
    except (TypeError, ValueError, RuntimeError):  # an __eq__ that trips over the arrays it holds
        x, y = pickled_apart(a), pickled_apart(b)
        return _pairs(x, y) if x and y else None


def _differing_elements(a: Elements, b: Elements) -> list[tuple[str, Any, Any]]:
    """The first pair that differs, if any."""
    x, y = a.flat, b.flat
    if isinstance(x, Text) or isinstance(y, Text):
        return [("", x, y)]
    if isinstance(x, torch.Tensor):
        x, y = comparable(x), comparable(y.to(x.device))
        positions = [] if torch.equal(x, y) else ((x != y) & ((x == x) | (y == y))).nonzero()[:1, 0].tolist()
    else:
        positions = np.flatnonzero(_unequal(x, y))[:1].tolist()
    scalar = a.kind.endswith("[]")
    return [("" if scalar else f".flat[{i}]", *_as_numbers(x[i], y[i])) for i in positions]


def _unequal(x: Any, y: Any) -> Any:
    """For each element of two flat arrays. A NaN in one field of a record does not excuse its others."""
    if x.dtype.names:
        return np.any([_unequal(x[name], y[name]) for name in x.dtype.names], axis=0)
    return ((x != y) & ((x == x) | (y == y))).any(axis=tuple(range(1, x.ndim)))


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same numbers in a dtype that has comparisons, and that NumPy has."""
    name = dtype_name(tensor.dtype)
    if name.startswith(("float8", "bfloat")):
        return tensor.float()
    if name.startswith(("bits", "float4")) or re.fullmatch("u?int[1-7]", name):
        return tensor.contiguous().view(torch.uint8)  # torch has no arithmetic for these
    return tensor.to(torch.complex64) if name == "complex32" else tensor


def _as_numbers(x: Any, y: Any) -> tuple[Any, Any]:
    """Python scalars, without the digits that widening adds (0.1 in float32) if they still differ so."""
    x, y = (number.item() if hasattr(number, "item") else number for number in (x, y))
    if isinstance(x, float):
        short = float(f"{x:.7g}"), float(f"{y:.7g}")
        return short if short[0] != short[1] else (x, y)
    return x, y


def _brief(value: Any) -> object:
    if isinstance(value, (Parts, Elements)):
        return Text(value.kind)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, SCALARS) and not (isinstance(value, (str, bytes)) and len(value) > 60):
        return value
    return Text(show(value))

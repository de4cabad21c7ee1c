"""Hash the cells of a list or an object array by value, alike in every process.

As in Python, 1 equals 1.0 and True, and the order of a dict means nothing. NaN equals NaN.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.hashes import Hashes
from ..base.errors import ContractError
from . import MAX_DEPTH, show
from .digests import SNAPSHOT_ERRORS, digest, snapshot
from .equality import SCALARS, Parts, TooDeepError, pickled_apart, take_apart

# A hash, or a function that gives it once the kernels have run.
Pending = int | Callable[[], int]

_NUMBERS = frozenset({bool, int, float})
# Below this, a float64 holds every integer.
_EXACT = 2**53


class _AsList(NamedTuple):
    """An array of numbers that stands for its `tolist()`."""

    array: Any


def hash_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def is_numeric(value: Any) -> bool:
    """Whether this is a NumPy array that torch can read, with nothing masked."""
    return (
        isinstance(value, np.ndarray)
        and value.dtype.char in "?bhilqBHILQefdFD"
        and not np.ma.is_masked(value)
    )


class CellHasher:
    """`hash_array` queues a tensor or an array for a kernel. An object that many cells share is read once."""

    def __init__(self, hash_array: Callable[[Any], Pending]) -> None:
        self._hash_array = hash_array
        # Holding an object keeps its id from being reused.
        self._known: dict[int, tuple[Any, Pending]] = {}

    def hashes(self, cells: Any, path: str) -> Callable[[], Hashes]:
        if is_numeric(cells) and cells.dtype.kind != "c" and cells.ndim > 1:
            cells = list(map(_AsList, np.asarray(cells)))
        elif (numbers := _as_floats(cells)) is not None:
            return lambda: numbers.view(np.uint64)
        elif isinstance(cells, np.ndarray):
            cells = cells.tolist()
        pending = []
        for row, cell in enumerate(cells):
            try:
                pending.append(self._cell(cell))
            except SNAPSHOT_ERRORS as cause:
                reason = (
                    f"it nests more than {MAX_DEPTH} levels deep" if type(cause) is TooDeepError else cause
                )
                problem, fix = (
                    f"row {row} cannot be hashed: {reason}",
                    "leave the field out, or store a key for it",
                )
                raise ContractError(
                    problem, "value", path=path, row=row, found=show(cell), fix=fix
                ) from cause
        return lambda: _ready(pending)

    def _cell(self, cell: Any) -> Pending:
        try:
            return self._hash(cell, 0)
        except TooDeepError:  # or it holds a cycle, which a snapshot can follow
            return hash_of(digest(snapshot(cell)))

    def _hash(self, value: Any, depth: int) -> Pending:
        if isinstance(value, str):
            return hash_of(b"s" + value.encode("utf-8", "surrogatepass"))
        if isinstance(value, (int, float, np.number, np.bool_)):
            return _number_hash(value.item() if isinstance(value, np.generic) else value)
        if value is None:
            return _NONE
        if depth > MAX_DEPTH:
            raise TooDeepError
        if (known := self._known.get(id(value))) is None:
            known = self._known[id(value)] = value, self._opened(value, depth + 1)
        return known[1]

    def _opened(self, value: Any, depth: int) -> Pending:
        if _is_plain_tensor(value) or is_numeric(value):
            return self._hash_array(value)
        if type(value) is _AsList:
            array = value.array
            if array.ndim == 1 and (numbers := _as_floats(array)) is not None:
                return hash_of(b"n" + numbers.tobytes())
            value = array.tolist() if array.ndim == 1 else list(map(_AsList, array))
        parts = Parts("mapping", value) if type(value) is dict else take_apart(value)
        if parts is value and not isinstance(value, (*SCALARS, set, frozenset)):
            parts = pickled_apart(value)  # the pickle itself may differ between equal objects
        if isinstance(parts, list):
            if (numbers := _as_floats(parts)) is not None:
                return hash_of(b"n" + numbers.tobytes())
            return _combined(b"l", [self._hash(item, depth) for item in parts])
        if isinstance(parts, Parts):
            keys = {_key_hash(key): item for key, item in parts.parts.items()}
            items = [hashed for key in sorted(keys) for hashed in (key, self._hash(keys[key], depth))]
            return _combined(b"p" + parts.kind.encode(), items)
        return hash_of(b"b" + value if isinstance(value, bytes) else digest(snapshot(value)))


_NONE = hash_of(b"none")


def _is_plain_tensor(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor or type(value) is torch.nn.Parameter
    return is_tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)


def _as_floats(items: Any) -> Any:
    """Numbers as float64, with one zero and one NaN. None if they are not all numbers that it holds."""
    if isinstance(items, np.ndarray):
        if not (is_numeric(items) and items.dtype.kind != "c"):
            return None
    elif not all(cls in _NUMBERS or _is_real(cls) for cls in set(map(type, items))):
        return None
    try:
        numbers = np.array(items, dtype=np.float64)
    except OverflowError:
        return None
    if (np.abs(numbers) >= _EXACT).any():
        return None
    numbers[np.isnan(numbers)] = np.nan
    numbers += 0.0
    return numbers


def _is_real(cls: type) -> bool:
    return issubclass(cls, (int, float)) or (
        issubclass(cls, np.generic) and np.dtype(cls).char in "?bhilqBHILQefd"
    )


def _number_hash(number: Any) -> int:
    """Where a float64 holds it, the bits that `_as_floats` gives it. No two numbers share those."""
    if isinstance(number, (int, float)) and not abs(number) >= _EXACT:
        return int.from_bytes(struct.pack("<d", number + 0.0 if number == number else np.nan), "little")
    is_whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
    return hash_of((hex(int(number)) if is_whole else repr(number)).encode())


def _key_hash(key: Any) -> int:
    return _name_hash(key) if type(key) is str else hash_of(digest(snapshot(key)))


@functools.lru_cache(maxsize=1024)
def _name_hash(name: str) -> int:
    return hash_of(digest(name))


def _ready(pending: Iterable[Pending]) -> Hashes:
    return np.array([item if isinstance(item, int) else item() for item in pending], np.uint64)


def _combined(kind: bytes, items: list[Pending]) -> Pending:
    def combine() -> int:
        return hash_of(kind + _ready(items).tobytes())

    return functools.cache(combine) if any(map(callable, items)) else combine()

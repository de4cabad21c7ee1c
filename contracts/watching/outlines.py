"""List the fields of any batch, with the type, dtype and shape of each, and none of their values."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..containers import container_for
from ..containers.container import short_key
from ..containers.kinds import kind_of
from ..ragged import layout
from ..values import dtype_name, leading_size

Path = tuple[str, ...]
ARRAYS = ("tensor", "array")
MAX_FIELDS = 512
_MAX_DEPTH = 4
_PLAIN = {bool: "bool", int: "int", float: "float", str: "str", type(None): "None"}


class Outline(NamedTuple):
    """`type` is "tensor", "array", "list", "dict" or "batch" (both hold fields), a plain type, or "object".

    A list's `dtype` is the plain type of its cells. At a ragged axis, `shape` has a digest of the lengths.
    """

    type: str
    dtype: str = ""
    shape: tuple[int | str, ...] = ()


def is_array(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def is_container(value: Any) -> bool:
    """Whether it holds fields by name."""
    container = container_for(type(value))
    return container is not None and not container.is_positional


def fields_of(batch: Any) -> dict[Any, Any]:
    container = container_for(type(batch))
    assert container is not None
    return {short_key(key): value for key, value in container.fields(batch).items()}


def walk(batch: Any, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each field whose key is a string, and after a nested batch its own fields."""
    for key, value in fields_of(batch).items():
        if isinstance(key, str):
            yield (*above, key), value
            if len(above) < _MAX_DEPTH and is_nested_batch(value):
                yield from walk(value, (*above, key))


def is_nested_batch(value: Any) -> bool:
    return kind_of(value).nests and is_batch(value)


def is_batch(value: Any, depth: int = 0) -> bool:
    """Whether it is a container with an array of rows in it. Settings and metrics are not."""
    if depth > _MAX_DEPTH or not is_container(value):
        return False
    fields = fields_of(value).values()
    return any(is_array(field) and field.ndim for field in fields) or any(
        kind_of(field).nests and is_batch(field, depth + 1) for field in fields
    )


def outline(value: Any) -> Outline:
    if layout.is_jagged(value):
        stored, axis = layout.stored_values(value), layout.tagged_dim(value)
        offsets = [tensor.tolist() for tensor in layout.offsets_tensors(value)]
        shape: list[int | str] = [len(offsets[0]) - 1, *stored.shape]
        lengths = np.array(offsets[1] if len(offsets) > 1 else np.diff(offsets[0]), np.int64)
        shape[axis : axis + 1] = [f"{zlib.crc32(lengths.tobytes()):x}"]
        return Outline("tensor", dtype_name(stored.dtype), tuple(shape))
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return Outline("tensor", dtype_name(value.dtype), tuple(value.shape))
    if isinstance(value, np.ndarray):
        return Outline("array", dtype_name(value.dtype), value.shape)
    if type(value) in (list, tuple):
        cells = {_PLAIN.get(cls, "object") for cls in set(map(type, value))}
        return Outline(type(value).__name__, "|".join(sorted(cells)), (len(value),))
    if type(value) in _PLAIN:
        return Outline(_PLAIN[type(value)])
    return Outline(("dict" if type(value) is dict else "batch") if is_nested_batch(value) else "object")


def usual_rows(batch: Any) -> int | None:
    """The container's own count, else the one that most fields have. Arrays outvote lists."""
    container = container_for(type(batch))
    assert container is not None
    if (claimed := container.flatten(batch)[2]) is not None:
        return claimed
    values = [value for _, value in walk(batch)]
    votes = collections.Counter[int | None]()
    for value in values:
        votes[leading_size(value)] += len(values) if is_array(value) else 1
    del votes[None]
    return max(votes, key=votes.__getitem__, default=None)

"""Snapshots of shared values that are small, picklable and compare as the values do."""

from __future__ import annotations

import hashlib
import inspect
import pickle
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import is_spread
from . import MAX_DEPTH
from .equality import SCALARS, Elements, Parts, Text, TooDeepError, comparable, take_apart

# Past these a value is replaced by its digest, and an error can no longer say where inside it differs.
MAX_ITEMS = 256
MAX_BYTES = 2048


def snapshot(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """A copy that holds no tensor, with a digest in place of each large part."""
    if id(value) in ancestors:
        return Text("a cycle")
    if len(ancestors) > MAX_DEPTH:
        raise TooDeepError
    ancestors = (*ancestors, id(value))
    if is_spread(value):  # reading it is a collective, which a rank that has failed would never join
        raise TypeError("each rank holds a share of this DTensor: use .full_tensor()")
    parts = take_apart(value)
    if isinstance(parts, Elements):
        return Elements(parts.kind, _snapshot_elements(parts.flat, ancestors))
    if isinstance(parts, list):
        items = [snapshot(item, ancestors) for item in parts]
        return items if len(items) <= MAX_ITEMS else _digest_of(items)
    if isinstance(parts, Parts):
        named = Parts(parts.kind, {key: snapshot(item, ancestors) for key, item in parts.parts.items()})
        return named if len(named.parts) <= MAX_ITEMS else _digest_of(named)
    if inspect.isroutine(parts) or inspect.isclass(parts):
        captured = [cell.cell_contents for cell in getattr(parts, "__closure__", None) or ()]
        name = f"{parts.__module__}.{parts.__qualname__}"
        return Parts(name, {"closure": snapshot(captured, ancestors)}) if captured else Text(name)
    pickled = pickle.dumps(parts)
    return pickle.loads(pickled) if len(pickled) <= MAX_BYTES else _digest_of(parts)


def _snapshot_elements(flat: Any, ancestors: tuple[int, ...]) -> Any:
    if isinstance(flat, torch.Tensor):
        flat = comparable(flat).numpy(force=True)
    if flat.dtype == object:
        cells = np.fromiter((snapshot(cell, ancestors) for cell in flat), dtype=object, count=len(flat))
        return cells if len(cells) <= MAX_ITEMS else _digest_of(cells)
    return flat.copy() if len(flat) <= MAX_ITEMS else _digest_of(flat)


def _digest_of(value: Any) -> Text:
    return Text(f"digest {digest(value).hex()}")


def digest(value: Any) -> bytes:
    """Sixteen bytes that are the same in every process for equal snapshots."""
    return hashlib.sha256(_canonical(value)).digest()[:16]


def _canonical(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "fc":
            # Adding zero turns -0.0 into 0.0, and NaNs differ in their bits.
            value = np.where(np.isnan(value), value.dtype.type("nan"), value + 0)
        return _canonical(value.tolist()) if value.dtype.kind in "OUST" else bytes(value.tobytes())
    if isinstance(value, (list, tuple)):
        return b"list" + b"".join(map(digest, value))
    if isinstance(value, (set, frozenset)):
        return b"set" + b"".join(sorted(map(digest, value)))
    if isinstance(value, Parts):
        return value.kind.encode() + _canonical(set(map(digest, value.parts.items())))
    if isinstance(value, Elements):
        return value.kind.encode() + digest(value.flat)
    if isinstance(value, SCALARS):
        value = value.item() if isinstance(value, np.generic) else value
        whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
        return ascii(int(value) if whole else value).encode()
    return pickle.dumps(value)

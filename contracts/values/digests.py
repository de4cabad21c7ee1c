"""Snapshots of shared values that are small, picklable and compare as the values do."""

from __future__ import annotations

import hashlib
import inspect
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.copies import is_spread
from . import MAX_DEPTH
from .equality import (
    SCALARS,
    Elements,
    Parts,
    Text,
    TooDeepError,
    comparable,
    name_of,
    pickled_apart,
    take_apart,
)

# Past these a value is replaced by its digest, and an error can no longer say where inside it differs.
MAX_ITEMS = 256
MAX_BYTES = 2048
# A part weighs a quarter more than its own parts, each counted for every link to it. This limit thus bounds
# both the size and the depth of what `digest` and pickle must walk.
_MAX_WEIGHT = 50_000
_NUMBERS = {type(None), bool, int, float}
SNAPSHOT_ERRORS = (TooDeepError, pickle.PickleError, TypeError, AttributeError, RuntimeError)


class _Level(NamedTuple):
    """One object, taken apart. `links` has the id of each part; holding `value` keeps its own id in use."""

    value: Any
    parts: Any
    links: dict[Any, int]

    def holding(self, items: dict[Any, Any]) -> Any:
        if isinstance(self.parts, Parts):
            return Parts(self.parts.kind, items)
        return list(items.values()) if isinstance(self.parts, list) else self.parts


def snapshot(value: Any) -> Any:
    """A copy that holds no tensor, with a digest in place of each part that is large or leads to a cycle."""
    levels, copies = _levels(value)
    weights: dict[int, float] = {}

    def copy_of(key: int) -> Any:
        level = levels[key]
        copy = level.holding({name: copies[link] for name, link in level.links.items()})
        weight = 1 + 1.25 * sum(weights.get(link, 1) for link in level.links.values())
        is_small = len(level.links) <= MAX_ITEMS and weight <= _MAX_WEIGHT
        weights[key] = weight if is_small else 1
        return copy if is_small else _digest_of(copy)

    waiting, count = list(reversed(levels)), -1
    while len(copies) > count:
        count = len(copies)
        for key in waiting:
            if all(map(copies.__contains__, levels[key].links.values())):
                copies[key] = copy_of(key)
        waiting = [key for key in waiting if key not in copies]
    if not waiting:
        return copies[id(value)]
    copies |= _cyclic_digests({key: levels[key] for key in waiting}, copies)
    return copy_of(id(value))


def _levels(value: Any) -> tuple[dict[int, _Level], dict[int, Any]]:
    """Each object that can be reached, once, nearest first. Numbers and short strings are kept apart."""
    levels: dict[int, _Level] = {}
    atoms: dict[int, Any] = {}
    found = {id(value): value}
    for _ in range(MAX_DEPTH + 1):
        nearest, found = found, {}
        for key, item in nearest.items():
            if type(item) in _NUMBERS or (type(item) is str and len(item) <= MAX_ITEMS):
                atoms[key] = item
                continue
            if is_spread(item):  # reading it is a collective, which a rank that has failed would never join
                raise TypeError("each rank holds a share of this DTensor: use .full_tensor()")
            parts = _detached(take_apart(item))
            named = parts.parts if isinstance(parts, Parts) else {}
            named = dict(enumerate(parts)) if isinstance(parts, list) else named
            levels[key] = _Level(item, parts, {name: id(part) for name, part in named.items()})
            found.update({id(part): part for part in named.values()})
        if not (found := {key: item for key, item in found.items() if key not in levels}):
            return levels, atoms
    raise TooDeepError


def _detached(parts: Any) -> Any:
    """A copy of what cannot be taken apart further."""
    if isinstance(parts, (list, Parts)):
        return parts
    if isinstance(parts, Elements):
        flat = (
            comparable(parts.flat).numpy(force=True) if isinstance(parts.flat, torch.Tensor) else parts.flat
        )
        return Elements(parts.kind, flat.copy() if len(flat) <= MAX_ITEMS else _digest_of(flat))
    if inspect.isroutine(parts) or inspect.isclass(parts) or inspect.ismodule(parts):
        return Text(name_of(parts))
    pickled = pickle.dumps(parts)
    if len(pickled) <= MAX_BYTES:
        return pickle.loads(pickled)
    # The pickles of equal objects may differ: they hold the addresses of tensors, and sets in any order.
    return (not isinstance(parts, (*SCALARS, set, frozenset)) and pickled_apart(parts)) or _digest_of(parts)


def _cyclic_digests(levels: dict[int, _Level], copies: dict[int, Any]) -> dict[int, Text]:
    """Each round folds in the objects one link further off. The order of meeting them plays no part."""
    own, links = {}, {}
    for key, level in levels.items():
        own[key] = digest(level.holding({name: copies.get(link) for name, link in level.links.items()}))
        links[key] = [level.links[name] for name in sorted(level.links, key=digest)]
    digests = own
    for _ in range(MAX_DEPTH):
        digests = {key: _hashed(own[key] + b"".join(digests.get(k, b"-") for k in links[key])) for key in own}
    return {key: _digest_of(value) for key, value in digests.items()}


def _digest_of(value: Any) -> Text:
    return Text(f"digest {digest(value).hex()}")


def digest(value: Any) -> bytes:
    """Sixteen bytes that are the same in every process for equal snapshots."""
    return _hashed(_canonical(value))


def _hashed(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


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

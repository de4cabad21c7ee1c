"""The stored state of a sampler, and the checks that keep a damaged one out."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.sum_tree import Vector, on_host
from ..base.errors import ContractError
from .arguments import integer, real

VERSION = 1
_FORMAT = "batchpact.PrioritizedSampler"
_COUNTER_MAX = (1 << 62) - 1


class SamplerState(NamedTuple):
    capacity: int
    alpha: float
    max_priority: float
    seed: int
    draws: int
    added: int
    stale_updates: int
    largest_priority: float
    masses: Tensor  # of the filled slots, on the CPU
    last_indices: Tensor


def host_copy(vector: Vector) -> Tensor:
    """By NumPy: torch copies a large tensor in its thread pool, which hangs in a forked process."""
    return torch.from_numpy(on_host(vector).copy())


def _checksum(state: SamplerState) -> int:
    *scalars, masses, last_indices = state
    checksum = zlib.crc32(struct.pack("<QddQQQQd", *scalars))
    for tensor in (masses, last_indices):
        checksum = zlib.crc32(np.ascontiguousarray(tensor.numpy(), dtype="<i8").data, checksum)
    return checksum


def pack(state: SamplerState) -> dict[str, Any]:
    return {"format": _FORMAT, "version": VERSION, **state._asdict(), "checksum": _checksum(state)}


def check_header(stored: object, format: str, keys: Sequence[Collection[str]], path: str = "state") -> None:
    """Raise unless `stored` is a state of this format. `keys` has the other keys of each version, from 1."""
    found = stored.get("format") if isinstance(stored, Mapping) else None
    if not isinstance(stored, Mapping) or not isinstance(found, str) or found != format:
        found = found if isinstance(found, str) else type(stored).__name__
        raise ContractError("is not a state of this class", "state", path=path, expected=format, found=found)
    version = stored.get("version")
    if type(version) is not int or not 1 <= version <= len(keys):
        raise ContractError(
            "has an unknown version",
            "state",
            path=f"{path}.version",
            expected=len(keys),
            found=repr(version),
            fix="load it with a release of batchpact at least as new as the one that saved it",
        )
    wanted = {"format", "version", *keys[version - 1]}
    for problem, names in (("lacks", wanted - set(stored)), ("has unknown", set(stored) - wanted)):
        if names:
            raise ContractError(
                f"is damaged: it {problem} {', '.join(sorted(map(repr, names)))}", "state", path=path
            )


def _damaged(name: str, expected: str, found: object) -> ContractError:
    return ContractError("is damaged", "state", path=f"state.{name}", expected=expected, found=found)


def _vector(stored: Mapping[str, Any], name: str, high: int) -> Tensor:
    value = stored[name]
    if not (isinstance(value, Tensor) and value.dtype == torch.int64 and value.ndim == 1):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
        raise _damaged(name, "a vector of torch.int64", str(found))
    array = value.numpy(force=True).copy()
    if len(array) and not 0 <= array.min() <= array.max() <= high:
        raise _damaged(name, f"0 to {high}", f"{array.min()} to {array.max()}")
    return torch.from_numpy(array)


def unpack(
    stored: Mapping[str, Any], settings: Mapping[str, Any], *, limit: float, max_mass: int
) -> SamplerState:
    """Check a stored state against the `settings` of the sampler that is to take it."""
    check_header(stored, _FORMAT, [[*SamplerState._fields, "checksum"]])
    require_settings(stored, settings, "state")
    added = integer("state.added", stored["added"], 0, _COUNTER_MAX)
    filled = min(added, stored["capacity"])
    state = SamplerState(
        **settings,
        seed=integer("state.seed", stored["seed"], 0, (1 << 64) - 1),
        draws=integer("state.draws", stored["draws"], 0, _COUNTER_MAX),
        added=added,
        stale_updates=integer("state.stale_updates", stored["stale_updates"], 0, _COUNTER_MAX),
        largest_priority=real("state.largest_priority", stored["largest_priority"], 0, limit),
        masses=_vector(stored, "masses", max_mass),
        last_indices=_vector(stored, "last_indices", filled - 1),
    )
    if len(state.masses) != filled:
        raise _damaged("masses", f"{filled} entries", len(state.masses))
    require_unchanged(stored, _checksum(state))
    return state


def require_settings(stored: Mapping[str, Any], settings: Mapping[str, Any], path: str) -> None:
    for name, own in settings.items():
        if type(stored[name]) is not type(own) or stored[name] != own:
            raise ContractError(
                "was saved by a sampler with another setting",
                "state",
                path=f"{path}.{name}",
                expected=own,
                found=stored[name],
                fix=f"construct this one with the same {name}"
                + ", summed over its ranks if it has any" * (name == "capacity"),
            )


def require_unchanged(stored: Mapping[str, Any], checksum: int) -> None:
    if type(stored["checksum"]) is not int or stored["checksum"] != checksum:
        raise ContractError("is damaged: it has changed since it was saved", "state", path="state.checksum")

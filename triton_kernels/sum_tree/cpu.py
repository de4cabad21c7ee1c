"""Run `loops` on a tree in main memory: as plain Python at first, and compiled once that pays."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..backend import forced_backend
from . import arithmetic, loops, reference
from .tree import FAN_OUT, Drawn, Longs, SumTree, Vector, Written, as_bits, on_host

# Plain Python gets through this many entries in about the time it takes to load numba and its cache.
PLAIN_ENTRIES = 1 << 14

_SIGNATURES: dict[Callable[..., Any], str] = {
    loops.sample: f"void({'int64[::1], ' * 4} float32[::1], int64[::1], {'int64, ' * 6})",
    loops.shuffle_keys: "void(int64[::1], int64, int64, int64)",
    loops.write: f"UniTuple(int64, 3)({'int64[::1], ' * 7} {'int64, ' * 7})",
}
_EMPTY = np.empty(0, dtype=np.int64)
_plain_entries_left = PLAIN_ENTRIES
_compiled: dict[Callable[..., Any], Callable[..., Any] | None] = {}


def _compile(loop: Callable[..., Any]) -> None:
    try:
        from numba.extending import register_jitable

        from ..numba_cache import compile_loop
    except ImportError as error:  # numba refuses a NumPy newer than itself
        if forced_backend() == "cpu":
            raise
        warnings.warn(f"numba does not load, so batchpact samples with torch: {error}", stacklevel=2)
        _compiled.update(dict.fromkeys(_SIGNATURES))
        return

    for helper in () if _compiled else vars(arithmetic).values():
        if isinstance(helper, types.FunctionType):
            register_jitable(helper)
    _compiled[loop] = compile_loop(loop, _SIGNATURES[loop])


def _choose(loop: Callable[..., Any], entries: int) -> Callable[..., Any] | None:
    global _plain_entries_left  # noqa: PLW0603
    if loop not in _compiled:
        _plain_entries_left -= entries
        if _plain_entries_left >= 0 and forced_backend() != "cpu":
            return loop
        _compile(loop)
    return _compiled[loop]


def shuffle_keys(count: int, draw: int, key0: int, key1: int) -> Longs:
    if (loop := _choose(loops.shuffle_keys, count)) is None:
        return reference.shuffle_keys(count, draw, key0, key1)
    loop(keys := np.empty(count, np.int64), draw, key0, key1)
    return keys


def sample(
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int, order: Longs | None
) -> Drawn:
    if (loop := _choose(loops.sample, count)) is None:
        return reference.sample(tree, count, beta, added, draw, key0, key1, order)
    slots, weights, stamps = np.empty(count, np.int64), np.empty(count, np.float32), np.empty(count, np.int64)
    loop(*tree.arrays, slots, weights, stamps, tree.capacity, beta, added, draw, key0, key1)
    if order is not None:
        slots, weights, stamps = slots[order], weights[order], stamps[order]
    return torch.from_numpy(slots.copy()), torch.from_numpy(weights), torch.from_numpy(stamps), slots


def write(
    tree: SumTree, slots: Vector, priorities: Vector, stamps: Vector | None, added: int, mass: int
) -> Written | None:
    if (loop := _choose(loops.write, len(slots))) is None:
        return reference.write(tree, slots, priorities, stamps, added, mass)
    stale, largest, change = loop(
        *tree.arrays,
        _EMPTY if tree.maxima is None else tree.maxima,
        on_host(slots),
        on_host(as_bits(priorities)),
        _EMPTY if stamps is None else on_host(stamps),
        *(tree.capacity, added, tree.limit, tree.log_limit, tree.alpha, tree.mass_bits, mass),
    )
    return None if stale < 0 else Written(stale, int(largest), int(change))


def largest_mass(tree: SumTree) -> int:
    """From a second tree, of maxima. The first call builds it, and `write` then keeps it up."""
    if (maxima := tree.maxima) is None:
        *starts, first_leaf = tree.level_starts
        maxima, children = np.zeros(first_leaf, np.int64), on_host(tree.nodes)[first_leaf:]
        for level in reversed(np.split(maxima, starts[1:])):
            level[: len(children) // FAN_OUT] = children.reshape(-1, FAN_OUT).max(axis=1)
            children = level
        tree.maxima = maxima
    return int(maxima[0])

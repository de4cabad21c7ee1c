"""Run `loops` on a tree in main memory: as plain Python at first, and compiled once that pays."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import forced_backend
from . import arithmetic, loops, reference
from .tree import SumTree, Written

# Plain Python gets through this many entries in about the time it takes to load numba and its cache.
PLAIN_ENTRIES = 1 << 14

_SIGNATURES: dict[Callable[..., Any], str] = {
    loops.sample: f"void({'int64[::1], ' * 4} float32[::1], int64[::1], {'int64, ' * 6})",
    loops.write: f"UniTuple(int64, 3)({'int64[::1], ' * 6} {'int64, ' * 6})",
}
_NO_STAMPS = np.empty(0, dtype=np.int64)
_plain_entries_left = PLAIN_ENTRIES
_compiled: dict[Callable[..., Any], Callable[..., Any] | None] = {}


def _compile() -> None:
    try:
        from numba.extending import register_jitable

        from ..numba_cache import compile_loop
    except ImportError as error:  # numba refuses a NumPy newer than itself
        if forced_backend() == "cpu":
            raise
        warnings.warn(f"numba does not load, so batchpact samples with torch: {error}", stacklevel=2)
        _compiled.update(dict.fromkeys(_SIGNATURES))
        return

    for helper in vars(arithmetic).values():
        if isinstance(helper, types.FunctionType):
            register_jitable(helper)
    for loop, signature in _SIGNATURES.items():
        _compiled[loop] = compile_loop(loop, signature)


def _choose(loop: Callable[..., Any], entries: int) -> Callable[..., Any] | None:
    global _plain_entries_left  # noqa: PLW0603
    if loop not in _compiled:
        _plain_entries_left -= entries
        if _plain_entries_left >= 0 and forced_backend() != "cpu":
            return loop
        _compile()
    return _compiled[loop]


def sample(
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int
) -> tuple[Tensor, Tensor, Tensor]:
    if (loop := _choose(loops.sample, count)) is None:
        return reference.sample(tree, count, beta, added, draw, key0, key1)
    slots, weights, stamps = np.empty(count, np.int64), np.empty(count, np.float32), np.empty(count, np.int64)
    loop(*tree.arrays, slots, weights, stamps, tree.capacity, beta, added, draw, key0, key1)
    return torch.from_numpy(slots), torch.from_numpy(weights), torch.from_numpy(stamps)


def write(
    tree: SumTree, slots: Tensor, priorities: Tensor, stamps: Tensor | None, added: int
) -> Written | None:
    if (loop := _choose(loops.write, slots.numel())) is None:
        return reference.write(tree, slots, priorities, stamps, added)
    entries = (slots.numpy(), priorities.numpy(), _NO_STAMPS if stamps is None else stamps.numpy())
    stale, largest, change = loop(
        *tree.arrays, *entries, tree.capacity, added, tree.limit, tree.log_limit, tree.alpha, tree.mass_bits
    )
    return None if stale < 0 else Written(stale, int(largest), int(change))

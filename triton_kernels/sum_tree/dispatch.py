"""Hand each call to the backend of the tree's device."""

from __future__ import annotations

import functools
import importlib
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ..backend import Backend, choose_backend
from . import arithmetic, reference
from .arithmetic import LOW_32
from .tree import Drawn, Longs, SumTree, Vector, Written, fixed_point, on_host


class _Implementation(Protocol):
    def shuffle_keys(self, count: int, draw: int, key0: int, key1: int) -> Longs: ...

    def sample(
        self,
        tree: SumTree,
        count: int,
        beta: int,
        added: int,
        draw: int,
        key0: int,
        key1: int,
        order: Longs | None,
    ) -> Drawn: ...

    def write(
        self, tree: SumTree, slots: Vector, priorities: Vector, stamps: Vector | None, added: int, mass: int
    ) -> Written | None: ...

    def largest_mass(self, tree: SumTree) -> int: ...


@functools.cache
def _implementation(backend: Backend) -> _Implementation:
    module = {"triton": ".kernels", "cpu": ".cpu", "torch": ".reference"}[backend]
    return cast(_Implementation, importlib.import_module(module, __package__))


def _shuffled(tree: SumTree, count: int, seed: int, draw: int) -> Longs:
    """The strata of a draw, in a random order."""
    keys = _implementation(choose_backend(tree.device)).shuffle_keys(count, draw, seed & LOW_32, seed >> 32)
    return keys.argsort(kind="stable")


def sample(
    tree: SumTree, count: int, beta: float, *, added: int, seed: int, draw: int, shuffle: bool = False
) -> Drawn:
    """A stratified draw. `count` and the tree's total must be positive."""
    order = _shuffled(tree, count, seed, draw) if shuffle else None
    implementation = _implementation(choose_backend(tree.device))
    return implementation.sample(
        tree, count, fixed_point(beta), added, draw, seed & LOW_32, seed >> 32, order
    )


def write(
    tree: SumTree, slots: Vector, priorities: Vector, stamps: Vector | None, *, added: int, mass: int = 0
) -> Written | None:
    """Set priorities in a ring that has taken `added` rows, or return None and set none if any is invalid.

    The vectors have one positive length. With a `mass`, every slot gets that, whatever its priority.
    """
    implementation = _implementation(choose_backend(tree.device))
    total, tree.known_total = tree.total, None
    written = implementation.write(tree, slots, priorities, stamps, added, mass)
    tree.known_total = total + (written.change if written else 0)
    return written


def largest_mass(tree: SumTree) -> int:
    return _implementation(choose_backend(tree.device)).largest_mass(tree)


# `sample` in three steps, for a tree whose shards are in different processes.


def points(tree: SumTree, total: int, count: int, *, seed: int, draw: int, shuffle: bool) -> Longs:
    """Where each entry of a draw falls in `[0, total)`."""
    strata = _shuffled(tree, count, seed, draw) if shuffle else np.arange(count, dtype=np.int64)
    offsets = arithmetic.random_below(total, strata, draw, seed & LOW_32, seed >> 32)
    return cast(Longs, arithmetic.target(strata, offsets, count, *divmod(total, count)))


def owners(tree: SumTree, points: Longs) -> tuple[Longs, Longs]:
    """The slot that owns each point of this tree's total, and its mass."""
    slots = reference.owners(tree, tree.on_device(points))
    return on_host(slots), on_host(tree.leaves[slots])


def weights(masses: Longs, least: int, beta: float) -> NDArray[np.float32]:
    """The weights of these masses, in a draw whose least mass is `least`."""
    bits = np.append(masses, least).astype(np.float32).view(np.int32).astype(np.int64)
    found: Longs = arithmetic.weight(arithmetic.lookup_table(), bits[:-1], bits[-1], fixed_point(beta))
    return found.astype(np.int32).view(np.float32)

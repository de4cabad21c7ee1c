"""Hand each call to the backend of the tree's device."""

from __future__ import annotations

import functools
import importlib
from typing import Protocol, cast

from torch import Tensor

from ..backend import Backend, choose_backend
from .arithmetic import LOW_32
from .tree import SumTree, Written, fixed_point


class _Implementation(Protocol):
    def sample(
        self, tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def write(
        self, tree: SumTree, slots: Tensor, priorities: Tensor, stamps: Tensor | None, added: int
    ) -> Written | None: ...


@functools.cache
def _implementation(backend: Backend) -> _Implementation:
    module = {"triton": ".kernels", "cpu": ".cpu", "torch": ".reference"}[backend]
    return cast(_Implementation, importlib.import_module(module, __package__))


def sample(
    tree: SumTree, count: int, beta: float, *, added: int, seed: int, draw: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The slots, weights and stamps of a stratified draw. `count` and the tree's total must be positive."""
    implementation = _implementation(choose_backend(tree.device))
    return implementation.sample(tree, count, fixed_point(beta), added, draw, seed & LOW_32, seed >> 32)


def write(
    tree: SumTree, slots: Tensor, priorities: Tensor, stamps: Tensor | None, *, added: int
) -> Written | None:
    """Set priorities in a ring that has taken `added` rows, or return None and set none if any is invalid.

    The tensors are contiguous int64 of one positive length, on the tree's device. The priorities are the
    bits of float64s.
    """
    implementation = _implementation(choose_backend(tree.device))
    total, tree.known_total = tree.total, None
    written = implementation.write(tree, slots, priorities, stamps, added)
    tree.known_total = total + (written.change if written else 0)
    return written

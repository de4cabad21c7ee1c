"""The state of one check in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..base.errors import check_all
from ..base.offsets import prefetch
from ..hints.scope import Scope


class Run:
    """Work that needs offsets waits here, so that one transfer from the device serves it all."""

    def __init__(self, outermost: Scope) -> None:
        self.scopes = [outermost]
        self.offsets: list[torch.Tensor] = []
        self.waiting: list[Callable[[], None]] = []

    def defer(self, offsets: Iterable[torch.Tensor], work: Callable[[], None]) -> None:
        self.offsets += offsets
        self.waiting.append(work)

    def flush(self) -> None:
        if self.waiting:
            offsets, waiting, self.offsets, self.waiting = self.offsets, self.waiting, [], []
            with prefetch(offsets):
                check_all(lambda work: work(), waiting)

    def finish(self) -> None:
        self.flush()
        for scope in self.scopes:
            scope.solve()
        for scope in self.scopes:
            scope.finish()


class Context(NamedTuple):
    """Where a value sits."""

    run: Run
    scope: Scope
    # The names that a batch here shares with `scope`: none for a result, or inside a list.
    linkable: frozenset[str] = frozenset()
    # Inside a batch a lazy reference may stand for a tensor, and an unmarked record may be one row's cell.
    in_batch: bool = False
    # Whether the tree of an enclosing batch reaches here, and so checks the rows and markers.
    in_tree: bool = False
    depth: int = 0

    def inside(self, *, is_mapping: bool = False) -> Context:
        """The context of a collection's items. The tree opens mappings, but not lists."""
        in_tree = self.in_tree and is_mapping
        return Context(self.run, self.scope, frozenset(), self.in_batch, in_tree, self.depth + 1)

"""The state of one check in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..hints.scope import Scope
from ..offsets import prefetch


class Run:
    """Work that needs offsets waits here until the end, so that one transfer from the device serves it all."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.offsets: list[torch.Tensor] = []
        self.waiting: list[Callable[[], None]] = []

    def defer(self, offsets: Iterable[torch.Tensor], work: Callable[[], None]) -> None:
        self.offsets += offsets
        self.waiting.append(work)

    def flush(self) -> None:
        if self.waiting:
            offsets, waiting, self.offsets, self.waiting = self.offsets, self.waiting, [], []
            with prefetch(offsets):
                for work in waiting:
                    work()

    def finish(self) -> None:
        self.flush()
        for scope in self.scopes:
            scope.finish()


class Context(NamedTuple):
    """Where a value sits."""

    run: Run
    scope: Scope
    # The names that a batch here shares with `scope`: none for a result, or inside a list.
    linkable: frozenset[str] = frozenset()
    # Inside a batch whose row counts and markers are checked as a whole.
    in_batch: bool = False
    depth: int = 0

    def inside(self) -> Context:
        """The context of a collection's items."""
        return Context(self.run, self.scope, frozenset(), self.in_batch, self.depth + 1)

"""The state of one check in progress."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..base.errors import check_all
from ..base.offsets import prefetch
from ..hints.scope import Scope
from ..judging.claim import Claim
from ..judging.docket import Tallies, judge_merged, judging
from ..judging.subjects import Frame

_ITEMS = re.compile(r"(\[\d+\])+$")


class Run:
    """Value rules and work that needs offsets wait here, so that one transfer serves them all."""

    def __init__(self, outermost: Scope) -> None:
        self.scopes = [outermost]
        self.offsets: list[torch.Tensor] = []
        self.waiting: list[Callable[[], None]] = []
        # What makes the claims of a value that has rules, with its path, or with None for a tree.
        self.ruled: list[tuple[str | None, Callable[[Run], list[Claim]]]] = []
        # The paths whose rules a tree has seen to, which knows more of how they lie.
        self.covered: set[str] = set()
        self.frames: dict[Scope, Frame] = {}

    def defer(self, offsets: Iterable[torch.Tensor], work: Callable[[], None]) -> None:
        self.offsets += offsets
        self.waiting.append(work)

    def flush(self) -> None:
        if self.waiting:
            offsets, waiting, self.offsets, self.waiting = self.offsets, self.waiting, [], []
            with prefetch(offsets):
                check_all(lambda work: work(), waiting)

    def finish(self) -> None:
        if self.ruled:
            self.judge(self.claims(), self._finish_shapes)
        else:
            self._finish_shapes()

    def claims(self, start: int = 0) -> list[Claim]:
        return [
            claim
            for path, make in self.ruled[start:]
            if path is None or not (path in self.covered or _ITEMS.sub("", path) in self.covered)
            for claim in make(self)
        ]

    def judge(self, claims: list[Claim], checks: Callable[[], None]) -> None:
        """Run `checks`, with the same wait for the device as the claims have."""
        tallies: Tallies = {}

        def judge_rows() -> None:
            with judging(claims, self.offsets, tallies):
                checks()

        # In warn mode, a fault in one field's rows must not hide another's broken groups.
        steps: list[Callable[[], None]] = [judge_rows, lambda: judge_merged(tallies)]
        check_all(lambda step: step(), steps)

    def _finish_shapes(self) -> None:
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

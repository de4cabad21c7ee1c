"""The state of one check in progress."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..base.errors import ContractError, check_all, faults_of
from ..base.offsets import prefetch
from ..batch.claims import rules_known
from ..batch.node import Node
from ..hints.scope import Scope
from ..judging.claim import Claim
from ..judging.docket import judging
from ..judging.subjects import Frame
from ..markers.value_rules import ValueRule

_ITEMS = re.compile(r"(\[\d+\])+$")


class Run:
    """Value rules and work that needs offsets wait here, so that one transfer serves them all."""

    def __init__(self, outermost: Scope) -> None:
        self.scopes = [outermost]
        self.offsets: list[torch.Tensor] = []
        self.waiting: list[Callable[[], None]] = []
        # What makes the claims of a value that has rules, with its path, and its tree if it is a batch.
        self.ruled: list[tuple[str, Node | None, Callable[[Run], list[Claim]]]] = []
        # The `rules_known` of all trees, once that is asked.
        self.covered: set[tuple[str, ValueRule | type]] | None = None
        # The rules on a list's items that are judged on the whole list, with its path.
        self.lifted: set[tuple[str, ValueRule]] = set()
        self.frames: dict[Scope, Frame] = {}
        # Where checks have failed so far. In warn mode the run goes on, with the rules that read none of it.
        self.unsound: list[str] = []

    def defer(self, offsets: Iterable[torch.Tensor], work: Callable[[], None]) -> None:
        self.offsets += offsets
        self.waiting.append(work)

    def flush(self) -> None:
        if self.waiting:
            offsets, waiting, self.offsets, self.waiting = self.offsets, self.waiting, [], []
            with prefetch(offsets) if offsets else contextlib.nullcontext():
                check_all(lambda work: work(), waiting)

    def finish(self) -> None:
        if self.ruled:
            self.judge(self.claims(), self._finish_shapes)
        else:
            self._finish_shapes()

    def note(self, error: ContractError) -> None:
        self.unsound += [fault.path for fault in faults_of(error)]

    def claims(self, start: int = 0) -> list[Claim]:
        claims: list[Claim] = []
        self.covered, self.lifted = None, set()
        for _, _, make in self.ruled[start:]:
            claims += make(self)
        return claims

    def is_left_to_a_tree(self, path: str, rule: ValueRule) -> bool:
        """A tree's claims take the place of its fields' own, since it knows more of how they lie."""
        if self.covered is None:
            self.covered = set().union(*(rules_known(root, outer) for outer, root, _ in self.ruled if root))
        return bool(self.covered) and not self.covered.isdisjoint(
            itertools.product((path, _ITEMS.sub("", path)), (rule, type(rule)))
        )

    def is_left_to_a_list(self, path: str, rule: ValueRule) -> bool:
        return any((path[:end], rule) in self.lifted for end, char in enumerate(path) if char == "[")

    def judge(self, claims: list[Claim], checks: Callable[[], None]) -> None:
        """Run `checks`, with the same wait for the device as the claims have."""
        with judging(claims, self.offsets, {}, is_whole=True, earlier=self.unsound):
            checks()

    def _finish_shapes(self) -> None:
        self.flush()
        unsolved = [scope for scope in self.scopes if scope.expressions]
        for scope in unsolved:
            scope.solve()
        for scope in unsolved:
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

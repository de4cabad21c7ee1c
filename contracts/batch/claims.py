"""The claims that a tree's value rules make, shard by shard."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from ..base.errors import ContractError
from ..hints.scope import Array, Scope
from ..judging import claim_for
from ..judging.claim import Claim
from ..judging.subjects import Frame, Subject, is_absent
from ..ragged import layout
from ..values import join_path
from .node import Node


class ShardFrame(Frame):
    """One shard of one node. `path` goes before the paths of its fields."""

    def __init__(self, node: Node, shard: int, path: str, parent: Frame | None) -> None:
        self.node, self.index = node, shard
        given = node.given if node.recipe.forms else {}
        values = {
            name: (given.get(part.index) or node.values[part.index])[shard]
            for name, part in node.recipe.by_name.items()
        }
        super().__init__(node.batches[shard], values, node.recipe.layouts, path, parent)
        self.shard = parent.shard if parent else shard

    def path_of(self, name: Any) -> str:
        part = self.node.recipe.by_name.get(name)
        return join_path(self.path, part.path if part else join_path(self.node.path, name))

    def find_inside(self, name: str, rest: str) -> Subject | None:
        node = self.node.nested.get(self.node.recipe.by_name[name].index)
        return ShardFrame(node, self.index, self.path, self).find_here(rest) if node else None

    def rows(self) -> int | None:
        counted = getattr(self.node, "rows", None)
        return None if counted is None else int(counted[self.index])

    def own_size(self, name: str) -> Any:
        if name in self._scope.bound:
            return self._scope.bound[name].size
        return self.rows() if name in self.node.recipe.row_names else None

    @functools.cached_property
    def _scope(self) -> Scope:
        annotated = self.node.recipe.annotated
        scope = Scope(frozenset(name for _, spec in annotated for name in spec.names), {})
        # A shape that does not match is reported by the check of annotations, and before any rule.
        with contextlib.suppress(ContractError):
            for column, spec in annotated:
                if layout.is_jagged(value := self.values[column.field.key]):
                    dtype, shape = layout.stored_values(value).dtype, layout.inspect_shape(value)
                    scope.match(Array(spec, dtype, shape, column.path))
                elif getattr(value, "shape", None) is not None and not getattr(value, "is_nested", False):
                    scope.match(Array(spec, value.dtype, value.shape, column.path))
            scope.solve()
        return scope


def claims_of(root: Node, path: str = "", outer: Frame | None = None) -> list[Claim]:
    claims: list[Claim] = []
    for shard in range(len(root.batches)):
        _add_claims(ShardFrame(root, shard, path, outer), claims)
    return claims


def _add_claims(frame: ShardFrame, claims: list[Claim]) -> None:
    for key, rules in frame.node.recipe.ruled:
        if not is_absent(frame.values[key]):
            for rule in rules:
                claims.append(claim_for(rule, frame.own(key), frame))
    for node in frame.node.nested.values():
        if node.has_rules():
            _add_claims(ShardFrame(node, frame.index, frame.path, frame), claims)

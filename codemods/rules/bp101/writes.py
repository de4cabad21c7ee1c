"""Every way of spelling the write."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.scope import Scope
from ...analysis.syntax import callee, receiver, string

TAG = "_ragged_idx"


class Write(NamedTuple):
    """`node` writes the tag of `tensor`. `dim` is the value written, where there is an expression for it."""

    node: ast.expr
    tensor: ast.expr
    dim: ast.expr | None


def writes(scope: Scope) -> Iterator[Write]:
    for attribute in scope.all(ast.Attribute):
        if attribute.attr == TAG and isinstance(attribute.ctx, ast.Store):
            statement = scope.parent[attribute]
            if not (isinstance(statement, ast.AnnAssign) and statement.value is None):
                yield Write(attribute, attribute.value, _assigned(scope, attribute))
    for item in scope.all(ast.Subscript):
        stored = isinstance(item.ctx, ast.Store) and _is_tag(scope, item.slice)
        if stored and (tensor := _owner(scope, item.value)):
            yield Write(item, tensor, _assigned(scope, item))
    for call in scope.all(ast.Call):
        if call.args or call.keywords:
            yield from _written_by(scope, call)
    for merge in scope.all(ast.AugAssign):
        if tensor := _owner(scope, merge.target):
            yield from (Write(merge.target, tensor, None) for _ in _tag_values(scope, merge.value))


def _written_by(scope: Scope, call: ast.Call) -> Iterator[Write]:
    name, holder, given = callee(call), receiver(call), call.args
    if len(given) == 3 and _is_tag(scope, given[1]):
        name = scope.dotted(call.func).rpartition(".")[2] or name
    if name in ("setattr", "__setattr__"):
        if len(given) == 3 and _is_tag(scope, given[1]):
            yield Write(call, given[0], given[2])
        elif holder and len(given) == 2 and _is_tag(scope, given[0]):
            yield Write(call, holder, given[1])
    elif name in ("__setitem__", "setdefault", "update") and holder and (tensor := _owner(scope, holder)):
        if name in ("__setitem__", "setdefault") and len(given) == 2 and _is_tag(scope, given[0]):
            yield Write(call, tensor, given[1] if name == "__setitem__" else None)
        elif name == "update":
            only = len(given) + len(call.keywords) == 1 and all(
                len(getattr(g, "keys", ())) == 1 for g in given
            )
            for each in (call, *given):
                yield from (Write(call, tensor, dim if only else None) for dim in _tag_values(scope, each))


def _tag_values(scope: Scope, node: ast.expr) -> list[ast.expr]:
    node = scope.resolve(node)
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [value for key, value in pairs if key and _is_tag(scope, key)]
    return [each.value for each in node.keywords if each.arg == TAG] if isinstance(node, ast.Call) else []


def _is_tag(scope: Scope, node: ast.expr) -> bool:
    return string(scope.resolve(node)) == TAG


def _owner(scope: Scope, node: ast.expr) -> ast.expr | None:
    """`x` for `x.__dict__` and `vars(x)`."""
    node = scope.resolve(node)
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return node.value
    return node.args[0] if isinstance(node, ast.Call) and callee(node) == "vars" and node.args else None


def _assigned(scope: Scope, target: ast.expr) -> ast.expr | None:
    above = scope.parent[target]
    if isinstance(above, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return above.value
    if isinstance(above, ast.Tuple | ast.List):
        whole = _assigned(scope, above)
        if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(above.elts):
            starred = any(isinstance(each, ast.Starred) for each in (*whole.elts, *above.elts))
            return None if starred else whole.elts[above.elts.index(target)]
    return None

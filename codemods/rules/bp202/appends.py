"""The ways of adding one entry to a column."""

from __future__ import annotations

import ast
from typing import NamedTuple

from ...analysis.scope import Scope
from ...analysis.syntax import (
    callee,
    receiver,
    text,
)


class Append(NamedTuple):
    """`columns[key].append(value)` or its like, in a loop over rows."""

    call: ast.Call | ast.AugAssign
    columns: ast.Name
    key: ast.expr
    value: ast.expr


def as_append(node: ast.Call | ast.AugAssign) -> Append | None:
    column: ast.expr | None
    if isinstance(node, ast.AugAssign):
        column, added = node.target if isinstance(node.op, ast.Add) else None, [node.value]
    else:
        column, added = receiver(node, "append", "extend"), node.args
    if column and added and callee(node) != "append":
        added = added[0].elts if isinstance(added[0], ast.List) else []
    if len(added) != 1 or isinstance(added[0], ast.Starred):
        return None
    if isinstance(column, ast.Subscript) and isinstance(column.value, ast.Name):
        return Append(node, column.value, column.slice, added[0])
    columns = receiver(column, "setdefault")
    if isinstance(column, ast.Call) and isinstance(columns, ast.Name) and column.args:
        return Append(node, columns, column.args[0], added[0])
    return None


def loop_over_keys(scope: Scope, append: Append) -> ast.For | None:
    binding = scope.definition(append.key)
    loop = binding and binding.node
    if not isinstance(loop, ast.For):
        return None
    key = (
        loop.target.elts[0]
        if isinstance(loop.target, ast.Tuple) and receiver(loop.iter, "items")
        else loop.target
    )
    return loop if text(key) == text(append.key) else None

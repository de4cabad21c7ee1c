"""The ways of adding one entry to a column."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    argument,
    callee,
    receiver,
    text,
)


class Append(NamedTuple):
    """`columns[key].append(value)` or its like, in a loop over rows. It adds `many` if it is an `extend`."""

    call: ast.Call | ast.AugAssign
    columns: ast.Name | ast.Attribute
    key: ast.expr
    value: ast.expr
    many: bool

    @property
    def name(self) -> str:
        return text(self.columns)


def as_append(node: ast.Call | ast.AugAssign) -> Append | None:
    column: ast.expr | None
    if isinstance(node, ast.AugAssign):
        column, added = node.target if isinstance(node.op, ast.Add) else None, [node.value]
    else:
        column, added = receiver(node, "append", "extend"), node.args
    many = callee(node) != "append"
    if column and added and many and isinstance(added[0], ast.List):
        added, many = added[0].elts, False
    if len(added) != 1 or isinstance(added[0], ast.Starred):
        return None
    columns, key = (
        receiver(column, "setdefault"),
        argument(column, 0) if isinstance(column, ast.Call) else None,
    )
    if isinstance(column, ast.Subscript):
        columns, key = column.value, column.slice
    own = isinstance(columns, ast.Attribute) and text(columns.value) == "self"
    if key and isinstance(columns, ast.Name | ast.Attribute) and (own or isinstance(columns, ast.Name)):
        return Append(node, columns, key, added[0], many)
    return None


def key_variable(append: Append) -> ast.expr:
    """`key` for `key` and for `f"prefix_{key}"`."""
    parts = [each.value for each in getattr(append.key, "values", ()) if isinstance(each, ast.FormattedValue)]
    return parts[-1] if parts else append.key


def loop_over_keys(scope: Scope, append: Append) -> ast.For | None:
    binding = scope.definition(key_variable(append))
    loop = binding and binding.node
    if not isinstance(loop, ast.For):
        return None
    key = (
        loop.target.elts[0]
        if isinstance(loop.target, ast.Tuple) and receiver(loop.iter, "items")
        else loop.target
    )
    return loop if text(key) == text(key_variable(append)) else None


def common_block(scope: Scope, loop: Loop, appends: Sequence[Append]) -> list[ast.stmt]:
    """The loop's body, or that of an `if` in it which picks the rows for several columns."""
    block = loop.body
    while len({text(each.key) for each in appends}) > 1:
        around = [each for each in block if any(scope.inside(append.call, each) for append in appends)]
        if len(around) > 1 or not isinstance(around[0], ast.If) or around[0].orelse:
            break
        block = around[0].body
    return block

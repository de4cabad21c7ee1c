"""What holds the tensor, and how to give it a new one."""

from __future__ import annotations

import ast
import re
from typing import Literal

from ...analysis.scope import Scope
from ...analysis.syntax import callee, integer, is_none, is_path, item_read, positional, receiver, text


def place_of(scope: Scope, item: ast.expr) -> str | None:
    """Code to assign to, for `batch[key]` and `batch.get(key)`."""
    read = item_read(item) if isinstance(item, ast.Subscript) or callee(item) == "get" else None
    if not (read and is_path(ast.Subscript(*read))) or not all(map(is_none, positional(item)[1:])):
        return None
    return (
        scope.module.code(item)
        if isinstance(item, ast.Subscript)
        else f"{scope.module.code(read[0])}[{scope.module.code(read[1])}]"
    )


def lockable(scope: Scope, item: ast.expr) -> list[str]:
    """Code for each container on the way to an item that may be a TensorDict, outermost first."""
    if isinstance(item, ast.Attribute):
        return (
            [] if text(item.value) == "self" else [scope.module.code(item.value)]
        )  # it may be a tensorclass
    holders: list[ast.expr] = []
    node: ast.expr | None = item
    while node is not None:
        if (read := item_read(node)) and is_path(read[0]) and scope.unchanged(read[0], item):
            node, key = read
            if not _is_a_position(scope, key):
                holders.insert(0, node)
        elif holders and (binding := scope.definition(node)) and binding.node in scope.parent:
            node = binding.value if binding.kind == "value" else receiver(binding.value, "values", "items")
            if node and binding.kind != "value" and is_path(node) and scope.unchanged(node, item):
                holders.insert(0, node)
        else:
            break
    return [scope.module.code(each) for each in holders if not _is_plain(scope, each)]


def _is_a_position(scope: Scope, key: ast.expr) -> bool:
    binding = scope.definition(key)
    counted = (
        binding is not None and binding.kind != "value" and callee(binding.value) in ("range", "enumerate")
    )
    return counted or integer(scope.resolve(key)) is not None


def _is_plain(scope: Scope, holder: ast.expr) -> bool:
    """Whether it is evidently a dict or a list."""
    made = scope.resolve(holder)
    if isinstance(made, ast.Dict | ast.List | ast.DictComp | ast.ListComp) or _is_gathered(
        scope, holder, "kwarg"
    ):
        return True
    return bool(re.match(r"(typing\.)?([dD]ict|[lL]ist)\b", scope.annotation(holder) or callee(made)))


def _is_gathered(scope: Scope, holder: ast.expr, kind: Literal["vararg", "kwarg"]) -> bool:
    """Whether it is the function's `*args` or its `**kwargs`."""
    binding = scope.definition(scope.resolve(holder))
    return binding is not None and binding.node is getattr(scope.parent.get(binding.node), kind, None)


def is_a_tuple(scope: Scope, holder: ast.expr) -> bool:
    made = scope.resolve(holder)
    named = re.match(r"(typing\.)?[tT]uple\b", scope.annotation(holder) or callee(made))
    return bool(named) or isinstance(made, ast.Tuple) or _is_gathered(scope, holder, "vararg")

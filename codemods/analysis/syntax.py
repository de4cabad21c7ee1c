"""Questions about a piece of syntax that need no knowledge of its surroundings."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@cache
def words(name: str) -> tuple[str, ...]:
    """The lower-case words of a snake_case, CamelCase or dotted name."""
    return tuple(word.lower() for word in _WORD.findall(name))


def text(node: ast.AST) -> str:
    """A spelling that is equal for equal expressions."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
        return f"{text(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


def string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def integer(node: ast.AST | None) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = integer(node.operand)
        return None if value is None else -value
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def last_name(node: ast.AST | None) -> str:
    """`c` for `c`, `a.b.c`, `a["c"]` and `c(...)`; otherwise empty."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Subscript):
        return string(node.slice) or last_name(node.value)
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def callee(node: ast.AST | None) -> str:
    """The last name of the function that `node` calls, if it is a call."""
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def receiver(node: ast.AST | None, *methods: str) -> ast.expr | None:
    """`x` for `x.method(...)`, with any method if none is named."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value if not methods or node.func.attr in methods else None
    return None


def is_constructor(call: ast.Call) -> bool:
    """Whether it looks like `Batch(...)`, `cls(...)` or `Batch.from_dict(...)`."""
    name, owner = callee(call), last_name(receiver(call))
    if isinstance(call.func, ast.Call):
        return name == "type"
    by_class = name.startswith(("from_", "pack")) and (owner[:1].isupper() or owner == "cls")
    return name.lstrip("_")[:1].isupper() or name == "cls" or by_class


def positional(node: ast.AST | None) -> list[ast.expr]:
    """The arguments that are given by position, if it is a call."""
    return node.args if isinstance(node, ast.Call) else []


def argument(call: ast.Call, position: int | None, *names: str) -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg in names:
            return keyword.value
    return call.args[position] if position is not None and position < len(call.args) else None


def has_splat(call: ast.Call) -> bool:
    return any(isinstance(each, ast.Starred) for each in call.args) or any(not k.arg for k in call.keywords)


def root(node: ast.expr) -> ast.expr:
    """`a` for `a.b[c].d()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def is_path(node: ast.AST) -> bool:
    """Whether it is only names, attributes and simple items, so that it can be evaluated twice."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        nested_key = len(parts) == 1 or all(map(string, parts))
        simple = nested_key and all(
            isinstance(each, ast.Constant) or integer(each) is not None or is_path(each) for each in parts
        )
        return simple and is_path(node.value)
    return is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def item_read(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """`(x, k)` for `x[k]`, `x.get(k, ...)`, `x.pop(k, ...)` and `getattr(x, k, ...)`."""
    if isinstance(node, ast.Subscript):
        return node.value, node.slice
    if isinstance(node, ast.Call) and node.args:
        if holder := receiver(node, "get", "pop"):
            return holder, node.args[0]
        if callee(node) == "getattr" and len(node.args) > 1:
            return node.args[0], node.args[1]
    return None


def has_default(read: ast.AST) -> bool:
    """True for `x.get(k, [])` and `getattr(x, k, [])`, but not for a default of None."""
    return not all(map(is_none, positional(read)[2 if callee(read) == "getattr" else 1 :]))


def is_empty(node: ast.AST | None) -> bool:
    """Whether it is `[]`, `()` or `list()`."""
    if isinstance(node, ast.Call):
        return not node.args and getattr(node.func, "id", "") in ("list", "tuple")
    return isinstance(node, ast.List | ast.Tuple) and not node.elts


def assignment(node: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    """`(target, value)` for a statement that assigns to one target."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return node.targets[0], node.value
    if isinstance(node, ast.AnnAssign) and node.value:
        return node.target, node.value
    return None


def walk(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for statement in block:
        yield from ast.walk(statement)


def position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def listed(items: Sequence[str]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))

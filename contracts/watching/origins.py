"""Say which line made a field, or handed it on."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import sys
import traceback
from types import CodeType
from typing import Any, NamedTuple

# Packages whose frames only pass a call on: decorators, event loops, threads.
_PLUMBING = {"wrapt", "torch", *sys.stdlib_module_names}
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Definition(NamedTuple):
    """Where `annotate` finds a function's source."""

    file: str
    qualname: str


def _innermost(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def code_of(function: Any) -> CodeType | None:
    """The code that a function, a method or a partial runs, under all its decorators."""
    return getattr(_innermost(function), "__code__", None)


def definition_of(function: Any) -> Definition:
    code, qualname = code_of(function), str(getattr(_innermost(function), "__qualname__", ""))
    return Definition(os.path.abspath(code.co_filename) if code else "", qualname)


def calling_line(code: CodeType | None) -> str:
    """The line that called the watched function, as FILE:LINE. For a remote call, the function's first."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "ray" or frame.f_code.co_filename.endswith("default_worker.py"):
            break
        if package not in _PLUMBING and not frame.f_code.co_filename.startswith((_OURS, "<")):
            return f"{os.path.abspath(frame.f_code.co_filename)}:{line}"
    return f"{os.path.abspath(code.co_filename)}:{code.co_firstlineno}" if code else ""


@functools.lru_cache(maxsize=1024)
def making_line(code: CodeType, key: str) -> str:
    """The last line of a function that stores something under `key`, else its last return, else its first."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has changed since
        tree = ast.parse("")
    nodes = [node for function in ast.walk(tree) if _defines(function, code) for node in ast.walk(function)]
    stores = [place.lineno for node in nodes for name, place in _stores(node) if name == key]
    returns = [node.lineno for node in nodes if isinstance(node, ast.Return)]
    return f"{os.path.abspath(code.co_filename)}:{max(stores or returns or [code.co_firstlineno])}"


def _defines(node: ast.AST, code: CodeType) -> bool:
    return (
        isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        and min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno
    )


def _stores(node: ast.AST) -> list[tuple[object, ast.expr]]:
    """The keys that a node sets: `{"key": x}`, `dict(key=x)`, `batch.key = x` or `batch["key"][0] = x`."""
    if isinstance(node, ast.Dict):
        return [(key.value, key) for key in node.keys if isinstance(key, ast.Constant)]
    if isinstance(node, ast.keyword):
        return [(node.arg, node.value)]
    found: list[tuple[object, ast.expr]] = []
    if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        while isinstance(node, (ast.Subscript, ast.Attribute)):
            key = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", None)
            found.append((key, node))
            node = node.value
    return found

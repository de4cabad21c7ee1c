"""A file as a set of scopes, with its imports."""

from __future__ import annotations

import ast
import itertools
from functools import cached_property
from pathlib import Path

from ..edits import Import
from ..source import MAX_DEPTH, Source
from .scope import Scope
from .syntax import Function

_COMPOUND = {
    kind
    for kind in (*ast.stmt.__subclasses__(), ast.ExceptHandler, ast.match_case)
    if {"body", "cases"} & set(getattr(kind, "_fields", ()))
}


class Module(Source):
    def __init__(self, path: Path, data: bytes, around: str = "") -> None:
        super().__init__(path, data, around)
        self.scopes = [Scope(self, self.tree, None, ())]
        self._imports: list[ast.Import | ast.ImportFrom] = []
        self._mentioned: dict[str, bool] = {}
        lines = map(str.strip, self._parsed_lines)
        self._line_ends = [0, *itertools.accumulate([0 if line[:1] == "#" else len(line) for line in lines])]
        self._surveyed_lines = 0
        self._survey(self.scopes[0], self.tree, (), depth=1)
        self.scopes[0].text = self._top_level()

    def code_lines(self, function: Function) -> str:
        """Its lines without those that hold only its docstring, in which `if` and `for` are prose."""
        first, rest = function.body[0], function.body[1:]
        if not (_is_docstring(first) and rest and function.lineno < first.lineno):
            return self.lines_of(function)
        return "\n".join(
            [
                *self.lines[function.lineno - 1 : first.lineno],
                *self.lines[rest[0].lineno - 1 : function.end_lineno],
            ]
        )

    def _top_level(self) -> str:
        """The lines outside functions, and the first of each function."""
        lines, start = [], 0
        for function in (each.node for each in self.scopes if each.outer is self.scopes[0]):
            assert isinstance(function, Function)
            lines += self.lines[start : function.lineno]
            start = function.end_lineno or 0
        return "\n".join([*lines, *self.lines[start:]])

    def _survey(self, scope: Scope, node: ast.AST, classes: tuple[ast.ClassDef, ...], depth: int) -> None:
        """Find functions and imports from the statements alone, which are a small part of the tree."""
        for field in ("body", "handlers", "orelse", "finalbody", "cases"):
            for child in getattr(node, field, ()):
                kind = type(child)
                if kind is ast.FunctionDef or kind is ast.AsyncFunctionDef:
                    self.scopes.append(Scope(self, child, scope, classes))
                    self._survey(self.scopes[-1], child, (), depth=1)
                elif kind in _COMPOUND:
                    self._survey(
                        scope, child, (*classes, child) if kind is ast.ClassDef else classes, depth + 1
                    )
                else:
                    if kind is ast.Import or kind is ast.ImportFrom:
                        self._imports.append(child)
                    self._check_depth(scope, child, depth)

    def _check_depth(self, scope: Scope, statement: ast.stmt, depth: int) -> None:
        """Raise if this statement, or a header since the last one, is nested past the limit.

        Each level takes a character, so only long code has to be walked.
        """
        end = statement.end_lineno or statement.lineno
        length = (
            self._line_ends[statement.lineno if _is_docstring(statement) else end]
            - self._line_ends[self._surveyed_lines]
        )
        inner: Scope | None = scope
        while inner and depth + length >= MAX_DEPTH:
            inner.all()
            # A header since the last statement may belong to the scope around this one.
            inner = inner.outer if getattr(inner.node, "lineno", 0) > self._surveyed_lines else None
        self._surveyed_lines = end - 1

    @cached_property
    def _unabridged(self) -> Module:
        return Module(self.path, self.data)

    @property
    def whole(self) -> Module:
        """The same file with no function hollow."""
        return self._unabridged if self.around else self

    def mentions(self, word: str) -> bool:
        if word not in self._mentioned:
            self._mentioned[word] = word in self.text
        return self._mentioned[word]

    def close(self) -> None:
        """Undo the cycle with the scopes, so that the tree is freed now and its memory used again."""
        self.scopes.clear()

    @cached_property
    def imports(self) -> dict[str, str]:
        """Local name to dotted name. A star import is listed under `*` and its module."""
        found = {}
        for statement in self._imports:
            for alias in statement.names:
                if isinstance(statement, ast.Import):
                    top = alias.name.partition(".")[0]
                    found[alias.asname or top] = alias.name if alias.asname else top
                else:
                    local = f"*{statement.module}" if alias.name == "*" else alias.asname or alias.name
                    found[local] = f"{statement.module}.{alias.name}"
        return found

    def reference(self, module: str, name: str | None, alias: str) -> tuple[str, list[Import]]:
        """What to call something in new code, and the import that this needs, if any."""
        dotted = f"{module}.{name}" if name else module
        for local, bindings in self.scopes[0].bound.items():
            on_top = any(self.scopes[0].parent[each.node] is self.tree for each in bindings)
            if self.imports.get(local) == dotted and on_top and not self._binds_otherwise(local, dotted):
                return local, []
        while self._binds_otherwise(alias, dotted):
            alias += "_"
        return alias, [Import(module, name, alias)]

    def _binds_otherwise(self, name: str, dotted: str) -> bool:
        bindings = (each for scope in self.scopes if name in scope.text for each in scope.bound.get(name, ()))
        return self.imports.get(name, dotted) != dotted or any(
            not isinstance(each.node, ast.Import | ast.ImportFrom) for each in bindings
        )


def _is_docstring(statement: ast.stmt) -> bool:
    return type(statement) is ast.Expr and type(statement.value) is ast.Constant

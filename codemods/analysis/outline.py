"""Where the nodes of one function lie: what holds each, and which statements run before it."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

from ..source import MAX_DEPTH, TOO_DEEP, SourceError
from .syntax import Function, last_name, position, string

_Node = TypeVar("_Node", bound=ast.AST)
_NOT_ENTERED = {ast.Name, ast.Constant, ast.FunctionDef, ast.AsyncFunctionDef}
_NO_NODES = {"ctx", "op", "ops", "id", "attr", "arg", "name", "kind", "type_comment", "module", "level"}
COMPOUND = {
    kind
    for kind in (*ast.stmt.__subclasses__(), ast.ExceptHandler, ast.match_case)
    if {"body", "cases"} & set(getattr(kind, "_fields", ()))
}


class _ChildFields(dict[type, tuple[str, ...]]):
    def __missing__(self, kind: type) -> tuple[str, ...]:
        leaf = kind in (ast.MatchSingleton, ast.Import, ast.ImportFrom)
        fields = () if leaf else getattr(kind, "_fields", ())
        return self.setdefault(kind, tuple(field for field in fields if field not in _NO_NODES))


_CHILD_FIELDS = _ChildFields()


class Outline:
    """An index of a function or of the top level. It does not enter the functions inside."""

    def __init__(self, node: Function | ast.Module) -> None:
        self.node = node

    @cached_property
    def _index(self) -> tuple[dict[ast.AST, ast.AST], dict[type, list[Any]]]:
        parent: dict[ast.AST, ast.AST] = {}
        by_type: dict[type, list[Any]] = defaultdict(list)
        level: list[Any] = [self.node]
        for _ in range(MAX_DEPTH):
            below = []
            for node in level:
                for field in _CHILD_FIELDS[type(node)]:
                    value = getattr(node, field)
                    if not value:
                        continue
                    for child in value if type(value) is list else (value,):
                        kind = type(child)
                        parent[child] = node
                        by_type[kind].append(child)
                        if kind not in _NOT_ENTERED:
                            below.append(child)
            if not below:
                return parent, by_type
            level = below
        raise SourceError(TOO_DEEP)

    @cached_property
    def parent(self) -> dict[ast.AST, ast.AST]:
        return self._index[0]

    def all(self, *kinds: type[_Node]) -> list[_Node]:
        by_type = self._index[1]
        return [node for kind in kinds for node in by_type.get(kind, ())]

    @cached_property
    def _spelled(self) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for node in sorted(self.all(ast.Name, ast.Attribute, ast.Constant), key=position):
            found[string(node) or last_name(node)].append(node)
        return found

    def spelled(self, word: str, *kinds: type[_Node]) -> list[_Node]:
        """The names, attributes and strings that are this word, in the order of the source."""
        return [each for each in self._spelled.get(word, ()) if isinstance(each, kinds)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def inside(self, node: ast.AST, outer: ast.AST) -> bool:
        above: ast.AST | None = node
        while above is not None and above is not outer:
            above = self.parent.get(above)
        return above is outer

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt))

    @cached_property
    def _places(self) -> dict[ast.AST, tuple[list[ast.stmt], int]]:
        holders = (self.node, *self.all(*COMPOUND - _NOT_ENTERED))
        blocks = (getattr(each, field, []) for each in holders for field in ("body", "orelse", "finalbody"))
        return {each: (block, index) for block in blocks for index, each in enumerate(block)}

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """The list of statements that holds this one."""
        return self._places.get(statement, ([], 0))[0]

    def preceding(self, node: ast.AST) -> Iterator[ast.stmt]:
        """The statements that always run before `node`, nearest first."""
        for each in (node, *self.ancestors(node)):
            block, index = self._places.get(each, ([], 0))
            yield from (block[earlier] for earlier in reversed(range(index)))

    def precedes(self, statement: ast.AST, node: ast.AST) -> bool:
        """Whether `statement` is one of those that always run before `node`."""
        block, index = self._places.get(statement, (None, 0))
        places = (self._places.get(each, ([], 0)) for each in (node, *self.ancestors(node)))
        return any(other is block and index < later for other, later in places)

    def tests_before(self, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
        """The tests of each `if` and `assert` on the way to `node`, and how they came out."""
        tests = [(each.test, True) for each in self.preceding(node) if isinstance(each, ast.Assert)]
        for each in self.preceding(node):
            if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Return | ast.Raise):
                tests.append((each.test, False))
        for child, above in itertools.pairwise([node, *self.ancestors(node)]):
            if isinstance(above, ast.If | ast.IfExp) and child is not above.test:
                tests.append((above.test, child is above.body or self.block(child) is above.body))
        for test, holds in tests:
            is_and = holds and isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            yield from ((each, holds) for each in (getattr(test, "values", ()) if is_and else [test]))

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        block, index = self._places[statement]
        return block[index + 1 :]

    def exclusive(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether `first` is in the body of an `if` that keeps control from `second`."""
        line = {second, *self.ancestors(second)}
        for child, above in itertools.pairwise([first, *self.ancestors(first)]):
            if isinstance(above, ast.If) and child in above.body and line.isdisjoint(above.body):
                ends = isinstance(above.body[-1], ast.Return | ast.Raise)
                if ends or not line.isdisjoint(above.orelse):
                    return True
            if above in line:
                break
        return False

"""Find the code that only sets a flag such as `has_image`, so that it can go with the flag's last use."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeGuard

from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    is_empty,
    is_path,
    last_name,
    names,
    position,
    positional,
    string,
    walk,
)
from ...edits import DropUse

_QUESTIONS = ("any", "all", "bool", "get", "getattr", "hasattr", "isinstance", "len", "keys", "sum")


def only_asks(test: ast.expr) -> bool:
    """Whether nothing is lost if it is not evaluated."""
    return not any(
        isinstance(each, ast.NamedExpr | ast.Await | ast.Yield)
        or (isinstance(each, ast.Call) and callee(each) not in _QUESTIONS)
        for each in ast.walk(test)
    )


def guards_of_flag(scope: Scope, test: ast.expr, fields: frozenset[str]) -> Iterator[ast.expr]:
    """The tests that a row passes before a loop sets the flag in `test`.

    One that is about none of the `fields` comes as an `and`, since it guards the read of those.
    """
    flag = test.operand if isinstance(test, ast.UnaryOp) else test
    flag = next(iter(positional(flag)), flag)  # `any(seen)`
    if not isinstance(flag, ast.Name):
        return
    for setter in (*(each.node for each in scope.bindings(flag.id, flag)), *scope.calls_on(flag, "append")):
        loop = next((each for each in scope.ancestors(setter) if isinstance(each, Loop)), None)
        if loop is None or scope.inside(test, loop):
            continue
        for guard in (*scope.ancestors(setter), *filter(_skips_the_row, scope.preceding(setter))):
            if isinstance(guard, ast.If) and scope.inside(guard, loop):
                words = {string(each) or last_name(each) for each in ast.walk(guard.test)}
                yield guard.test if words & fields else ast.BoolOp(ast.And(), [guard.test, flag])


def _skips_the_row(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Continue | ast.Break)


def dropped_flag(scope: Scope, test: ast.expr) -> Iterator[DropUse]:
    """For a test that is a flag, or its negation, the statements that set it."""
    flag = test.operand if isinstance(test, ast.UnaryOp) else test
    if not isinstance(flag, ast.Name) or not _is_private(scope, flag.id):
        return
    bindings, statements = scope.bindings(flag.id, flag), []
    for binding in bindings:
        target, value = assignment(binding.node) or (None, None)
        if not (isinstance(target, ast.Name) and value and only_asks(value)):
            return
        if not (statement := _removable(scope, binding.node)):
            return
        statements += [statement, *_list_of_answers(scope, value)]
    if statements:
        reads = {read for each in bindings for read in scope.reads_of(flag.id, each.node)}
        yield DropUse(flag, len(reads), tuple(sorted(statements, key=position)))


def _is_private(scope: Scope, name: str) -> bool:
    """Whether it is a local that no inner function reads, and that nothing deletes or updates."""
    if any(
        isinstance(scope.parent[each], ast.Delete | ast.AugAssign) for each in scope.spelled(name, ast.Name)
    ):
        return False
    inner = (each for each in scope.module.scopes if each.outer and each is not scope)
    captured = any(
        each.reads(name) for each in inner if each.qualified_name.startswith(f"{scope.qualified_name}.")
    )
    return scope.outer is not None and not captured and not scope.all(ast.Global, ast.Nonlocal)


def _removable(scope: Scope, statement: ast.AST) -> ast.stmt | None:
    """The statement, or the `if` or the loop around it that would be left with nothing to do."""
    if search := _search_around(scope, statement):
        return _removable(scope, search)
    above = scope.parent.get(statement)
    if isinstance(statement, ast.stmt) and len(scope.block(statement)) > 1:
        return statement
    return _removable(scope, above) if _is_a_bare_if(above, scope) else None


def _is_a_bare_if(node: ast.AST | None, scope: Scope) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and not (node.orelse or scope.is_elif(node)) and only_asks(node.test)


def _search_around(scope: Scope, statement: ast.AST) -> ast.For | None:
    """The loop that does nothing else: `for row in rows: if row.image: seen = True; break`."""
    loop = next((each for each in scope.ancestors(statement) if isinstance(each, Loop | ast.While)), None)
    if not isinstance(loop, ast.For) or loop.orelse or not is_path(loop.iter):
        return None
    steps = (each for each in walk(loop.body) if isinstance(each, ast.stmt) and each is not statement)
    if not all(isinstance(each, ast.Break | ast.Continue) or _is_a_bare_if(each, scope) for each in steps):
        return None
    reads = (read for name in names(loop.target) for read in scope.reads_of(name, loop))
    is_private = all(_is_private(scope, name) for name in names(loop.target))
    return loop if is_private and all(scope.inside(read, loop) for read in reads) else None


def _list_of_answers(scope: Scope, value: ast.expr) -> list[ast.stmt]:
    """For `any(seen)`, the statements that make `seen`, if it is only appended to and has no other use."""
    given = next(iter(positional(value)), None)
    if not isinstance(given, ast.Name) or not _is_private(scope, given.id):
        return []
    bindings, appends = scope.bound.get(given.id, []), scope.calls_on(given, "append")
    if (
        len(bindings) != 1
        or not is_empty(bindings[0].value)
        or len(scope.reads(given.id)) != len(appends) + 1
    ):
        return []
    statements = [bindings[0].node, *(scope.parent[call] for call in appends)]
    pure = all(only_asks(each) for call in appends for each in call.args)
    found = [each for each in statements if isinstance(each, ast.stmt) and _removable(scope, each) is each]
    return found if pure and found == statements else []

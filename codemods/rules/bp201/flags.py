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
    last_name,
    position,
    positional,
    string,
    walk,
)
from ...edits import DropUse, Shell

_QUESTIONS = ("any", "all", "bool", "get", "getattr", "hasattr", "isinstance", "len", "keys", "sum")
_LOOPS = ("range", "enumerate", "zip")


def only_asks(test: ast.expr) -> bool:
    """Whether nothing is lost if it is not evaluated."""
    return not any(
        isinstance(each, ast.NamedExpr | ast.Await | ast.Yield)
        or (isinstance(each, ast.Call) and callee(each) not in _QUESTIONS)
        or (callee(each) == "get" and not positional(each))  # a queue's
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
        target, value = assignment(setter := binding.node) or (None, None)
        if not (isinstance(target, ast.Name) and value and only_asks(value) and _is_removable(setter, scope)):
            return
        statements += [setter, *_list_of_answers(scope, value)]
    if statements:
        reads = {read for each in bindings for read in scope.reads_of(flag.id, each.node)}
        count = sum(scope.statement(read) not in statements for read in reads)  # not `seen = seen or ...`
        around = {above for each in statements for above in scope.ancestors(each)}
        shells = [Shell(each, frozenset(_work(scope, each))) for each in around if _is_a_shell(each, scope)]
        yield DropUse(flag, count, tuple(sorted(statements, key=position)), tuple(shells))


def _is_private(scope: Scope, name: str) -> bool:
    """Whether it is a local that no inner function reads, and that nothing deletes or updates."""
    if any(
        isinstance(scope.parent[each], ast.Delete | ast.AugAssign) for each in scope.spelled(name, ast.Name)
    ):
        return False
    inner = (
        each for each in scope.module.scopes if each.qualified_name.startswith(f"{scope.qualified_name}.")
    )
    captured = any(each.reads(name) and each.home_of(name) is scope for each in inner)
    captured = captured or any(
        callee(each) in ("locals", "vars") and not each.args for each in scope.all(ast.Call)
    )
    return scope.outer is not None and not captured and not scope.all(ast.Global, ast.Nonlocal)


def _is_removable(statement: ast.AST, scope: Scope) -> TypeGuard[ast.stmt]:
    """Whether no `pass` would have to take its place."""
    is_alone = len(scope.block(statement)) == 1
    return isinstance(statement, ast.stmt) and (not is_alone or _is_a_shell(scope.parent[statement], scope))


def _is_a_shell(node: ast.AST, scope: Scope) -> TypeGuard[ast.If | ast.For]:
    """Whether it is an `if` or a loop that does nothing but run its body."""
    if isinstance(node, ast.If):
        return not (node.orelse or scope.is_elif(node)) and only_asks(node.test)
    if not isinstance(node, ast.For) or node.orelse or getattr(node.iter, "keywords", None):
        return False
    given = positional(node.iter) if callee(node.iter) in _LOOPS else [node.iter]
    targets = getattr(node.target, "elts", [node.target])
    are_own = all(
        isinstance(each, ast.Name) and _stays_inside(scope, each.id, node, node) for each in targets
    )
    return are_own and all(map(only_asks, given))


def _stays_inside(scope: Scope, name: str, binder: ast.AST, shell: ast.AST) -> bool:
    return _is_private(scope, name) and all(
        scope.inside(each, shell) for each in scope.reads_of(name, binder)
    )


def _work(scope: Scope, shell: ast.If | ast.For) -> Iterator[ast.stmt]:
    """The statements in it whose effect can be seen after it."""
    for statement in (each for each in walk(shell.body) if isinstance(each, ast.stmt)):
        target, value = assignment(statement) or (None, None)
        if isinstance(statement, ast.Break | ast.Continue):
            is_idle = isinstance(shell, ast.For)
        elif isinstance(target, ast.Name) and value and only_asks(value):
            # One that nothing reads is there to raise, as `_ = row["uid"]` is.
            is_idle = bool(scope.reads(target.id)) and _stays_inside(scope, target.id, statement, shell)
        else:
            is_idle = _is_a_shell(statement, scope)
        if not is_idle:
            yield statement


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
    found = [each for each in statements if _is_removable(each, scope)]
    return found if pure and found == statements else []

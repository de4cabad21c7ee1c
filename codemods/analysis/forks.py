"""The statements through which control can take more than one way."""

from __future__ import annotations

import ast
from typing import TypeGuard

from .guards import Guard, in_a_loop_over_rows, in_a_try, over_rows
from .scope import Scope
from .syntax import Loop, callee, leaves

Fork = ast.If | ast.Match | ast.Try | ast.With


def is_fork(node: ast.AST) -> TypeGuard[Fork]:
    if isinstance(node, ast.With):
        return any(callee(item.context_expr) == "suppress" for item in node.items)
    return isinstance(node, Fork)


def ways(fork: Fork) -> list[list[ast.stmt]]:
    """The block that each way runs. One that runs none has an empty block."""
    if isinstance(fork, ast.If):
        return [fork.body, fork.orelse]
    if isinstance(fork, ast.Try):
        return [[*fork.body, *fork.orelse], *(handler.body for handler in fork.handlers)]
    if isinstance(fork, ast.With):
        return [fork.body, []]
    last = fork.cases[-1]
    exhaustive = isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern and not last.guard
    return [*(case.body for case in fork.cases), *([] if exhaustive else [[]])]


def ends(block: list[ast.stmt]) -> bool:
    """As `leaves`, through any kind of fork."""
    last = block[-1] if block else None
    if last and is_fork(last):
        return all(map(ends, ways(last)))
    return ends(last.body) if isinstance(last, ast.With) else leaves(block)


def condition(scope: Scope, node: ast.AST, outside: ast.AST) -> tuple[ast.expr, Guard | None] | None:
    """What decides the way through a fork or a conditional expression, and what that asks of the rows.

    A loop counts as one over rows if it lies between `node` and `outside`.
    """
    if isinstance(node, ast.Match):
        tests = [node.subject, *(case.guard for case in node.cases if case.guard)]
    elif isinstance(node, ast.If | ast.IfExp):
        tests = [node.test]
    elif isinstance(node, ast.BoolOp):
        tests = node.values[:-1]
    elif is_fork(node) and isinstance(node, ast.Try | ast.With) and len(ways(node)) > 1:
        first = next((each for each in ast.walk(node.body[0]) if isinstance(each, ast.expr)), None)
        return in_a_try(node.body) or ((first, None) if first else None)
    else:
        return None
    loops = [
        each for each in scope.ancestors(node) if isinstance(each, Loop) and not scope.inside(outside, each)
    ]
    for test in tests:
        guard = in_a_loop_over_rows(scope, test, loops[-1]) if loops else None
        if guard := guard or over_rows(scope, test):
            return test, guard if isinstance(node, ast.If | ast.IfExp) else guard._replace(alone=False)
    return tests[0], None

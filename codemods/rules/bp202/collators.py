"""What the two forms of the rule share: whether a function collates rows, and what None could upset."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ...analysis import vocabulary
from ...analysis.flow import ANY, destination, follow
from ...analysis.scope import Scope
from ...analysis.syntax import callee, is_empty, last_name, names, receiver, text

_REDUCTIONS = (
    "sum",
    "mean",
    "nanmean",
    "nanmax",
    "nanmin",
    "average",
    "max",
    "min",
    "median",
    "std",
    "fmean",
)
_HARMLESS = ("len", "list", "tuple", "append", "extend", "setdefault", "dict", "update")


def collates(scope: Scope, rows: ast.expr, result: ast.expr) -> bool:
    """Whether the columns made from these rows are data, and the rows could differ in their keys."""
    if scope.declared:
        return True
    if vocabulary.is_not_data(last_name(rows)) or _keys_are_compared(scope) or _have_fixed_keys(scope, rows):
        return False
    return destination(scope, result).is_data


def _have_fixed_keys(scope: Scope, rows: ast.expr) -> bool:
    """Whether every row is the same dict literal, written in place or returned by a function of this file."""
    made = scope.resolve(rows)
    if not isinstance(made, ast.ListComp):
        return False
    makers = [each for each in scope.module.scopes if each.name and each.name == callee(made.elt)]
    results = [[each.value for each in maker.all(ast.Return)] for maker in makers] or [[made.elt]]
    return all(len(own) == 1 and isinstance(own[0], ast.Dict) and all(own[0].keys) for own in results)


def _keys_are_compared(scope: Scope) -> bool:
    """An `assert`, or an `if` that raises, which holds one row's keys to be another's."""
    tests = [each.test for each in scope.all(ast.Assert)]
    tests += [each.test for each in scope.all(ast.If) if isinstance(each.body[-1], ast.Raise)]
    for compare in (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Compare)):
        sides = [scope.resolve(each) for each in (compare.left, compare.comparators[0])]
        key_sets = any(
            callee(each) in ("keys", "set", "frozenset", "sorted") or isinstance(each, ast.SetComp)
            for each in sides
        )
        if key_sets and isinstance(compare.ops[0], ast.Eq | ast.NotEq):
            return True
    return False


def column_users(scope: Scope, columns: Iterable[ast.expr]) -> Iterator[ast.Call]:
    """The calls that are given one of these columns."""
    for column in columns:
        for node, route in follow(scope, column):
            above = scope.parent[node]
            call = scope.parent[above] if isinstance(above, ast.keyword | ast.Starred) else above
            if (
                not route
                and isinstance(call, ast.Call)
                and node is not call.func
                and callee(call) not in _HARMLESS
            ):
                yield call


def columns_of(scope: Scope, mapping: ast.expr) -> Iterator[ast.expr]:
    """The expressions that read one column out of a dict of columns."""
    for node, route in follow(scope, mapping, (ANY,)):
        call = scope.parent.get(scope.parent[node])
        loop = scope.parent.get(call) if call else None
        if not route:
            yield node
        elif receiver(call, "items", "values") is node and isinstance(loop, ast.For | ast.comprehension):
            yield loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target


def is_reduced(scope: Scope, users: Iterable[ast.Call]) -> bool:
    """As in `mean(column)` and `stack(column).mean()`."""
    users = (call for call in users if not any(map(is_empty, call.args)))  # `sum(lists, [])` joins
    return any(
        callee(call) in _REDUCTIONS or getattr(scope.parent[call], "attr", "") in _REDUCTIONS
        for call in users
    )


def risks(users: Iterable[ast.Call]) -> list[str]:
    upset = (
        call for call in users if "object" not in names(call) or callee(call) not in ("array", "fromiter")
    )
    return list(
        dict.fromkeys(f"`{text(call.func)}` on line {call.lineno} may not accept None" for call in upset)
    )[:1]

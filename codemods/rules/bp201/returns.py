"""Pairs of results between which the data may choose."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from ...analysis.flow import is_constructor
from ...analysis.forks import Fork, condition, is_fork, ways
from ...analysis.scope import Scope
from ...analysis.syntax import position
from .producers import may_matter


def alternatives(scope: Scope, early: ast.Return) -> Iterator[tuple[Fork, ast.expr, ast.expr]]:
    """Each fork that parts this return from a later one, with the two results."""
    if not _may_be_a_mapping(early.value) or not any(
        _may_matter(scope, each) for each in scope.ancestors(early)
    ):
        return
    results = (each for each in scope.all(ast.Return) if _may_be_a_mapping(each.value))
    later = sorted((each for each in results if position(each) > position(early)), key=position)
    # The last return first: it is the one that most inputs reach.
    for late in [*later[-1:], *later[:-1]]:
        assert early.value and late.value
        first, second = _result(scope, early.value), _result(scope, late.value)
        yield from ((fork, first, second) for fork in _forks_between(scope, early, late))


def _result(scope: Scope, value: ast.expr) -> ast.expr:
    """The call that makes an object, if its name serves only to return it."""
    made = scope.resolve(value)
    return (
        made
        if is_constructor(made) and made in scope.parent and len(scope.occurrences(value)) == 1
        else value
    )


def _may_be_a_mapping(value: ast.expr | None) -> bool:
    return isinstance(value, ast.Dict | ast.Name | ast.Call | ast.Tuple | ast.BinOp)


def _may_matter(scope: Scope, node: ast.AST) -> bool:
    decided = condition(scope, node, scope.node) if is_fork(node) else None
    return decided is not None and bool(decided[1] or may_matter(scope, decided[0]))


def _forks_between(scope: Scope, early: ast.Return, late: ast.Return) -> Iterator[Fork]:
    """The forks that send an input to the one return and not to the other, innermost first."""
    for child, above in itertools.pairwise([early, *scope.ancestors(early)]):
        if is_fork(above):
            own = next((way for way in ways(above) if child in way), [])
            parted = not any(scope.inside(late, each) for each in own)
            if parted and (scope.declared or not _a_setting_decides(scope, late, above)):
                yield above
        if scope.inside(late, above):
            return


def _a_setting_decides(scope: Scope, late: ast.Return, fork: Fork) -> bool:
    """Whether the later return is under a condition of its own in which the rows have no say."""
    branch = scope.parent[late]
    if not isinstance(branch, ast.If) or late not in branch.body or scope.inside(fork, branch):
        return False
    return not may_matter(scope, branch.test)

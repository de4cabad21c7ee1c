"""Read a condition: does it depend on the rows of a batch, and on what in each row?"""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

from . import rows as row_lists
from .scope import Scope, remembered
from .syntax import (
    Loop,
    argument,
    assignment,
    callee,
    field_read,
    integer,
    is_none,
    is_path,
    leaves,
    names,
    position,
    receiver,
    substituted,
    text,
    walk,
    words,
)

_QUANTIFIERS = ("numpy.any", "numpy.all", "builtins.any", "builtins.all")


class Presence(NamedTuple):
    """A test of whether `subject` is there, or of whether `key` is in it. `wanted` is False if negated."""

    how: Literal["key", "not none", "truthy"]
    subject: ast.expr
    key: ast.expr | None
    wanted: bool


class Guard(NamedTuple):
    """The condition is `wanted` when some row, every row or the first row of `rows` has the data.

    `test` is what is asked of each row, which it calls `row`. Both are None where that is not evident.
    The guard is not `alone` if something else has a say in the condition.
    """

    kind: Literal["some", "every", "first"]
    rows: ast.expr
    wanted: bool
    row: str | None = None
    test: Presence | None = None
    alone: bool = True

    def negated(self) -> Guard:
        return self._replace(wanted=not self.wanted)


def presence(node: ast.expr) -> Presence | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = presence(node.operand)
        return inner and inner._replace(wanted=not inner.wanted)
    if isinstance(node, ast.Compare):
        return _compared(node.left, node.ops[0], node.comparators[0]) if len(node.ops) == 1 else None
    if isinstance(node, ast.Call) and callee(node) in ("len", "bool") and node.args:
        return Presence("truthy", node.args[0], None, True)
    if isinstance(node, ast.Call) and callee(node) == "hasattr" and len(node.args) == 2:
        return Presence(
            "not none", ast.Call(ast.Name("getattr"), [*node.args, ast.Constant(None)], []), None, True
        )
    if is_path(node) or callee(node) in ("get", "getattr"):
        return Presence("truthy", node, None, True)
    return None


def field_asked(test: Presence) -> tuple[str, str] | str:
    """The field that the test is about, as `field_read` gives it, or else the expression."""
    return (
        (text(test.subject), text(test.key)) if test.key else field_read(test.subject) or text(test.subject)
    )


def _compared(left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Presence | None:
    if isinstance(operator, ast.In | ast.NotIn):
        return Presence("key", receiver(right, "keys") or right, left, isinstance(operator, ast.In))
    differs = isinstance(operator, ast.IsNot | ast.NotEq | ast.Gt)
    if not differs and not isinstance(operator, ast.Is | ast.Eq):
        return None
    if is_none(right):
        return Presence("not none", left, None, differs)
    if text(right) in ("[]", "{}", "''"):
        return Presence("truthy", left, None, differs)
    if integer(right) == 0 and isinstance(left, ast.Call) and callee(left) == "len" and left.args:
        return Presence("truthy", left.args[0], None, differs)
    return None


@remembered
def over_rows(scope: Scope, node: ast.expr) -> Guard | None:
    """The guard in a condition that looks across rows, directly or through flags."""
    return _guard(scope, node, hops=4)


def _guard(scope: Scope, node: ast.expr, hops: int) -> Guard | None:
    if not hops:
        return None
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        inner = _guard(scope, node.operand, hops)
        return inner and inner.negated()
    if isinstance(node, ast.BoolOp):
        guards = [_guard(scope, each, hops) for each in node.values]
        if not (found := next(filter(None, guards), None)):
            return None
        others = [each for each, guard in zip(node.values, guards, strict=True) if guard is not found]
        # `rows and "image" in rows[0]` only keeps an empty batch from the test.
        harmless = isinstance(node.op, ast.And) == found.wanted and all(
            _asks_for_rows(each, found) for each in others
        )
        return found._replace(alone=found.alone and harmless)
    if isinstance(node, ast.NamedExpr):
        found = _guard(scope, node.value, hops)
        return found and found._replace(alone=False)
    if guard := _quantified(scope, node) or _counted(scope, node):
        return guard
    if isinstance(node, ast.ListComp) and node.generators[0].ifs and not _selects_rows(node):
        return Guard("some", row_lists.iterated(node.generators[0].iter), True)
    test = presence(node)
    if test is None:
        return None
    if test.how == "key" and is_none(test.key):
        return Guard("every", test.subject, not test.wanted)
    if guard := _first_row(scope, test):
        return guard
    guard = _flag(scope, test.subject, test.how, hops) if isinstance(test.subject, ast.Name) else None
    return guard and (guard if test.wanted else guard.negated())


def _asks_for_rows(node: ast.expr, guard: Guard) -> bool:
    test = presence(node)
    return bool(
        test
        and test.how == "truthy"
        and test.wanted == guard.wanted
        and text(test.subject) == text(guard.rows)
    )


def _quantified(scope: Scope, node: ast.expr) -> Guard | None:
    if not (isinstance(node, ast.Call) and callee(node) in ("any", "all") and len(node.args) == 1):
        return None
    if not isinstance(node.func, ast.Name) and scope.dotted(node.func) not in _QUANTIFIERS:
        return None
    guard = _quantifier(node.args[0], some=callee(node) == "any")
    # A condition that binds a name can't be dropped or asked again.
    binds = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
    return guard._replace(alone=not binds)


def _quantifier(over: ast.expr, *, some: bool) -> Guard:
    over = over.value if isinstance(over, ast.NamedExpr) else over
    if not isinstance(over, ast.GeneratorExp | ast.ListComp):
        own = Presence("truthy", ast.Name("_"), None, True)
        return Guard("some" if some else "every", over, True, "_", own)
    first = over.generators[0]
    parts = over.elt.values if isinstance(over.elt, ast.BoolOp) else [over.elt]
    test = presence(parts[0])
    wanted = test.wanted if test else True
    guard = Guard("some" if some == wanted else "every", row_lists.iterated(first.iter), wanted)
    plain = len(over.generators) == len(parts) == 1 and not first.ifs and guard.rows is first.iter
    if test and plain and isinstance(first.target, ast.Name):
        return guard._replace(row=first.target.id, test=test._replace(wanted=True))
    return guard


def _counted(scope: Scope, node: ast.expr) -> Guard | None:
    """`sum(... for row in rows) > 0` and `len(found) == len(rows)`."""
    left = scope.resolve(node.left) if isinstance(node, ast.Compare) else node
    if not (isinstance(left, ast.Call) and callee(left) in ("sum", "len") and left.args):
        return None
    step = row_lists.built(scope, left.args[0])
    if step is None or (
        callee(left) == "len" and (step.aligned or _selects_rows(scope.resolve(left.args[0])))
    ):
        return None
    if not isinstance(node, ast.Compare):
        return Guard("some", step.rows, True)
    equal = isinstance(node.ops[0], ast.Eq)
    if integer(node.comparators[0]) == 0:
        return Guard("some", step.rows, not equal)
    return Guard("every", step.rows, equal or isinstance(node.ops[0], ast.GtE | ast.Gt))


def in_a_loop_over_rows(scope: Scope, test: ast.expr, loop: Loop) -> Guard | None:
    """The guard in `for row in rows: if <something about row>:`, seen from outside the loop."""
    used = (binding for name in names(test) for binding in scope.bindings(name, test))
    about_the_row = any(scope.inside(binding.node, loop) for binding in used)
    over_keys = isinstance(scope.resolve(loop.iter), ast.Tuple | ast.List)
    return (
        Guard("some", row_lists.iterated(loop.iter), True, alone=False)
        if about_the_row and not over_keys
        else None
    )


def in_a_try(block: list[ast.stmt]) -> tuple[ast.expr, Guard] | None:
    """The first list in a `try` that reads a field of every row, and so fails unless each has it."""
    for values in sorted((each for each in walk(block) if isinstance(each, ast.ListComp)), key=position):
        loop = values.generators[0]
        reads = (each for each in ast.walk(values.elt) if isinstance(each, ast.Subscript | ast.Attribute))
        own = next((each for each in reads if text(each.value) == text(loop.target)), None)
        if own and not loop.ifs:
            test = Presence("key", own.value, own.slice, True) if isinstance(own, ast.Subscript) else None
            return values, Guard("every", row_lists.iterated(loop.iter), True, text(loop.target), test)
    return None


def first_of(scope: Scope, node: ast.expr) -> ast.expr | None:
    """`rows` for `rows[0]`, `next(iter(rows))`, or a name for either, as in `first, *rest = rows`."""
    node = scope.resolve(node)
    binding = scope.definition(node)
    target, whole = (assignment(binding.node) if binding else None) or (None, None)
    if (
        isinstance(target, ast.Tuple)
        and isinstance(target.elts[-1], ast.Starred)
        and whole
        and is_path(whole)
    ):
        return whole if text(target.elts[0]) == text(node) else None
    if isinstance(node, ast.Subscript) and integer(node.slice) in (0, -1) and is_path(node.value):
        return node.value
    if isinstance(node, ast.Call) and callee(node) == "next" and callee(inner := argument(node, 0)) == "iter":
        rows = argument(inner, 0) if isinstance(inner, ast.Call) else None
        # A set has no first row: this takes out its only member.
        return None if rows and isinstance(scope.resolve(rows), ast.SetComp) else rows
    return None


def first_row_in(scope: Scope, node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """`(rows[0], rows)` for an expression such as `rows[0].extra.get("k")`."""
    while True:
        if (rows := first_of(scope, node)) and not text(rows).endswith(("shape", "size")):
            return node, rows
        if isinstance(node, ast.Call) and callee(node) in ("getattr", "vars", "asdict") and node.args:
            node = node.args[0]
        elif isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        else:
            return None


def _first_row(scope: Scope, test: Presence) -> Guard | None:
    for subject in (test.subject, scope.resolve(test.subject)):
        if found := first_row_in(scope, subject):
            each = test._replace(subject=substituted(subject, found[0], "_"), wanted=True)
            return Guard("first", found[1], test.wanted, "_", each)
    return None


def _selects_rows(node: ast.expr) -> bool:
    """`[row for row in rows if row.valid]` is a smaller batch, and an empty batch may lack any key."""
    if not isinstance(node, ast.ListComp) or text(node.elt) != text(node.generators[0].target):
        return False
    tests = map(presence, node.generators[0].ifs)
    return not any(test and text(test.subject) == text(node.elt) for test in tests)


def _rows_have_a_say(scope: Scope, name: ast.Name) -> bool:
    """False for a list that is appended to under a setting alone, or in a loop over a mapping's keys."""
    made, calls = scope.resolve(name), row_lists.additions(scope, name)
    for call in calls:
        around = [each for each in scope.ancestors(call) if not scope.inside(made, each)]
        loops = [each for each in around if isinstance(each, Loop | ast.While)]
        if len(loops) != 1 or not isinstance(loops[0], Loop) or callee(call) != "append":
            return True
        skips = (each for each in scope.preceding(call) if isinstance(each, ast.If) and leaves(each.body))
        branches = (each for each in (*around, *skips) if isinstance(each, ast.If))
        tests = [each.test for each in branches if not row_lists.appends_once([each], calls)]
        over_keys = words(text(loops[0].target))[-1:] == ("key",)
        if not over_keys and (not tests or any(in_a_loop_over_rows(scope, each, loops[0]) for each in tests)):
            return True
    return not calls


def _flag(scope: Scope, name: ast.Name, how: str, hops: int) -> Guard | None:
    if how == "truthy" and (step := row_lists.built(scope, name)) and not step.aligned:
        by_rows = not _selects_rows(scope.resolve(name)) and _rows_have_a_say(scope, name)
        return Guard("some", step.rows, True) if by_rows else None
    bindings = scope.bindings(name.id, name)
    if len(bindings) == 1 and bindings[0].kind == "value" and bindings[0].value and how == "truthy":
        return _guard(scope, bindings[0].value, hops - 1)
    if len(bindings) < 2 or not isinstance(start := bindings[0].value, ast.Constant):
        return None
    # `found = False`, then set inside a loop over the rows or under another guard.
    for binding in bindings[1:]:
        around = [each for each in scope.ancestors(binding.node) if not scope.inside(name, each)]
        loops = [each for each in around if isinstance(each, Loop) and position(each) > position(start)]
        if loops and type(start.value) in (bool, int):
            return Guard("every" if start.value else "some", row_lists.iterated(loops[-1].iter), True)
        for branch in around:
            if isinstance(branch, ast.If) and (guard := _guard(scope, branch.test, hops - 1)):
                return Guard(guard.kind, guard.rows, guard.wanted != bool(start.value), alone=False)
    return None

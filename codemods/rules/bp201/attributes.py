"""A field that an object is made without, and is given afterwards under a condition."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.flow import is_constructor
from ...analysis.guards import over_rows
from ...analysis.scope import Scope
from ...analysis.syntax import argument, assignment, callee, is_none, text
from ...edits import AddElse, Unwrap
from ...findings import Fix, Hazard
from .always import unconditional, without_flag
from .entries import Entry
from .filling import fill
from .producers import judge
from .reporting import change, combined, hazard


def find(scope: Scope) -> Iterator[Hazard]:
    for branch in scope.all(ast.If):
        if branch.orelse or not isinstance(branch.body[-1], ast.Assign) or scope.is_elif(branch):
            continue
        given = [each for statement in branch.body for each in _fields_given(scope, branch, statement)]
        decided = given and (scope.declared or over_rows(scope, branch.test))
        if decided and (found := _compare(scope, branch, [each for each in given if each[0] is given[0][0]])):
            yield found


def _fields_given(scope: Scope, branch: ast.If, statement: ast.stmt) -> Iterator[tuple[ast.Call, Entry]]:
    """The call that made the object, and the field. Its `key` is the statement, with `{}` for the value."""
    target, value = assignment(statement) or (None, None)
    holder, fields = target, {}
    if isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name) and value:
        holder, fields = target.value, {target.attr: (f"{text(target)} = {{}}", value)}
    elif (
        target
        and isinstance(value, ast.Call)
        and callee(value) == "replace"
        and [*map(text, value.args)] == [text(target)]
    ):
        call = f"{text(target)} = {text(value.func)}({text(target)}, "
        fields = {each.arg: (f"{call}{each.arg}={{}})", each.value) for each in value.keywords if each.arg}
    bindings = scope.bindings(holder.id, branch) if fields and isinstance(holder, ast.Name) else []
    made = bindings[0].value if bindings and bindings[0].node in list(scope.preceding(branch)) else None
    if (
        not (isinstance(made, ast.Call) and is_constructor(made))
        or made.args
        or not all(each.arg for each in made.keywords)
    ):
        return
    for name, (code, own) in fields.items():
        stores = [
            each for each in scope.all(ast.Attribute) if each.attr == name and isinstance(each.ctx, ast.Store)
        ]
        at_first = argument(made, None, name)
        if all(scope.inside(each, branch) for each in stores) and (at_first is None or is_none(at_first)):
            yield made, Entry(code, (name,), own)


def _compare(scope: Scope, branch: ast.If, given: list[tuple[ast.Call, Entry]]) -> Hazard | None:
    made, entries = given[0][0], [each for _, each in given]
    producer = judge(scope, branch.test, made, entries)
    if producer is None or any(producer.takes_none(scope, each.value) for each in entries):
        return None
    repairs = [unconditional(scope, producer, branch.test, each.value, taken_when=True) for each in entries]
    repair = combined([*repairs, Fix([Unwrap(branch)]), without_flag(scope, branch.test)])
    if repair is None or len(branch.body) > len(entries):
        fills = [fill(scope, producer, each) for each in entries]
        code = "\n".join(each.key.format(code) for each, (code, _) in zip(entries, fills, strict=True))
        repair = combined([*(entails for _, entails in fills), Fix([AddElse(branch, code)])])
    # The class decides what the field was: None, or a default of its own.
    changes = [
        change(producer, made, each, before=before) for each in entries for before in ("none", "missing")
    ]
    return hazard(branch, producer, entries, combined([repair, *changes]), before="none")

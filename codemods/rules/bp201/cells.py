"""Make one cell of a column give None for a row that lacks the value."""

from __future__ import annotations

import ast

from ...analysis.guards import Guard, Presence, field_asked, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    argument,
    callee,
    field_read,
    is_none,
    positional,
    root,
    substituted,
    text,
)
from ...analysis.uses import catches_missing
from ...edits import KEPT, Replace
from ...findings import Fix
from .reporting import combined

_REFUSE_NONE = ("float", "int", "len", "list", "tuple", "sum", "max", "min", "sorted", "dict")


def about(guard: Guard, row: str) -> Presence:
    assert guard.test and guard.row
    return guard.test._replace(subject=substituted(guard.test.subject, ast.Name(guard.row), row))


def spelled(scope: Scope, test: Presence) -> str:
    subject = scope.module.spell(test.subject)
    if test.key:
        return f"{scope.module.code(test.key)} in {subject}"
    return f"{subject} is not None" if test.how == "not none" else subject


def tolerant(scope: Scope, value: ast.expr, test: Presence) -> Fix | None:
    """Edits after which `value` gives None where `test` fails, if it is just the thing tested."""
    if text(value) == text(test.subject) and not test.key:
        return Fix([])
    if field_read(value) != field_asked(test):
        return None
    code = scope.module.code
    if isinstance(value, ast.Attribute):
        return Fix([Replace(value, f'getattr({code(value.value)}, "{value.attr}", None)')])
    if isinstance(value, ast.Subscript):
        return Fix([Replace(value, f"{scope.module.operand(value.value)}.get({code(value.slice)})")])
    assert isinstance(value, ast.Call)
    if len(value.args) > 1 + (callee(value) == "getattr") or callee(value) == "get":
        return Fix([])
    return Fix([Replace(value, f"{code(value)[:-1].rstrip(', ')}, None)")])


def for_every_row(scope: Scope, guard: Guard, values: ast.ListComp) -> Fix | None:
    fix = cell_for_every_row(scope, guard, values)
    caught = fix and fix.edits and catches_missing(scope, values)
    return (
        combined([fix, Fix([], ["a row without the value no longer raises the error that is caught here"])])
        if caught
        else fix
    )


def cell_for_every_row(scope: Scope, guard: Guard, values: ast.ListComp) -> Fix | None:
    """At most one edit, of the cell, after which a row that lacks the value gets None."""
    loop, cell = values.generators[0], values.elt
    if (
        len(values.generators) > 1
        or not isinstance(loop.target, ast.Name)
        or text(loop.iter) != text(guard.rows)
    ):
        return None
    if text(cell) == loop.target.id:
        return Fix([]) if guard.kind == "some" else None
    if not (guard.test and guard.row):
        return None
    test = about(guard, loop.target.id)
    if fix := tolerant(scope, cell, test):
        return fix
    if _is_none_without(cell, test):
        return Fix([]) if _spells(cell, test) else Fix([or_none(cell, spelled(scope, test))])
    parts = (each for each in ast.walk(cell) if isinstance(each, ast.expr))
    reads = [each for each in parts if (field_read(each) or text(each)) == field_asked(test)]
    if reads and guard.kind != "some" and all(_has_a_fallback(scope, each) for each in reads):
        return Fix([])
    if (
        test.how == "truthy"
        and reads
        and all(callee(scope.parent[each]) in ("float", "int") for each in reads)
    ):
        test = test._replace(how="not none")  # a zero is a value
    chooses = any(isinstance(each, ast.IfExp | ast.BoolOp) for each in ast.walk(cell))
    raised = not chooses and any(_raises_without(scope, each, test) for each in reads)
    # Where only some rows had to have the value, the cell has been computed for the others too: keep that.
    if not reads or (guard.kind == "some" and not (raised and test.key)):
        return None
    risks = [] if raised else [f"a row without the value now gets None, not `{scope.module.code(cell)}`"]
    return Fix([or_none(cell, spelled(scope, test))], risks)


def _has_a_fallback(scope: Scope, read: ast.expr) -> bool:
    """Whether the author has said what a row without the value gets, as in `row.get("k", 0)`."""
    above = scope.parent[read]
    either = isinstance(above, ast.BoolOp) and isinstance(above.op, ast.Or) and read is above.values[0]
    either |= (
        isinstance(above, ast.Compare)
        and is_none(above.comparators[0])
        and isinstance(scope.parent[above], ast.ListComp)
    )
    default = argument(read, 1) if isinstance(read, ast.Call) and callee(read) == "get" else None
    return (either and not isinstance(read, ast.Subscript)) or (default is not None and not is_none(default))


def _raises_without(scope: Scope, read: ast.expr, test: Presence) -> bool:
    """Whether a row that fails the test would evidently have raised here, so that no old value changes."""
    if test.key:
        return isinstance(read, ast.Subscript) or (callee(read) == "pop" and len(positional(read)) == 1)
    above = scope.parent[read]
    library = isinstance(above, ast.Call) and scope.dotted(root(above)) == "torch"
    refused = isinstance(above, ast.Attribute | ast.Subscript | ast.BinOp) or callee(above) in _REFUSE_NONE
    return test.how == "not none" and (refused or library)


def _is_none_without(cell: ast.expr, test: Presence) -> bool:
    """Whether the cell asks the same of the same field, and gives None if it is not so."""
    own = presence(cell.test) if isinstance(cell, ast.IfExp) else None
    if not (own and isinstance(cell, ast.IfExp) and is_none(cell.orelse if own.wanted else cell.body)):
        return False
    return (own.how, field_asked(own)) == (test.how, field_asked(test))


def _spells(cell: ast.expr, test: Presence) -> bool:
    """Whether the cell's own test reads the field as the guard does. Another read might raise."""
    own = presence(getattr(cell, "test", cell))
    return own is not None and text(own.subject) == text(test.subject)


def or_none(cell: ast.expr, condition: str) -> Replace:
    kept = f"({KEPT})" if isinstance(cell, ast.IfExp | ast.Lambda) else KEPT
    return Replace(cell, f"{kept} if {condition} else None", keep=cell)

"""The repair that makes a value right for every input, so that it needs no condition."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ...analysis import rows as row_lists
from ...analysis.guards import Guard, over_rows, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    is_empty,
    is_path,
    substituted,
    text,
)
from ...analysis.uses import catches_missing
from ...edits import KEPT, AddElse, DropFilters, Replace, ReplaceStatement
from ...findings import Fix
from .cells import about, cell_for_every_row, for_every_row, or_none, spelled, tolerant
from .counting import is_there
from .producers import Producer
from .reporting import combined


def unconditional(
    scope: Scope, producer: Producer, test: ast.expr, value: ast.expr, *, taken_when: bool
) -> Fix | None:
    """What it takes for `value`, now used when `test` is `taken_when`, to be right for every input."""
    if producer.is_row:
        own = presence(test)
        return (
            tolerant(scope, value, own) if own and own.wanted == taken_when and own.how != "truthy" else None
        )
    guard = producer.guard
    if guard is None or not guard.alone or guard.wanted != taken_when:
        return None
    if not _takes_any_cells(scope, producer, guard, value):
        return None
    items = row_lists.unwrapped(value)
    made = scope.resolve(items)
    if isinstance(items, ast.Call) and callee(items) in ("list", "tuple") and len(items.args) == 1:
        items = items.args[0]
        made = scope.resolve(items)
    whole = producer.has_whole(scope, items)
    if isinstance(made, ast.ListComp) and len(made.generators) == 1 and made.generators[0].ifs and not whole:
        unshared = made is items or _is_only_read_by(scope, items, test)
        return _unfiltered(scope, made) if unshared else None
    if isinstance(items, ast.ListComp):
        return for_every_row(scope, guard, items) if is_there(scope, guard.rows, test) else None
    step = row_lists.built(scope, items)
    if step and not step.aligned and not whole and isinstance(items, ast.Name):
        return _always_appended(scope, items, test)
    is_list = whole if step else is_guarded_list(scope, guard, items)
    ready = (
        isinstance(items, ast.Name) and _is_always_bound(scope, items, test) and is_there(scope, items, test)
    )
    return Fix([]) if is_list and ready else None


def _takes_any_cells(scope: Scope, producer: Producer, guard: Guard, value: ast.expr) -> bool:
    """Whether the value is a column of the kind that the mapping needs, whatever is in its cells."""
    made = scope.resolve(value)
    if producer.destination.tensors_only:
        return row_lists.non_tensor_items(made) is not None and guard.kind != "some"
    if row_lists.non_tensor_items(made) and guard.kind == "some":
        return False  # it can't be made of no rows, which the condition kept from it
    if row_lists.object_array_items(value):
        return (
            guard.test is not None and guard.test.how != "truthy"
        )  # empty lists would give it a second axis
    return not producer.destination.object_arrays or row_lists.is_object_array(made)


def for_other_rows(
    scope: Scope, producer: Producer, guard: Guard, value: ast.expr, at: ast.AST
) -> tuple[str, Fix] | None:
    """Code for the value where the first row, or any one, lacks it. The other rows may still have theirs."""
    if not guard.alone or not _takes_any_cells(scope, producer, guard, value):
        return None
    made = _as_a_comprehension(scope, value) or scope.resolve(value)
    items = row_lists.unwrapped(made)
    ready = isinstance(value, ast.Name) and is_there(scope, value, at)
    if ready and text(row_lists.iterated(items if is_path(items) else value)) == text(guard.rows):
        return (
            (text(value), Fix([])) if items is made and not scope.annotation(value).count("Tensor") else None
        )
    fix = cell_for_every_row(scope, guard, items) if isinstance(items, ast.ListComp) else None
    if fix is None or not isinstance(items, ast.ListComp) or items.generators[0].ifs:
        return None
    if ready:
        return text(value), fix
    free = (
        each
        for each in ast.walk(made)
        if isinstance(each, ast.Name) and each.id != text(items.generators[0].target)
    )
    if not all(is_there(scope, each, at) for each in free):
        return None
    cell = scope.module.code(items.elt)
    for edit in fix.edits:
        cell = edit.code.replace(KEPT, cell) if isinstance(edit, Replace) else cell
    copy = made if text(items.elt) == text(items.generators[0].target) else substituted(made, items.elt, KEPT)
    if catches_missing(scope, made):
        fix = fix._replace(edits=[])  # the handler goes on getting the error of a row without the value
    return scope.module.spell(copy).replace(KEPT, cell), fix


def _as_a_comprehension(scope: Scope, value: ast.expr) -> ast.ListComp | None:
    """The list that a loop with nothing but one `append` makes."""
    calls = row_lists.additions(scope, value) if is_empty(scope.resolve(value)) else []
    loop = (
        scope.parent[scope.statement(calls[0])] if len(calls) == 1 and callee(calls[0]) == "append" else None
    )
    if not isinstance(loop, ast.For) or len(loop.body) > 1:
        return None
    return ast.ListComp(calls[0].args[0], [ast.comprehension(loop.target, loop.iter, [], 0)])


def widened(scope: Scope, producer: Producer, values: Sequence[ast.expr]) -> tuple[Producer, Fix] | None:
    """Have `setting and "k" in rows[0]` ask any row, where all that depends on it are these values."""
    test, guard = producer.test, producer.guard
    if not (guard and guard.kind != "some" and isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return None
    part, *others = (each for each in test.values if over_rows(scope, each))
    own = over_rows(scope, part)
    if (
        others
        or not (own and own.alone and own.wanted and own.test and own.row)
        or isinstance(part, ast.Name)
    ):
        return None
    lists = [row_lists.unwrapped(each) for each in values if _takes_any_cells(scope, producer, own, each)]
    cells = [for_every_row(scope, own, each) for each in lists if isinstance(each, ast.ListComp)]
    row = scope.fresh("row", "each") if own.row == "_" else own.row
    asked = spelled(scope, about(own, row))
    fix = combined([*cells, Fix([Replace(part, f"any({asked} for {row} in {scope.module.code(own.rows)})")])])
    return (
        (producer._replace(guard=guard._replace(kind="some")), fix)
        if fix and len(cells) == len(values)
        else None
    )


def realigned(scope: Scope, value: ast.expr) -> Fix | None:
    """Store a list with a place for every row, where the filtered one has other uses."""
    made = scope.resolve(value)
    if not isinstance(made, ast.ListComp) or len(made.generators) > 1:
        return None
    if made is value:
        return _unfiltered(scope, made)
    loop, module = made.generators[0], scope.module
    if not scope.unchanged(loop.iter, value):
        return None
    cell = f"{module.operand(made.elt)} if {_all_of(scope, loop.ifs)} else None"
    whole = f"[{cell} for {module.code(loop.target)} in {module.operand(loop.iter)}]"
    return Fix([Replace(value, whole)], lengthens=True)


def _all_of(scope: Scope, tests: Sequence[ast.expr]) -> str:
    return " and ".join(map(scope.module.conjunct if len(tests) > 1 else scope.module.code, tests))


def is_guarded_list(scope: Scope, guard: Guard | None, value: ast.expr) -> bool:
    items = row_lists.iterated(row_lists.unwrapped(value))
    return text(items) == text(guard.rows) if guard else scope.annotation(items).lower().startswith("list")


def _is_always_bound(scope: Scope, name: ast.Name, at: ast.expr) -> bool:
    binding = scope.definition(name)
    if binding is None:
        return False
    return binding.kind == "parameter" or any(each is binding.node for each in scope.preceding(at))


def _is_only_read_by(scope: Scope, name: ast.expr, test: ast.expr) -> bool:
    others = (each for each in scope.occurrences(name) if each is not name)
    return all(
        scope.inside(each, test) or getattr(scope.parent[each], "attr", "") == "append" for each in others
    )


def _always_appended(scope: Scope, name: ast.Name, test: ast.expr) -> Fix | None:
    """Give `for row in rows: if ...: found.append(...)` an `else` that keeps the row's place."""
    calls = row_lists.additions(scope, name)
    branch = scope.parent[scope.statement(calls[0])]
    loop = scope.parent.get(branch)
    if not (isinstance(branch, ast.If) and isinstance(loop, ast.For) and loop in scope.preceding(test)):
        return None
    exits = any(isinstance(each, ast.Continue | ast.Break) for each in ast.walk(loop))
    if len(calls) > 1 or callee(calls[0]) != "append" or branch.orelse or exits:
        return None
    return (
        Fix([AddElse(branch, f"{name.id}.append(None)")], lengthens=True)
        if _is_only_read_by(scope, name, test)
        else None
    )


def _unfiltered(scope: Scope, values: ast.ListComp) -> Fix:
    """Keep a place for the rows that the filter left out."""
    filters = values.generators[0].ifs
    test = presence(filters[0]) if len(filters) == 1 else None
    simple = tolerant(scope, values.elt, test) if test and test.wanted and test.how != "truthy" else None
    edits = simple.edits if simple else [or_none(values.elt, _all_of(scope, filters))]
    return Fix([*edits, DropFilters(values)], lengthens=True)


def without_flag(scope: Scope, test: ast.expr) -> Fix:
    """Remove a flag that nothing will read once its one test is gone."""
    flag = test.operand if isinstance(test, ast.UnaryOp) else test
    binding = scope.definition(flag)
    if (
        binding is None
        or not is_path(flag)
        or scope.outer is None
        or callee(binding.value) not in ("any", "all")
    ):
        return Fix([])
    inner = (each for each in scope.module.scopes if each.outer is scope)
    unread = len(scope.occurrences(flag)) == 1 and not any(each.occurrences(flag) for each in inner)
    own = assignment(binding.node)
    return Fix(
        [ReplaceStatement(scope.statement(binding.node), "")]
        if unread and own and own[1] is binding.value
        else []
    )

"""The two repairs: make a value hold for every input, or put a fill where it was missing."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from ...analysis import rows as row_lists
from ...analysis.guards import Guard, Presence, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    contains,
    is_none,
    is_path,
    item_read,
    listed,
    receiver,
    substituted,
    text,
    words,
)
from ...edits import KEPT, AddElse, DropFilters, Edit, Replace, ReplaceStatement
from ...findings import Change, Fix, Hazard
from .entries import Entry
from .producers import Producer

_TENSOR_MAKERS = ("cat", "concat", "stack", "tensor", "as_tensor", "from_numpy", "zeros", "zeros_like")
_SKIPPED = "the list gets a None for each row that it used to skip"


def combined(fixes: Iterable[Fix | None]) -> Fix | None:
    """All of them, or None if any one is not possible."""
    edits: list[Edit] = []
    risks: list[str] = []
    changes: list[Change] = []
    for fix in fixes:
        if fix is None:
            return None
        edits += fix.edits
        risks += [risk for risk in fix.risks if risk not in risks]
        changes += [change for change in fix.changes if change not in changes]
    return Fix(edits, risks, changes)


def change(producer: Producer, mapping: ast.expr, entry: Entry, *, was_none: bool = False) -> Fix:
    made = Change(
        mapping, entry.names, "none" if was_none else "missing", "none" if producer.is_row else "rows"
    )
    if entry.names == (entry.key,):
        return Fix([], [unspelled(entry.key)], [made._replace(keys=())])
    return Fix([], changes=[made])


def unspelled(key: str) -> str:
    return f"the key `{key}` is not spelled out here, so the code that reads it can't all be found"


def hazard(
    node: ast.expr | ast.stmt,
    producer: Producer,
    entries: Sequence[Entry],
    fix: Fix | None,
    *,
    was_none: bool = False,
) -> Hazard:
    names = list(dict.fromkeys(f"`{name}`" for each in entries for name in each.names))
    keys, are = listed(names or ["a key"]), "are" if len(names) > 1 else "is"
    also = [each.value for each in entries]
    if producer.is_row:
        message = f"{keys} {are} in some rows and not in others, so the keys of a batch depend on its rows"
        return Hazard(
            node, message, "give every row the same keys, with None where it lacks a value", fix, also
        )
    deciders = {
        "some": "whether any row has data",
        "every": "whether every row has data",
        "first": "its first row",
    }
    decider = deciders[producer.guard.kind] if producer.guard else "a condition"
    state = "None or one value per row" if was_none else "in a shard or not"
    message = f"{keys} {are} {state}, depending on {decider}, so shards do not merge row for row"
    advice = "always give one entry per row, with None where a row lacks the value"
    if fix is None:
        advice += "; where it must be a tensor, fill in a default or declare the field with `Fill`"
    return Hazard(node, message, advice, fix, also)


def fill(scope: Scope, producer: Producer, entry: Entry, at: ast.AST | None = None) -> tuple[str, Fix | None]:
    """Code for a key that no row has, and what using it entails. It goes at the test, or else `at`."""
    if not entry.names or producer.destination.tensors_only:
        return "", None
    if producer.is_row or isinstance(entry.value, ast.Constant):
        return "None", Fix([])
    step = row_lists.built(scope, entry.value)
    aligning = _realigned(scope, entry.value) if step and not step.aligned else Fix([])
    if producer.size is None or aligning is None:
        return "", None
    if _is_a_tensor(scope, entry.value) and not scope.declared:
        return "", None  # a list of None in one shard would still not merge with a tensor in another
    if at and producer.guard and not scope.unchanged(producer.guard.rows, at):
        return "", None
    risks = list(aligning.risks)
    computed = isinstance(scope.resolve(entry.value), ast.Call) or "Tensor" in scope.annotation(entry.value)
    if (
        not (step or row_lists.is_fill(entry.value))
        and not _is_guarded_list(scope, producer.guard, entry.value)
        and (computed or not scope.declared)
    ):
        risks.append(
            f"`{entry.names[0]}` is not evidently one entry per row, so its fill may not merge with it"
        )
    if producer.destination.object_arrays or row_lists.object_array_items(scope.resolve(entry.value)):
        numpy, imports = scope.module.reference("numpy", None, "np")
        return f"{numpy}.full({producer.size}, None, dtype=object)", Fix([*imports, *aligning.edits], risks)
    return f"[None] * {producer.size}", Fix(aligning.edits, risks)


def _realigned(scope: Scope, value: ast.expr) -> Fix | None:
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
    return Fix([Replace(value, whole)], [_SKIPPED])


def _all_of(scope: Scope, tests: Sequence[ast.expr]) -> str:
    return " and ".join(map(scope.module.operand if len(tests) > 1 else scope.module.code, tests))


def _is_a_tensor(scope: Scope, value: ast.expr) -> bool:
    made = (
        [each.value for each in scope.bindings(value.id, value)] if isinstance(value, ast.Name) else [value]
    )
    calls = (node for each in made if isinstance(each, ast.Call) for node in (each, receiver(each)))
    return any(callee(node) in _TENSOR_MAKERS or "pad" in words(callee(node)) for node in calls)


def _is_guarded_list(scope: Scope, guard: Guard | None, value: ast.expr) -> bool:
    items = row_lists.iterated(row_lists.object_array_items(value) or value)
    return text(items) == text(guard.rows) if guard else scope.annotation(items).lower().startswith("list")


def unconditional(
    scope: Scope, producer: Producer, test: ast.expr, value: ast.expr, *, taken_when: bool
) -> Fix | None:
    """What it takes for `value`, now used when `test` is `taken_when`, to be right for every input."""
    if producer.is_row:
        own = presence(test)
        return (
            _tolerant(scope, value, own) if own and own.wanted == taken_when and own.how != "truthy" else None
        )
    guard = producer.guard
    if guard is None or not guard.alone or guard.wanted != taken_when or producer.destination.tensors_only:
        return None
    items = row_lists.object_array_items(value) or value
    if items is not value and (guard.test is None or guard.test.how == "truthy"):
        return None  # an array of empty lists would get a second axis
    made = scope.resolve(items)
    if items is value and producer.destination.object_arrays and not row_lists.object_array_items(made):
        return None
    if isinstance(items, ast.Call) and callee(items) in ("list", "tuple") and len(items.args) == 1:
        items = items.args[0]
        made = scope.resolve(items)
    if isinstance(made, ast.ListComp) and len(made.generators) == 1 and made.generators[0].ifs:
        unshared = made is items or _is_only_read_by(scope, items, test)
        return _unfiltered(scope, made) if unshared else None
    if isinstance(items, ast.ListComp):
        return _for_every_row(scope, guard, items)
    step = row_lists.built(scope, items)
    if step and not step.aligned and isinstance(items, ast.Name):
        return _always_appended(scope, items, test)
    is_list = step.aligned if step else _is_guarded_list(scope, guard, items)
    ready = isinstance(items, ast.Name) and _is_always_bound(scope, items, test)
    return Fix([]) if is_list and ready else None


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
        Fix([AddElse(branch, f"{name.id}.append(None)")], [_SKIPPED])
        if _is_only_read_by(scope, name, test)
        else None
    )


def _tolerant(scope: Scope, value: ast.expr, test: Presence) -> Fix | None:
    """Edits after which `value` gives None where `test` fails, if it is just the thing tested."""
    tested = (test.subject, test.key) if test.key else item_read(test.subject)
    read = item_read(value)
    if text(value) == text(test.subject) and not test.key:
        return Fix([])
    if not (tested and read and [*map(text, tested)] == [*map(text, read)]):
        return None
    if isinstance(value, ast.Subscript):
        return Fix([Replace(value, f"{scope.module.operand(read[0])}.get({scope.module.code(read[1])})")])
    return Fix([]) if callee(value) == "get" else None


def _for_every_row(scope: Scope, guard: Guard, values: ast.ListComp) -> Fix | None:
    loop, cell = values.generators[0], values.elt
    if len(values.generators) > 1 or not isinstance(loop.target, ast.Name):
        return None
    row = loop.target.id
    if text(cell) == row:
        return Fix([]) if text(loop.iter) == text(guard.rows) and guard.kind == "some" else None
    if not (guard.test and guard.row) or text(loop.iter) != text(guard.rows):
        return None
    test = guard.test._replace(subject=substituted(guard.test.subject, ast.Name(guard.row), row))
    if fix := _tolerant(scope, cell, test):
        return fix
    if _is_none_without(cell, test):
        return Fix([])
    needed = ast.Subscript(test.subject, test.key) if test.key else test.subject
    # Where only some rows had to have the value, the cell has been computed for the others too: keep that.
    if not contains(cell, needed) or (guard.kind == "some" and not test.key):
        return None
    subject = scope.module.spell(test.subject)
    condition = {"not none": f"{subject} is not None", "truthy": subject}.get(test.how)
    condition = condition or f"{scope.module.code(test.key or cell)} in {subject}"
    return Fix([_or_none(cell, condition)])


def _is_none_without(cell: ast.expr, test: Presence) -> bool:
    """Whether the cell makes this very test itself. Any other might raise for a row that lacks the value."""
    own = presence(cell.test) if isinstance(cell, ast.IfExp) else None
    if not (own and isinstance(cell, ast.IfExp) and is_none(cell.orelse if own.wanted else cell.body)):
        return False
    return len({(each.how, text(each.subject), each.key and text(each.key)) for each in (own, test)}) == 1


def _or_none(cell: ast.expr, condition: str) -> Replace:
    kept = f"({KEPT})" if isinstance(cell, ast.IfExp | ast.Lambda) else KEPT
    return Replace(cell, f"{kept} if {condition} else None", keep=cell)


def _unfiltered(scope: Scope, values: ast.ListComp) -> Fix:
    """Keep a place for the rows that the filter left out."""
    filters = values.generators[0].ifs
    test = presence(filters[0]) if len(filters) == 1 else None
    simple = _tolerant(scope, values.elt, test) if test and test.wanted and test.how != "truthy" else None
    edits = simple.edits if simple else [_or_none(values.elt, _all_of(scope, filters))]
    return Fix([*edits, DropFilters(values)], [_SKIPPED])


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

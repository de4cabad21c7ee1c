"""Keys that are taken out again: by a conditional `pop` or `del`, or by a filter on a dict's items."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Literal

from ...analysis import rows as row_lists
from ...analysis.flow import destination
from ...analysis.guards import over_rows, presence
from ...analysis.scope import Scope
from ...analysis.syntax import argument, assignment, callee, contains, is_path, item_read, receiver, text
from ...edits import KEPT, ChangeArguments, DropFilters, Edit, Replace, ReplaceStatement, Unwrap
from ...findings import Change, Fix, Hazard
from .always import unconditional, without_flag
from .cells import or_none
from .entries import Entry, display_entries, entries_before, entry, removal
from .filling import fill
from .producers import Producer, is_row_class, judge, may_matter
from .reporting import change, combined, hazard


def find(scope: Scope) -> Iterator[Hazard]:
    removes = ".pop(" in scope.text or "del " in scope.text
    found = [
        *(_removed(scope, branch) for branch in scope.all(ast.If) if removes),
        *(_pruned(scope, loop) for loop in scope.all(ast.For) if removes),
        *(_filtered(scope, each) for each in scope.all(ast.DictComp) if each.generators[0].ifs),
    ]
    if scope.declared or is_row_class(scope):
        found += [_skipped_in_a_loop(scope, branch) for branch in scope.all(ast.If)]
        found += [_excluded(scope, call) for call in scope.all(ast.Call)]
    yield from filter(None, found)


def _removed(scope: Scope, branch: ast.If) -> Hazard | None:
    removals = {
        each: pair for each in (*branch.body, *branch.orelse) if (pair := removal(each)) and is_path(pair[0])
    }
    if not removals or not may_matter(scope, branch.test):
        return None
    holder = next(iter(removals.values()))[0]
    before = entries_before(scope, holder, branch)
    entries = {}
    for statement, (owner, key) in removals.items():
        for name, each in entry(scope, key, ast.Subscript(owner, key)).items():
            known = before.get(name) or before.get(each.names[0])
            if text(owner) == text(holder) and (known or not _only_asks_for_it(branch.test, holder)):
                entries[statement] = each._replace(value=known.value) if known else each
    producer = _judge_removal(scope, branch, holder, list(entries.values())) if entries else None
    if producer is None:
        return None
    changes = [change(producer, holder, each) for each in entries.values()]
    only = list(entries) == branch.body and not branch.orelse and not scope.is_elif(branch)
    if only and all(_is_whole(scope, producer, branch.test, each) for each in entries.values()):
        loop = scope.parent[branch]
        idle = loop if isinstance(loop, ast.For) and loop.body == [branch] and not loop.orelse else branch
        repairs: list[Fix | None] = [Fix([ReplaceStatement(idle, "")]), without_flag(scope, branch.test)]
    else:
        repairs = []
        for statement, each in entries.items():
            code, entails = fill(scope, producer, each)
            repairs += [
                entails,
                Fix([ReplaceStatement(statement, f"{scope.module.code(holder)}[{each.key}] = {code}")]),
            ]
    found = hazard(branch, producer, list(entries.values()), combined([*repairs, *changes]))
    return found._replace(also=[*entries, *(each.value for each in entries if isinstance(each, ast.Expr))])


def _pruned(scope: Scope, loop: ast.For) -> Hazard | None:
    """`for key in list(out): if out[key] is None: del out[key]`, or the same for columns with no value."""
    branch = loop.body[0]
    if len(loop.body) > 1 or not isinstance(branch, ast.If) or len(branch.body) > 1 or branch.orelse:
        return None
    over, removed_item = row_lists.iterated(loop.iter), removal(branch.body[0])
    if removed_item is None or text(receiver(over, "keys", "items") or over) != text(removed_item[0]):
        return None
    values = [text(ast.Subscript(*removed_item)), *map(text, getattr(loop.target, "elts", [])[1:])]
    own, guard = presence(branch.test), over_rows(scope, branch.test)
    if own and own.how == "not none" and not own.wanted and text(own.subject) in values:
        counts = scope.declared or is_row_class(scope)
        return (
            _drops_none_hazard(scope, loop, removed_item[0], [ReplaceStatement(loop, "")], [])
            if counts
            else None
        )
    if not (guard and guard.alone and not guard.wanted and text(guard.rows) in values):
        return None
    columns = entries_before(scope, removed_item[0], loop).values()
    removed = Entry("", tuple(name for each in columns for name in each.names), guard.rows)
    producer = judge(scope, branch.test, removed_item[0], [removed])
    if producer is None:
        return None
    fix = Fix([ReplaceStatement(loop, "")], changes=[_change(loop, removed_item[0], (), "rows")])
    return hazard(loop, producer._replace(is_row=False), [removed], fix)


def _only_asks_for_it(test: ast.expr, holder: ast.expr) -> bool:
    """`if "k" in out: del out["k"]` leaves every mapping without the key."""
    own = presence(test)
    return own is not None and own.how == "key" and text(own.subject) == text(holder)


def _judge_removal(scope: Scope, branch: ast.If, holder: ast.expr, entries: list[Entry]) -> Producer | None:
    guard = over_rows(scope, branch.test)
    column = item_read(guard.rows) if guard else None
    if guard and column and text(column[0]) == text(holder):
        entries = [each._replace(value=guard.rows) for each in entries]
    return judge(scope, branch.test, holder, entries)


def _is_whole(scope: Scope, producer: Producer, test: ast.expr, removed: Entry) -> bool:
    """Whether the value that is thrown away would do as it is."""
    if producer.is_row:
        own = presence(test)
        return own is not None and own.how == "not none" and not own.wanted
    guard, step = producer.guard, row_lists.built(scope, removed.value)
    return bool(
        guard and guard.alone and not guard.wanted and (step.aligned if step else item_read(guard.rows))
    )


def _filtered(scope: Scope, mapping: ast.DictComp) -> Hazard | None:
    loop = mapping.generators[0]
    test = loop.ifs[0]
    entries = list(entry(scope, mapping.key, mapping.value).values())
    if len(mapping.generators) > 1:
        return None
    tests = [part for each in loop.ifs for part in _conjuncts(each)]
    if dropping := next((each for each in tests if _drops_none(each, mapping.value)), None):
        return _without_nones(scope, mapping, entries, _keeping_nones(scope, mapping, dropping, tests))
    if len(loop.ifs) > 1:
        return None
    listed = scope.resolve(receiver(loop.iter, "items") or loop.iter)
    columns = list((display_entries(scope, listed) or {}).values())
    guard = over_rows(scope, test)
    if guard and columns and text(guard.rows) == text(mapping.value):
        # `{k: v for k, v in columns.items() if any(v)}`
        entries = [Entry("", tuple(name for each in columns for name in each.names), mapping.value)]
    producer = judge(scope, test, mapping, entries) if entries else None
    if producer is None:
        return None
    whole = guard is not None and guard.alone and guard.wanted and text(guard.rows) == text(mapping.value)
    repair = Fix([]) if whole else unconditional(scope, producer, test, mapping.value, taken_when=True)
    if repair is None:
        code, repair = fill(scope, producer, entries[0])
        value = f"{scope.module.operand(mapping.value)} if {scope.module.code(test)} else {code}"
        repair = combined([repair, Fix([Replace(mapping.value, value)])])
    fix = combined(
        [
            repair,
            Fix([_keep_all(mapping) if whole else DropFilters(mapping)]),
            change(producer, mapping, entries[0]),
        ]
    )
    return hazard(mapping, producer, entries, fix)


def _keep_all(mapping: ast.DictComp) -> Edit:
    """Without its filter, a comprehension may be a plain copy."""
    loop = mapping.generators[0]
    original = receiver(loop.iter, "items")
    if original is None or text(loop.target) != f"({text(mapping.key)}, {text(mapping.value)})":
        return DropFilters(mapping)
    new = isinstance(original, ast.Dict) or callee(original) in ("dict", "asdict", "_asdict", "model_dump")
    return Replace(mapping, KEPT if new else f"dict({KEPT})", keep=original)


def _drops_none(test: ast.expr, value: ast.expr) -> bool:
    own = presence(test)
    return bool(own and own.how == "not none" and own.wanted and contains(value, own.subject))


def _conjuncts(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def _keeping_nones(
    scope: Scope, mapping: ast.DictComp, dropping: ast.expr, tests: list[ast.expr]
) -> list[Edit]:
    """Take out the one filter, and spare a None the other filters and any conversion."""
    code, own, value = scope.module.code, presence(dropping), mapping.value
    assert own is not None
    edits: list[Edit] = []
    if text(value) != text(own.subject):
        edits.append(or_none(value, code(dropping)))
    rest = [each for each in tests if each is not dropping]
    if not rest:
        return [*edits, DropFilters(mapping) if edits else _keep_all(mapping)]
    spared = [
        f"({code(own.subject)} is None or {code(each)})"
        if contains(each, own.subject)
        else scope.module.conjunct(each)
        for each in rest
    ]
    return [*edits, DropFilters(mapping, instead=" and ".join(spared))]


def _without_nones(
    scope: Scope, mapping: ast.DictComp, entries: list[Entry], edits: list[Edit]
) -> Hazard | None:
    names = [name for each in entries for name in each.names]
    if not (scope.declared or is_row_class(scope)):
        listed = scope.resolve(receiver(mapping.generators[0].iter, "items") or mapping)
        values = list((display_entries(scope, listed) or {}).values())
        tests = [each.value.test for each in values if isinstance(each.value, ast.IfExp)]
        tests += [each.value for each in values] or mapping.generators[0].ifs
        if not any(judge(scope, test, mapping, values or entries) for test in tests):
            return None
    return _drops_none_hazard(scope, mapping, mapping, edits, names)


def _skipped_in_a_loop(scope: Scope, branch: ast.If) -> Hazard | None:
    """`for k, v in ...: if v is not None: out[k] = v`, or the same with a `continue`."""
    own = presence(branch.test)
    if not isinstance(scope.parent[branch], ast.For) or own is None or own.how != "not none" or branch.orelse:
        return None
    skips = isinstance(branch.body[0], ast.Continue) and not own.wanted
    block = scope.following(branch) if skips else branch.body
    target, value = (assignment(block[0]) if len(block) == 1 else None) or (None, None)
    if (
        not (isinstance(target, ast.Subscript) and value and text(value) == text(own.subject))
        or own.wanted == skips
    ):
        return None
    if entry(scope, target.slice, value):
        return None  # the keys are spelled out, so this is a branch like any other
    return _drops_none_hazard(
        scope, branch, target.value, [ReplaceStatement(branch, "") if skips else Unwrap(branch)], []
    )


def _excluded(scope: Scope, call: ast.Call) -> Hazard | None:
    flag = argument(call, None, "exclude_none")
    if isinstance(flag, ast.Constant) and flag.value is True:
        return _drops_none_hazard(scope, call, call, [ChangeArguments(call, drop=("exclude_none",))], [])
    return None


def _drops_none_hazard(
    scope: Scope, node: ast.expr | ast.stmt, mapping: ast.expr, edits: list[Edit], names: list[str]
) -> Hazard | None:
    if not scope.declared and not destination(scope, mapping).is_data:
        return None
    fix = Fix(edits, changes=[_change(node, mapping, names or _optional_fields(scope), "none")])
    message = "a field that is None is left out, so the keys depend on the data"
    return Hazard(node, message, "keep every key, with None as its value", fix)


def _change(
    edited: ast.AST, mapping: ast.expr, keys: Sequence[str], after: Literal["none", "rows"]
) -> Change:
    removed = ast.walk(edited) if isinstance(edited, ast.For) else ()
    return Change(
        mapping, tuple(keys), "missing", after, mended=tuple(e for e in removed if isinstance(e, ast.expr))
    )


def _optional_fields(scope: Scope) -> list[str]:
    fields = (each for each in (scope.owner.body if scope.owner else ()) if isinstance(each, ast.AnnAssign))
    return [
        text(each.target)
        for each in fields
        if any(word in text(each) for word in ("None", "Optional", "Any"))
    ]

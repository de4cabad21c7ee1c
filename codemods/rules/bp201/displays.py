"""Two displays with different keys, chosen by an early return or by a conditional expression."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis.scope import Scope
from ...analysis.syntax import callee, is_path, text
from ...edits import KEPT, AddItems, ChangeArguments, Insert, Replace
from ...findings import Fix, Hazard
from .entries import Entries, Entry, display_entries, entries_before, is_complete, is_display, lacks
from .filling import change, combined, fill, hazard, unconditional, without_flag
from .producers import Producer, judge, may_matter


def find(scope: Scope) -> Iterator[Hazard]:
    for choice in scope.all(ast.IfExp):
        if found := _compare(scope, choice, choice.body, choice.orelse):
            yield found
    for branch in scope.all(ast.If):
        if isinstance(early := branch.body[-1], ast.Return) and early.value:
            for late in _later_returns(scope, [*branch.orelse, *_rest(scope, branch)]):
                if late.value and (found := _compare(scope, branch, early.value, late.value)):
                    yield found
                    break


def _rest(scope: Scope, branch: ast.If) -> list[ast.stmt]:
    above = scope.parent[branch]
    return [*scope.following(branch), *(_rest(scope, above) if isinstance(above, ast.If) else ())]


def _later_returns(scope: Scope, block: list[ast.stmt]) -> Iterator[ast.Return]:
    """The final return, then the early ones before it that the rows also decide."""
    if final := _final_return(block):
        yield final
    for branch in (each for each in block if isinstance(each, ast.If)):
        if isinstance(early := branch.body[-1], ast.Return) and may_matter(scope, branch.test):
            yield early
        yield from _later_returns(scope, branch.orelse)


def _final_return(block: list[ast.stmt]) -> ast.Return | None:
    for statement in block:
        if isinstance(statement, ast.If) and (inner := _final_return(statement.orelse)):
            return inner
        if isinstance(statement, ast.Return):
            return statement
    return None


def _unwrapped(node: ast.expr) -> ast.expr:
    """The mapping in `Batch({...})` or `({...}, extra)`."""
    inner = node.elts if isinstance(node, ast.Tuple) else getattr(node, "args", [])
    return inner[0] if isinstance(inner, list) and inner and isinstance(inner[0], ast.Dict) else node


def _entries(scope: Scope, node: ast.expr) -> Entries | None:
    return entries_before(scope, node, node) if isinstance(node, ast.Name) else display_entries(scope, node)


def _compare(scope: Scope, choice: ast.If | ast.IfExp, first: ast.expr, second: ast.expr) -> Hazard | None:
    if callee(first) != callee(second) and "dict" not in (callee(first), callee(second)):
        return None
    sides = [_unwrapped(first), _unwrapped(second)]
    if not all(is_display(side) or isinstance(side, ast.Name) for side in sides) or text(sides[0]) == text(
        sides[1]
    ):
        return None
    if not may_matter(scope, choice.test):
        return None
    one, other = (_entries(scope, side) or {} for side in sides)
    if any(not each.names for name, each in (one | other).items() if (name in one) != (name in other)):
        return None
    uneven = [_lacking(one, other), _lacking(other, one)]
    entries = [*uneven[0].values(), *uneven[1].values()]
    fuller = sides[1] if uneven[0] else sides[0]
    producer = judge(scope, choice.test, fuller, entries) if entries else None
    if producer is None or (isinstance(choice, ast.If) and not (one and other) and not producer.guard):
        return None
    if producer.is_row:
        uneven = [
            {name: e for name, e in lack.items() if name not in own}
            for lack, own in zip(uneven, (one, other), strict=True)
        ]
        entries = [*uneven[0].values(), *uneven[1].values()]
    if not entries:
        return None
    was_none = all(name in one and name in other for lack in uneven for name in lack)
    repair = _drop_condition(scope, choice, producer, uneven, (one, other)) or combined(
        _fill_in(scope, producer, side, own, lack)
        for side, own, lack in zip(sides, (one, other), uneven, strict=True)
    )
    changes = [change(producer, fuller, each, was_none=was_none) for each in entries]
    return hazard(choice, producer, entries, combined([repair, *changes]), was_none=was_none)


def _lacking(own: Entries, other: Entries) -> Entries:
    return {name: each for name, each in other.items() if lacks(own, name, each)}


def _drop_condition(
    scope: Scope,
    choice: ast.If | ast.IfExp,
    producer: Producer,
    uneven: list[Entries],
    entries: tuple[Entries, Entries],
) -> Fix | None:
    """`{"k": rows} if ... else {}` needs only its first half."""
    if (
        not isinstance(choice, ast.IfExp)
        or all(entries)
        or not is_display(choice.body if entries[0] else choice.orelse)
    ):
        return None
    taken_when = bool(entries[0])
    values = [each.value for each in uneven[taken_when].values()]
    repairs = [unconditional(scope, producer, choice.test, value, taken_when=taken_when) for value in values]
    only = Replace(choice, KEPT, keep=choice.body if taken_when else choice.orelse)
    return combined([*repairs, Fix([only]), without_flag(scope, choice.test)])


def _fill_in(scope: Scope, producer: Producer, side: ast.expr, own: Entries, lacking: Entries) -> Fix | None:
    repairs: list[Fix | None] = []
    pending = []
    for name, each in lacking.items():
        code, entails = fill(scope, producer, each, side)
        repairs.append(entails)
        if name in own and scope.inside(own[name].value, side):
            repairs.append(Fix([Replace(own[name].value, code)]))
        else:
            pending.append((each, code))
    if pending and isinstance(side, ast.Name) and not is_complete(own):
        # It came from elsewhere: it may have these keys, and others may hold it.
        defaults = ", ".join(f"{each.key}: {code}" for each, code in pending)
        repairs.append(Fix([Replace(side, f"{{{defaults}, **{side.id}}}")]))
    elif pending and isinstance(side, ast.Name) and isinstance(scope.parent[side], ast.Return):
        stores = "\n".join(f"{side.id}[{each.key}] = {code}" for each, code in pending)
        repairs.append(Fix([Insert(scope.statement(side), stores, after=False)]))
    elif pending:
        repairs.append(add_entries(scope, side, pending))
    return combined(repairs)


def add_entries(scope: Scope, display: ast.expr, added: Sequence[tuple[Entry, str]]) -> Fix | None:
    """Give a display these keys, each with the code beside it as its value, unless a splat brings them."""
    if isinstance(display, ast.Dict):
        splats = [each.value for each in (display_entries(scope, display) or {}).values() if not each.names]
        if not all(is_path(splat) and scope.unchanged(splat, display) for splat in splats):
            return None
        for splat in map(scope.module.code, splats):
            added = [(each, f"{splat}.get({each.key}, {code})") for each, code in added]
        return Fix([AddItems(display, tuple(f"{each.key}: {code}" for each, code in added))])
    if isinstance(display, ast.Call) and all(
        len(e.names) == 1 and e.names[0].isidentifier() for e, _ in added
    ):
        return Fix([ChangeArguments(display, tuple(f"{each.names[0]}={code}" for each, code in added))])
    return None

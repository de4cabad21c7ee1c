"""Two displays with different keys, chosen by an early return or by a conditional expression."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis.flow import is_constructor
from ...analysis.forks import Fork, condition
from ...analysis.guards import over_rows
from ...analysis.scope import Scope
from ...analysis.syntax import callee, is_path, positional, receiver, text
from ...analysis.uses import merged_over
from ...edits import KEPT, AddItems, ChangeArguments, Insert, Replace
from ...findings import Before, Fix, Hazard
from .always import unconditional, without_flag
from .entries import (
    Entries,
    Entry,
    display_entries,
    entries_before,
    field_at,
    is_complete,
    is_display,
    keyword_entries,
    lacks,
    merged_parts,
    splatted,
)
from .filling import fill, filled_keys
from .producers import Producer, judge, may_matter
from .reporting import change, combined, hazard
from .returns import alternatives
from .sites import may_be_set, may_come_later, stored_fill


def find(scope: Scope) -> Iterator[Hazard]:
    for choice in scope.all(ast.IfExp):
        if found := _compare(scope, choice, choice.body, choice.orelse):
            yield found
    for early in scope.all(ast.Return):
        compared = (_compare(scope, *each) for each in alternatives(scope, early))
        if found := next(filter(None, compared), None):
            yield found


def _unwrapped(node: ast.expr) -> ast.expr:
    """The mapping in `Batch({...})` or `({...}, extra)`."""
    inner = node.elts if isinstance(node, ast.Tuple) else positional(node)
    return inner[0] if inner and isinstance(inner[0], ast.Dict) else node


def _entries(scope: Scope, node: ast.expr) -> Entries | None:
    if isinstance(node, ast.Call) and node.args and is_constructor(node):
        fields = [field_at(scope, node, each) for each in node.args]
        given = {
            name or f"#{place}": Entry(f'"{name}"', (name,) if name else (), value)
            for place, (name, value) in enumerate(zip(fields, node.args, strict=True))
        }
        return given | keyword_entries(scope, node)
    return (
        splatted(scope, node)
        if isinstance(node, ast.Name) or is_display(node) or merged_parts(node)
        else None
    )


def _merged_into(scope: Scope, choice: Fork | ast.IfExp) -> tuple[ast.expr | None, Entries]:
    """The mapping that the chosen one goes into, if it has a name, and the entries that it has already."""
    above = scope.parent[choice]
    if isinstance(choice, ast.IfExp) and isinstance(above, ast.Dict) and merged_over(scope, choice):
        entries = (display_entries(scope, above) or {}).items()
        return None, {name: each for name, each in entries if not scope.inside(each.value, choice)}
    holder = above.target if isinstance(above, ast.AugAssign) else receiver(above, "update")
    return (holder, entries_before(scope, holder, choice)) if holder and is_path(holder) else (None, {})


def _mappings(first: ast.expr, second: ast.expr) -> list[ast.expr] | None:
    """The two, if they are different mappings of one kind."""
    if callee(first) != callee(second) and "dict" not in (callee(first), callee(second)):
        return None
    sides = [_unwrapped(first), _unwrapped(second)]
    known = all(
        isinstance(each, ast.Name) or is_display(each) or merged_parts(each) or is_constructor(each)
        for each in sides
    )
    return sides if known else None


def _compare(scope: Scope, choice: Fork | ast.IfExp, first: ast.expr, second: ast.expr) -> Hazard | None:
    sides = _mappings(first, second)
    test, guard = (condition(scope, choice, scope.node) if sides else None) or (None, None)
    if not (sides and test and (guard or may_matter(scope, test))) or text(sides[0]) == text(sides[1]):
        return None
    one, other = (_entries(scope, side) or {} for side in sides)
    if any(not each.names and (name in one) != (name in other) for name, each in (one | other).items()):
        return (
            _unknown_keys(scope, choice, sides) if scope.declared and isinstance(choice, ast.IfExp) else None
        )
    holder, outer = _merged_into(scope, choice)
    uneven = [_lacking(outer | one, other), _lacking(outer | other, one)]
    entries = [*uneven[0].values(), *uneven[1].values()]
    if holder and any(_would_overwrite(scope, choice, holder, each) for each in entries):
        return None  # its fill belongs where the mapping is handed on
    in_a_loop = isinstance(choice, ast.If) and guard and not over_rows(scope, test)
    if in_a_loop and uneven[0] and not scope.declared:
        return None  # a loop that gives up at a bad row is checking them
    fuller = sides[1] if uneven[0] else sides[0]
    producer = judge(scope, test, fuller, entries, guard) if entries else None
    if producer is None or (not isinstance(choice, ast.IfExp) and not (one and other) and not producer.guard):
        return None
    uneven = [
        {name: e for name, e in lack.items() if name not in own or not producer.takes_none(scope, e.value)}
        for lack, own in zip(uneven, (one, other), strict=True)
    ]
    entries = [*uneven[0].values(), *uneven[1].values()]
    if not entries:
        return None
    was_none = all(name in one and name in other for lack in uneven for name in lack)
    before: Before = "none" if was_none else "missing"
    bases = [each.value for each in outer.values() if not each.names]
    repair = (None if bases else _drop_condition(scope, choice, producer, uneven, (one, other))) or combined(
        _fill_in(scope, producer, side, own, lack, bases)
        for side, own, lack in zip(sides, (one, other), uneven, strict=True)
    )
    changes = [change(producer, fuller, each, before=before) for each in entries]
    return hazard(choice, producer, entries, combined([repair, *changes]), before=before)


def _would_overwrite(scope: Scope, choice: Fork | ast.IfExp, holder: ast.expr, entry: Entry) -> bool:
    given = not is_complete(entries_before(scope, holder, choice))
    return given or may_be_set(scope, holder, entry, choice) or may_come_later(scope, choice, holder, entry)


def _unknown_keys(scope: Scope, choice: ast.IfExp, sides: list[ast.expr]) -> Hazard | None:
    """`extra if ... else {}`: the keys can't be named here, but they can be asked of `extra`."""
    empty, fuller = sides if text(sides[0]) == "{}" else sides[::-1]
    entries = list((_entries(scope, fuller) or {}).values())
    producer = judge(scope, choice.test, fuller, entries) if text(empty) == "{}" else None
    if producer is None:
        return None
    holder, outer = _merged_into(scope, choice)
    if len(entries) > 1 or not (holder or is_complete(outer)):
        return hazard(choice, producer, entries, None)
    taken = holder or (ast.Tuple([ast.Constant(name) for name in outer]) if outer else None)
    code, entails = fill(scope, producer, entries[0])
    filling = Replace(
        empty, filled_keys(scope, entries[0], code, scope.module.spell(taken) if taken else None)
    )
    fix = combined([entails, Fix([filling]), change(producer, fuller, entries[0])])
    return hazard(choice, producer, entries, fix)


def _lacking(own: Entries, other: Entries) -> Entries:
    return {name: each for name, each in other.items() if lacks(own, name, each)}


def _drop_condition(
    scope: Scope,
    choice: Fork | ast.IfExp,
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


def _fill_in(
    scope: Scope, producer: Producer, side: ast.expr, own: Entries, lacking: Entries, bases: list[ast.expr]
) -> Fix | None:
    """`bases` are mappings of unknown keys that this one is merged over."""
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
        stores = "\n".join(stored_fill(scope, side, each, code, own, side) for each, code in pending)
        repairs.append(Fix([Insert(scope.statement(side), stores, after=False)]))
    elif pending:
        repairs.append(add_entries(scope, side, pending, bases))
    return combined(repairs)


def add_entries(
    scope: Scope, display: ast.expr, added: Sequence[tuple[Entry, str]], bases: Sequence[ast.expr] = ()
) -> Fix | None:
    """Give a display these keys, each with the code beside it as its value, unless a splat brings them."""
    own = splatted(scope, display) if isinstance(display, ast.Dict) or merged_parts(display) else {}
    splats = [*bases, *(each.value for each in own.values() if not each.names)]
    if not all(is_path(splat) and scope.unchanged(splat, display) for splat in splats):
        return None
    for splat in map(scope.module.code, splats):
        added = [(each, f"{splat}.get({each.key}, {code})") for each, code in added]
    display = display.right if isinstance(display, ast.BinOp) else display
    if isinstance(display, ast.Dict):
        return Fix([AddItems(display, tuple(f"{each.key}: {code}" for each, code in added))])
    if isinstance(display, ast.Call) and all(
        len(e.names) == 1 and e.names[0].isidentifier() for e, _ in added
    ):
        return Fix([ChangeArguments(display, tuple(f"{each.names[0]}={code}" for each, code in added))])
    return None

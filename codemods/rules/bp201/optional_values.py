"""A field that is one value per row in some shards and a bare None, or empty, in others."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import vocabulary
from ...analysis.flow import follow, is_constructor
from ...analysis.forks import condition
from ...analysis.guards import Guard, over_rows, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    is_empty,
    is_none,
    is_path,
    last_name,
    position,
    text,
    words,
)
from ...edits import KEPT, AddElse, Replace, ReplaceStatement, Unwrap
from ...findings import Before, Change, Fix, Hazard
from .always import unconditional, widened, without_flag
from .entries import Entry, field_at, key_names
from .filling import fill
from .producers import Producer, judge
from .reporting import combined, hazard, unspelled

_MAKERS = ("make", "build", "create", "new", "pack", "update", "dict")


class Choice(NamedTuple):
    """`node` puts `value` in `result` when `test` is `taken_when`, and otherwise `none`."""

    node: ast.If | ast.IfExp | ast.BoolOp | ast.Try
    test: ast.expr
    value: ast.expr
    none: ast.expr
    taken_when: bool
    result: ast.expr
    guard: Guard | None = None


class Slot(NamedTuple):
    """The place in a mapping, or in an object, where the value lands."""

    holder: ast.expr
    names: tuple[str, ...]
    read: ast.expr


def find(scope: Scope) -> Iterator[Hazard]:
    for choice in _choices(scope):
        if not scope.declared and not choice.guard and not over_rows(scope, choice.test):
            continue
        for slot in _slots(scope, choice.result):
            if is_empty(choice.none) and not _empties_a_field(scope, choice, slot):
                continue
            entry = Entry("", slot.names, choice.value)
            producer = judge(scope, choice.test, slot.holder, [entry], choice.guard)
            if producer and not producer.takes_none(scope, choice.value):
                before: Before = "none" if is_none(choice.none) else "short"
                change = Change(slot.holder, slot.names, before, "rows", choice.result)
                repair = _drop_condition(scope, choice, producer) or _fill_in(scope, choice, producer, entry)
                fix = combined([repair, Fix([], list(_risks(scope, choice, slot)), [change])])
                found = hazard(choice.node, producer, [entry], fix, before=before)
                yield found._replace(also=[choice.none, choice.value, slot.read])
                break


def _empties_a_field(scope: Scope, choice: Choice, slot: Slot) -> bool:
    """An empty list is as often a part of a longer one, or what the list was anyway."""
    target, _ = assignment(scope.parent[choice.result]) or (choice.result, None)
    own = presence(choice.test)
    unchanged = own is not None and text(own.subject) == text(choice.value)
    return not unchanged and (slot.read is choice.result or text(slot.read) == text(target))


def _is_absent(value: ast.expr) -> bool:
    return is_none(value) or is_empty(value)


def _choices(scope: Scope) -> Iterator[Choice]:
    for node in scope.all(ast.IfExp):
        if _is_absent(node.orelse) != _is_absent(node.body):
            value, none = (node.body, node.orelse) if _is_absent(node.orelse) else (node.orelse, node.body)
            yield Choice(node, node.test, value, none, value is node.body, node)
    for either in scope.all(ast.BoolOp):
        if isinstance(either.op, ast.Or) and len(either.values) == 2 and is_none(either.values[1]):
            yield Choice(either, either.values[0], either.values[0], either.values[1], True, either)
    pairs = filter(None, map(assignment, scope.all(ast.Assign, ast.AnnAssign)))
    nullable = {target.id for target, value in pairs if isinstance(target, ast.Name) and _is_absent(value)}
    for attempt in scope.all(ast.Try) if nullable else ():
        tried, (test, guard) = _assigned(attempt.body), condition(scope, attempt, attempt) or (None, None)
        for name, (_, none) in (
            each for handler in attempt.handlers for each in _assigned(handler.body).items()
        ):
            if test and name in tried and is_none(none):
                yield Choice(attempt, test, tried[name][1], none, True, tried[name][0], guard)
    for branch in scope.all(ast.If) if nullable else ():
        sides = [_assigned(side) for side in (branch.body, branch.orelse)]
        for name, (target, _) in (sides[1] | sides[0]).items():
            earlier = scope.bindings(name, branch)[-1:] if name in nullable else []
            before = earlier[0].value if earlier and earlier[0].kind == "value" else None
            loops = (each for each in scope.ancestors(branch) if isinstance(each, Loop | ast.While))
            if before and any(not scope.inside(before, loop) for loop in loops):
                before = None  # an earlier pass may have set it
            values = [last for side in sides if (last := side[name][1] if name in side else before)]
            if any(map(is_empty, values)) and scope.calls_on(target, "append", "extend"):
                continue  # it does not stay empty
            if len(values) == 2 and _is_absent(values[0]) != _is_absent(values[1]):
                taken_when = _is_absent(values[1])
                yield Choice(
                    branch, branch.test, values[not taken_when], values[taken_when], taken_when, target
                )


def _assigned(block: list[ast.stmt]) -> dict[str, tuple[ast.expr, ast.expr]]:
    """The last assignment to each name in a block, or in the first branch of an `elif`."""
    if len(block) == 1 and isinstance(block[0], ast.If):
        block = block[0].body
    return {pair[0].id: pair for pair in map(assignment, block) if pair and isinstance(pair[0], ast.Name)}


def _slots(scope: Scope, result: ast.expr) -> Iterator[Slot]:
    for node, route in follow(scope, result):
        above = scope.parent[node]
        call = scope.parent[above] if isinstance(above, ast.keyword) else above
        target, value = assignment(above) or (None, None)
        if route:
            continue
        if (
            isinstance(above, ast.Dict)
            and node in above.values
            and (key := above.keys[above.values.index(node)])
        ):
            yield Slot(above, key_names(scope, key) or (text(key),), node)
        elif value is node and isinstance(target, ast.Subscript) and is_path(target.value):
            yield Slot(target.value, key_names(scope, target.slice) or (text(target.slice),), node)
        elif value is node and isinstance(target, ast.Attribute) and _is_a_batch(scope, target.value):
            yield Slot(target.value, (target.attr,), node)
        elif isinstance(call, ast.Call) and node is not call.func and _makes_a_batch(scope, call):
            name = getattr(above, "arg", None) or field_at(scope, call, node)
            updated = (
                call.func.value if callee(call) == "update" and isinstance(call.func, ast.Attribute) else call
            )
            yield Slot(updated, (name or last_name(node) or "a field",), node)


def _is_a_batch(scope: Scope, holder: ast.expr) -> bool:
    """An attribute of `self` is a field only in a class that is itself a batch."""
    own = scope.owner.name if scope.owner else ""
    return is_path(holder) and (
        scope.declared or text(holder) != "self" or vocabulary.has(own, vocabulary.BATCH)
    )


def _makes_a_batch(scope: Scope, call: ast.Call) -> bool:
    name = callee(call)
    if scope.declared and isinstance(scope.parent[call], ast.Return):
        return True
    if vocabulary.is_not_data(name) or vocabulary.has(name, vocabulary.SERVING):
        return False
    return (
        is_constructor(call)
        or vocabulary.has(name, vocabulary.BATCH)
        or words(name)[:1] in [(w,) for w in _MAKERS]
    )


def _risks(scope: Scope, choice: Choice, slot: Slot) -> Iterator[str]:
    call = scope.parent[slot.read]
    if isinstance(call, ast.Call) and not field_at(scope, call, slot.read):
        yield "the field is passed by position, so the code that reads it can't be found"
    key = call.keys[call.values.index(slot.read)] if isinstance(call, ast.Dict) else None
    if (pair := assignment(call)) and isinstance(pair[0], ast.Subscript):
        key = pair[0].slice
    if key and not key_names(scope, key):
        yield unspelled(text(key))
    for node, route in follow(scope, choice.result):
        if not route and node is not slot.read and isinstance(scope.parent[node], ast.Call | ast.keyword):
            yield f"the value is also passed to a call on line {node.lineno}"


def _drop_condition(scope: Scope, choice: Choice, producer: Producer) -> Fix | None:
    node = choice.node
    if isinstance(node, ast.Try):
        return None
    tidy = without_flag(scope, choice.test)
    if not isinstance(node, ast.If):
        repair = unconditional(scope, producer, choice.test, choice.value, taken_when=choice.taken_when)
        target, value = assignment(scope.parent[node]) or (None, None)
        idle = target and value is node and text(target) == text(choice.value)
        only = ReplaceStatement(scope.statement(node), "") if idle else Replace(node, KEPT, keep=choice.value)
        return combined([repair, Fix([only]), tidy])
    if len(node.body) > 1 or len(node.orelse) > 1 or scope.is_elif(node):
        return None
    if not all(
        assignment(each) and text(choice.result) in _assigned([each]) for each in (*node.body, *node.orelse)
    ):
        return None
    if position(choice.value) < position(node):
        # `if not any(rows): rows = None`: the list was whole already.
        own = next(
            (each for each in scope.occurrences(choice.result) if scope.inside(each, choice.test)), None
        )
        repair = (
            unconditional(scope, producer, choice.test, own, taken_when=choice.taken_when) if own else None
        )
        return combined([repair, Fix([ReplaceStatement(node, "")]), tidy])
    repair = unconditional(scope, producer, choice.test, choice.value, taken_when=choice.taken_when)
    if node.orelse:
        only = ReplaceStatement(node, f"{text(choice.result)} = {KEPT}", keep=choice.value)
        return combined([repair, Fix([only]), tidy])
    default = scope.statement(choice.none)
    unread = (
        isinstance(default, ast.Assign)
        and assignment(default)
        and next(scope.preceding(node), None) is default
    )
    return combined([repair, Fix([Unwrap(node), *([ReplaceStatement(default, "")] if unread else [])]), tidy])


def _fill_in(scope: Scope, choice: Choice, producer: Producer, entry: Entry) -> Fix | None:
    if entry.names == ("batch",):
        return None  # a whole batch of tensors, for which no list can stand
    node = choice.node
    plain = isinstance(node, ast.IfExp) or (
        isinstance(node, ast.If) and len(node.body) == 1 >= len(node.orelse)
    )
    wider = widened(scope, producer, [choice.value]) if plain and choice.taken_when else None
    producer, widening = wider or (producer, Fix([]))
    code, filling = fill(scope, producer, entry)
    entails = combined([widening, filling])
    if scope.inside(choice.none, choice.node):
        return combined([entails, Fix([Replace(choice.none, code)])])
    if isinstance(choice.node, ast.If) and not choice.node.orelse:
        return combined([entails, Fix([AddElse(choice.node, f"{text(choice.result)} = {code}")])])
    return None

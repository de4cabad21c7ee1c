"""The fix that drops a condition: `images if any(images) else None` becomes `images`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    is_empty,
    is_none,
    is_path,
    item_read,
    last_name,
    position,
    positional,
    receiver,
    string,
    text,
)
from ...analysis.values import Aggregate, Column, Unknown, main
from ...edits import KEPT, DropFilters, Edit, Replace, ReplaceStatement, Unwrap
from ...findings import Fix
from .conditions import Condition
from .flags import dropped_flag, guards_of_flag, only_asks

_WRAPPERS = ("array", "asarray", "fromiter", "list", "tuple", "len", "NonTensorStack", "from_list", "dict")


def dropped(scope: Scope, group: Sequence[Condition]) -> Fix | None:
    """The fix, if the code that the condition guards can as well run for every shard."""
    found = group[0]
    node, test = found.fork.node, found.fork.test
    if (
        not isinstance(test, Aggregate)
        or not test.alone
        or not isinstance(node, ast.If | ast.IfExp | ast.DictComp)
    ):
        return None
    if not all(isinstance(each.value, Column) and each.value.can_hold_none for each in group):
        return None
    stores = (store.node for each in group for store in each.field.stores)
    if any(
        callee(each) == "setdefault" and position(each) > position(node) and not scope.inside(each, node)
        for each in stores
    ):
        return None  # the list would take the place of that later default
    question = next(iter(node.generators[0].ifs), node) if isinstance(node, ast.DictComp) else node.test
    unguarded = _unguarded(scope, group, node)
    if unguarded is None or not only_asks(question):
        return None
    edits, values = unguarded
    asked = ast.Tuple([question, test.node or question, *guards_of_flag(scope, question, test.fields)])
    cells = [each for value in values for each in _cells(scope, value, node, asked, test)]
    if None in cells:
        return None
    risks = [] if test.across == "some" else ["a list may now have None for some of its rows"]
    if not all(each.is_only_condition for each in group):
        risks.append("another condition may still leave the list empty")
    arrays = (each.value for each in group if isinstance(each.value, Column) and each.value.form != "list")
    if not all(getattr(main(each.cell), "fields", None) == test.fields for each in arrays):
        risks.append("an array is now made of entries that the condition does not ask about")
    if any(absent.inherited for each in group for absent in each.absent):
        if found.field.batch.base in [Unknown(each.arg) for each in scope.parameters]:
            return None  # a fill can spare what the caller has put there
        risks.append("the mapping comes from elsewhere, and may have the key already")
    if lenient := [each for each in cells if isinstance(each, Replace)]:
        risks.append("it reads the rows with `.get`")
    return Fix([*edits, *lenient, *dropped_flag(scope, question)], risks)


def _unguarded(
    scope: Scope, group: Sequence[Condition], node: ast.If | ast.IfExp | ast.DictComp
) -> tuple[list[Edit], list[ast.expr]] | None:
    """The edits that remove the fork, and the expressions that then run for shards where they did not."""
    found = group[0]
    if isinstance(node, ast.DictComp):
        only_filter = len(node.generators) == len(node.generators[0].ifs) == 1
        return ([DropFilters(node)], [node.value]) if only_filter else None
    if isinstance(node, ast.IfExp):
        kept, other = (node.body, node.orelse) if found.holds else (node.orelse, node.body)
        if not _is_nothing(other) or len(getattr(kept, "keys", group)) != len(group):
            return None
        target, value = assignment(statement := scope.statement(node)) or (None, None)
        if target and value is node and text(target) == text(kept):
            return [ReplaceStatement(statement, "")], []
        return [Replace(node, KEPT, keep=kept)], [kept]
    if scope.is_elif(node):
        return None
    if not found.holds and isinstance(node.body[0], ast.Continue) and not node.orelse:
        return _with_values([ReplaceStatement(node, "")], scope, scope.following(node), group)
    if not found.holds:
        only_clears = not node.orelse and all(_clears(each, group) for each in node.body)
        return ([ReplaceStatement(node, "")], []) if only_clears else None
    if not all(_clears(each, group) for each in node.orelse):
        return None
    edits: list[Edit] = [Unwrap(node)]
    before = next(scope.preceding(node), None)
    if before in scope.block(node) and isinstance(before, ast.Assign) and _clears(before, group):
        edits.append(ReplaceStatement(before, ""))
    return _with_values(edits, scope, node.body, group)


def _with_values(
    edits: list[Edit], scope: Scope, guarded: list[ast.stmt], group: Sequence[Condition]
) -> tuple[list[Edit], list[ast.expr]] | None:
    values = [_stored(scope, each, group) for each in guarded]
    return None if None in values else (edits, [value for each in values for value in each or ()])


def _is_nothing(node: ast.expr) -> bool:
    return is_none(node) or is_empty(node) or (isinstance(node, ast.Dict) and not node.keys)


def _clears(statement: ast.stmt, group: Sequence[Condition]) -> bool:
    """Whether all that it does is make one of the fields absent, by `= None`, `del` or `pop`."""
    nodes = {absent.node for each in group for absent in each.absent}
    if pair := assignment(statement):
        return pair[1] in nodes
    if isinstance(statement, ast.Delete):
        return all(getattr(each, "slice", each) in nodes for each in statement.targets)
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and callee(call) == "pop" and not nodes.isdisjoint(call.args[:1])


def _stored(scope: Scope, statement: ast.stmt, group: Sequence[Condition]) -> list[ast.expr] | None:
    """The values of a statement that does nothing but make or store the fields."""
    stores = [store for each in group for store in each.field.stores]
    if pair := assignment(statement):
        target, value = pair
        if isinstance(target, ast.Name):
            cleared = {absent.node for each in group for absent in each.absent}
            others = [each for each in scope.bound.get(target.id, ()) if each.node is not statement]
            return [value] if all(each.value in cleared for each in others) else None
        return [value] if any(store.node is statement for store in stores) else None
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and receiver(call, "update", "setdefault"):
        given = [*call.args, *(each.value for each in call.keywords)]
        count = len(call.keywords) + sum(len(getattr(each, "keys", "")) for each in call.args)
        return given if sum(store.node is call for store in stores) >= max(count, 1) else None
    return None


def _cells(
    scope: Scope, value: ast.expr, fork: ast.AST, asked: ast.expr, test: Aggregate
) -> Iterator[Replace | bool | None]:
    """None if `value` could fail on rows that lack the field; else the edits that keep it from failing."""
    if isinstance(value, ast.ListComp | ast.GeneratorExp):
        if any(loop.ifs or not is_path(loop.iter) for loop in value.generators):
            yield None
        if not isinstance(value.elt, ast.Name) and any(
            _are_tested(scope, loop.iter, test) for loop in value.generators
        ):
            yield None  # as in `[each.get("image") for each in media]`, where the test is of `each`
        yield _cell(scope, value.elt, asked, test)
    elif isinstance(value, ast.Name):
        found = scope.bindings(value.id, value)
        if found and not any(
            each.kind != "value" or scope.precedes(each.node, fork) or scope.inside(each.node, fork)
            for each in found
        ):
            yield None  # it is set only under another condition
    elif isinstance(value, ast.Call) and callee(value) in _WRAPPERS:
        for part in (*value.args, *(each.value for each in value.keywords if each.arg != "dtype")):
            yield from _cells(scope, part, fork, asked, test)
    elif isinstance(value, ast.Dict | ast.Starred):
        for part in value.values if isinstance(value, ast.Dict) else [value.value]:
            yield from _cells(scope, part, fork, asked, test)
    elif not isinstance(value, ast.Constant):
        yield False if any(text(each) == text(value) for each in ast.walk(asked)) else None


def _are_tested(scope: Scope, entries: ast.expr, test: Aggregate) -> bool:
    """Whether the condition asks for the entries of this list themselves, which may then be None."""
    entry = getattr(scope.resolve(entries), "elt", None)
    read = item_read(entry) if entry else None
    return not test.fields or (string(read[1]) if read else last_name(entry)) in test.fields


def _cell(scope: Scope, cell: ast.expr, asked: ast.expr, test: Aggregate) -> Replace | bool | None:
    """An edit for `row["image"]`, False for `row.get("image")`, which needs none, and None for the rest."""
    if isinstance(cell, ast.Name):
        return False
    parts, given = list(ast.walk(asked)), positional(cell)
    if not all(isinstance(each, ast.Name | ast.Constant) or _is_nothing(each) for each in given):
        return None
    if callee(cell) == "getattr" and len(given) == 3:
        return False
    if any(isinstance(each, ast.BoolOp | ast.IfExp) or getattr(each, "ifs", None) for each in parts):
        return None  # as in `row and row.image`, the condition knows of rows that can't be read
    if isinstance(receiver(cell, "get"), ast.Name):
        return False
    if isinstance(cell, ast.Attribute) and isinstance(cell.value, ast.Name):
        read = cell.attr in test.fields and not any(callee(each) in ("hasattr", "getattr") for each in parts)
        return False if read else None
    if isinstance(cell, ast.Subscript) and isinstance(cell.value, ast.Name):
        key = text(cell.slice)
        if any(isinstance(each, ast.Subscript) and text(each.slice) == key for each in parts):
            return False
        code = scope.module.code
        return Replace(cell, f"{code(cell.value)}.get({code(cell.slice)})")
    return None

"""Columns that get an entry only from the rows that have their key."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import rows as row_lists
from ...analysis import vocabulary
from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    is_none,
    last_name,
    names,
    position,
    receiver,
    string,
    text,
    walk,
)
from ...edits import KEPT, Edit, Insert, Replace
from ...findings import Change, Fix, Hazard
from .collators import collates, column_users, columns_of, is_reduced, risks


class Append(NamedTuple):
    """`columns[key].append(...)`, in a loop over rows."""

    call: ast.Call
    columns: ast.Name
    key: ast.expr


def find(scope: Scope) -> Iterator[Hazard]:
    if "].append" not in scope.text and ").append" not in scope.text:
        return
    by_loop: dict[ast.For, list[Append]] = {}
    for call in sorted((each for each in scope.all(ast.Call) if receiver(each, "append")), key=position):
        if (append := _append(call)) and (loop := _loop_over_rows(scope, append)):
            by_loop.setdefault(loop, []).append(append)
    for loop, appends in by_loop.items():
        uneven = [each for each in appends if _can_be_skipped(scope, loop, each, appends)]
        uneven = [each for each in uneven if _is_a_batch(scope, loop, each)]
        if uneven:
            yield _hazard(
                scope,
                loop,
                uneven,
                [each for each in appends if each.columns.id in {u.columns.id for u in uneven}],
            )


def _append(call: ast.Call) -> Append | None:
    column = receiver(call)
    if isinstance(column, ast.Subscript) and isinstance(column.value, ast.Name):
        return Append(call, column.value, column.slice)
    columns = receiver(column, "setdefault")
    if isinstance(column, ast.Call) and isinstance(columns, ast.Name) and column.args:
        return Append(call, columns, column.args[0])
    return None


def _loop_over_keys(scope: Scope, append: Append) -> ast.For | None:
    binding = scope.definition(append.key)
    loop = binding and binding.node
    if not isinstance(loop, ast.For):
        return None
    key = (
        loop.target.elts[0]
        if isinstance(loop.target, ast.Tuple) and receiver(loop.iter, "items")
        else loop.target
    )
    return loop if text(key) == text(append.key) else None


def _loop_over_rows(scope: Scope, append: Append) -> ast.For | None:
    """The outermost loop that runs between the making of the columns and this append."""
    made = scope.definition(append.columns)
    if made is None or made.kind != "value":
        return None
    loops = [each for each in scope.ancestors(append.call) if isinstance(each, ast.For)]
    inside = [each for each in loops if not scope.inside(made.node, each)]
    return inside[-1] if inside and inside[-1] is not _loop_over_keys(scope, append) else None


def _can_be_skipped(scope: Scope, loop: ast.For, append: Append, appends: list[Append]) -> bool:
    over_keys = _loop_over_keys(scope, append)
    if over_keys:
        mapping = receiver(over_keys.iter, "items", "keys")
        own = any(
            scope.inside(b.node, loop)
            for name in names(over_keys.iter)
            for b in scope.bindings(name, over_keys.iter)
        )
        reads_value = any(
            isinstance(each, ast.Subscript) and text(each.slice) == text(append.key)
            for each in walk(append.call.args)
        )
        if own:
            return bool(mapping or reads_value) and not _is_padded(scope, append)
        return not row_lists.appends_once(over_keys.body, [each.call for each in appends]) and _asks_for_key(
            scope, append
        )
    if string(append.key) is None:
        return False
    mine = [each for each in appends if each.columns.id == append.columns.id]
    keys = {text(each.key) for each in mine}
    whole = {
        key
        for key in keys
        if row_lists.appends_once(loop.body, [each.call for each in mine if text(each.key) == key])
    }
    return (
        bool(whole)
        and text(append.key) not in whole
        and _reads_the_row(scope, loop, append)
        and not _is_padded(scope, append)
    )


def _asks_for_key(scope: Scope, append: Append) -> bool:
    tests = (each.test for each in scope.ancestors(append.call) if isinstance(each, ast.If))
    return any(text(append.key) in names(test) and len(names(test)) > 1 for test in tests) and not _is_padded(
        scope, append
    )


def _reads_the_row(scope: Scope, loop: ast.For, append: Append) -> bool:
    """Whether the one thing between the loop and the append is a test of the row."""
    between = [each for each in scope.ancestors(append.call) if each is not loop and scope.inside(each, loop)]
    tests = [each.test for each in between if isinstance(each, ast.If)]
    used = (b for test in tests for name in names(test) for b in scope.bindings(name, test))
    return not any(isinstance(each, ast.For | ast.While) for each in between) and any(
        scope.inside(b.node, loop) for b in used
    )


def _is_padded(scope: Scope, append: Append) -> bool:
    made = scope.resolve(append.columns)
    fills: list[ast.expr] = [each for each in scope.all(ast.BinOp) if row_lists.is_fill(each)]
    fills += [
        each
        for each in scope.all(ast.Call)
        if callee(each) == "append" and any(map(is_none, each.args)) and not string(append.key)
    ]
    for fill in (each for each in fills if position(each) > position(made)):
        around = (each for each in scope.ancestors(fill) if isinstance(each, ast.For | ast.DictComp))
        headers = [each.iter if isinstance(each, ast.For) else each.generators[0].iter for each in around]
        if any(append.columns.id in names(each) for each in (scope.statement(fill), *headers)):
            return True
    return False


def _is_a_batch(scope: Scope, loop: ast.For, append: Append) -> bool:
    if scope.declared:
        return True
    users = list(column_users(scope, columns_of(scope, _made(scope, append))))
    # Pieces that are joined end to end, like image patches, are not one per row.
    if is_reduced(users) or any(callee(call) in ("cat", "concat", "join") for call in users):
        return False
    over_keys = _loop_over_keys(scope, append)
    if over_keys and vocabulary.is_not_data(last_name(receiver(over_keys.iter) or over_keys.iter)):
        return False
    plain = over_keys is not None and text(receiver(over_keys.iter) or over_keys.iter) == text(loop.target)
    given = text(loop.iter) in (each.arg for each in scope.parameters)
    if not _speaks_of_rows(scope, loop, append) and not (plain and given):
        return False
    return collates(scope, row_lists.iterated(loop.iter), append.columns)


def _speaks_of_rows(scope: Scope, loop: ast.For, append: Append) -> bool:
    named = [scope.qualified_name, append.columns.id, text(loop.target), text(loop.iter)]
    return scope.declared or vocabulary.speaks_of_rows(named)


def _made(scope: Scope, append: Append) -> ast.expr:
    return scope.resolve(append.columns)


def _hazard(scope: Scope, loop: ast.For, uneven: list[Append], appends: list[Append]) -> Hazard:
    name = uneven[0].columns.id
    message = (
        f"a column of `{name}` gets an entry only from the rows that have its key, so it comes out short "
        "and its values belong to other rows"
    )
    made = [_made(scope, each) for each in uneven]
    also: list[ast.expr | ast.stmt] = [
        *(each.call for each in uneven),
        *made,
        *filter(None, (_loop_over_keys(scope, each) for each in uneven)),
    ]
    advice = "give each column one entry per row, with None for what a row lacks"
    return Hazard(uneven[0].call, message, advice, _fix(scope, loop, uneven, appends), also)


def _fix(scope: Scope, loop: ast.For, uneven: list[Append], appends: list[Append]) -> Fix | None:
    """Open each new column with a None for the rows so far, and even all columns up after each row."""
    exits = (each for each in walk(loop.body) if isinstance(each, ast.Continue | ast.Break))
    if any(
        next(a for a in scope.ancestors(each) if isinstance(a, ast.For | ast.While)) is loop for each in exits
    ):
        return None  # a row that is skipped may be meant to be left out
    for each in appends:
        between = [
            a
            for a in scope.ancestors(each.call)
            if isinstance(a, ast.For | ast.While) and scope.inside(a, loop)
        ]
        if set(between) - {loop, _loop_over_keys(scope, each)} or not isinstance(
            scope.parent[each.call], ast.Expr
        ):
            return None
    if not all(_starts_empty(scope, loop, each) for each in uneven):
        return None
    index, edits = _row_index(scope, loop)
    for each in uneven:
        edits.append(_open_column(scope, each, index))
    column = scope.fresh("column", "values")
    reasons: list[str] = []
    changes = []
    padding = []
    for name, each in {each.columns.id: each for each in uneven}.items():
        padding.append(
            f"for {column} in {name}.values():\n    {column}.extend([None] * ({index} + 1 - len({column})))"
        )
        reasons += risks(column_users(scope, columns_of(scope, _made(scope, each))))
        changes.append(Change(each.columns, (), "short", "rows"))
    if not _speaks_of_rows(scope, loop, uneven[0]):
        reasons.append("nothing shows that these dicts are the rows of a batch")
    if len(padding) > 1:
        reasons.append("a key whose values go to different dicts in different rows ends up in each of them")
    if any(_is_filtered(scope, loop, each) for each in uneven):
        reasons.append(
            "a row that adds nothing gets None in every column, though it may be meant to be left out"
        )
    return Fix([*edits, Insert(loop.body[-1], "\n".join(padding))], reasons, changes)


def _starts_empty(scope: Scope, loop: ast.For, append: Append) -> bool:
    """Whether the mapping holds only columns, none of which has an entry before the loop."""
    made = _made(scope, append)
    first = (
        made.values if isinstance(made, ast.Dict) else [made.value] if isinstance(made, ast.DictComp) else []
    )
    if isinstance(made, ast.Call):
        empty = callee(made) in ("defaultdict", "dict", "OrderedDict") and [*map(text, made.args)] in (
            [],
            ["list"],
        )
    else:
        empty = isinstance(made, ast.Dict | ast.DictComp)
    for read in scope.reads(append.columns.id):
        if position(made) < position(read) < position(loop):
            return False
        if scope.inside(read, loop) and (pair := assignment(scope.parent[scope.parent[read]])):
            first = [*first, pair[1]] if pair[0] is scope.parent[read] else first
    return empty and all(text(each) in ("[]", "list()") for each in first)


def _is_filtered(scope: Scope, loop: ast.For, append: Append) -> bool:
    over_keys = _loop_over_keys(scope, append)
    return over_keys is not None and scope.parent[over_keys] is not loop


def _row_index(scope: Scope, loop: ast.For) -> tuple[str, list[Edit]]:
    over, target = loop.iter, loop.target
    counter = None
    if isinstance(over, ast.Call) and len(over.args) == 1 and not over.keywords:
        if callee(over) == "range":
            counter = target
        elif callee(over) == "enumerate" and isinstance(target, ast.Tuple):
            counter = target.elts[0]
    if isinstance(counter, ast.Name):
        binders = (each.node for each in scope.bound[counter.id] if each.node is not loop)
        if not any(scope.inside(each, loop) for each in binders):
            return counter.id, []
    index = scope.fresh("index", "row_index")
    own = scope.module.code(target)
    own = f"({own})" if isinstance(target, ast.Tuple) and not own.startswith("(") else own
    counted = f"enumerate(({KEPT}))" if isinstance(over, ast.Tuple) else f"enumerate({KEPT})"
    return index, [Replace(target, f"{index}, {own}"), Replace(over, counted, keep=over)]


def _open_column(scope: Scope, append: Append, index: str) -> Edit:
    statement = scope.statement(append.call)
    columns, key = append.columns.id, scope.module.code(append.key)
    for earlier in scope.preceding(statement):
        opens = isinstance(earlier, ast.If) and text(earlier.test) == f"{text(append.key)} not in {columns}"
        if (
            opens
            and isinstance(earlier, ast.If)
            and (pair := assignment(earlier.body[0]))
            and text(pair[1]) == "[]"
        ):
            return Replace(pair[1], f"[None] * {index}")
    return Insert(
        statement, f"if {key} not in {columns}:\n    {columns}[{key}] = [None] * {index}", after=False
    )

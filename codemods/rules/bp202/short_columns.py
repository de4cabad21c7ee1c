"""Columns that get an entry only from the rows that have their key."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ...analysis import rows as row_lists
from ...analysis import vocabulary
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    callee,
    contains,
    is_none,
    last_name,
    names,
    position,
    receiver,
    string,
    text,
)
from ...findings import Hazard
from .appends import Append, as_append, common_block, key_variable, loop_over_keys
from .collators import collates, column_users, columns_of, is_reduced
from .padding import even_up

_APPEND = re.compile(r"[\])](\.append|\.extend\(| ?\+=)")


def find(scope: Scope) -> Iterator[Hazard]:
    if "for " not in scope.text or not _APPEND.search(scope.text):
        return
    by_loop: dict[Loop, list[Append]] = {}
    candidates: list[ast.Call | ast.AugAssign] = [*scope.all(ast.Call), *scope.all(ast.AugAssign)]
    for append in sorted(filter(None, map(as_append, candidates)), key=lambda each: position(each.call)):
        if loop := _loop_over_rows(scope, append):
            by_loop.setdefault(loop, []).append(append)
    for loop, appends in by_loop.items():
        uneven = [each for each in appends if _can_be_skipped(scope, loop, each, appends)]
        uneven = [each for each in uneven if _is_a_batch(scope, loop, each)]
        if affected := {each.name for each in uneven}:
            yield _hazard(scope, loop, uneven, [each for each in appends if each.name in affected])


def _loop_over_rows(scope: Scope, append: Append) -> Loop | None:
    """The outermost loop that runs between the making of the columns and this append."""
    made = scope.definition(append.columns)
    if isinstance(append.columns, ast.Attribute):
        if not re.search(rf"{re.escape(append.name)}(:.*)? = [\w.]*defaultdict\(list\)", scope.module.text):
            return None
    elif made is None or made.kind != "value" or isinstance(made.value, ast.List | ast.ListComp):
        return None
    loops = [each for each in scope.ancestors(append.call) if isinstance(each, Loop)]
    inside = [each for each in loops if not (made and scope.inside(made.node, each))]
    return inside[-1] if inside and inside[-1] is not loop_over_keys(scope, append) else None


def _can_be_skipped(scope: Scope, loop: Loop, append: Append, appends: list[Append]) -> bool:
    over_keys = loop_over_keys(scope, append)
    if append.many and not (over_keys and _merges_shards(scope, loop, append)):
        return False
    if over_keys:
        mapping = receiver(over_keys.iter, "items", "keys")
        own = any(
            scope.inside(b.node, loop)
            for name in names(over_keys.iter)
            for b in scope.bindings(name, over_keys.iter)
        )
        reads_value = any(
            isinstance(each, ast.Subscript) and text(each.slice) == text(key_variable(append))
            for each in ast.walk(append.value)
        )
        if own:
            return bool(mapping or reads_value) and not _is_padded(scope, append)
        always = row_lists.appends_once(over_keys.body, [each.call for each in appends])
        return not always and _asks_for_key(scope, append)
    if string(append.key) is None:
        return False
    mine = [each for each in appends if each.name == append.name]
    keys = {text(each.key) for each in mine}
    # A row that is skipped before any append, or around all of them, is left out of every column.
    body = common_block(scope, loop, mine)
    body = body[next(place for place, each in enumerate(body) if scope.inside(mine[0].call, each)) :]
    whole = {
        key
        for key in keys
        if row_lists.appends_once(body, [each.call for each in mine if text(each.key) == key])
    }
    return (
        bool(whole or _has_a_whole_column(scope, loop, append))
        and text(append.key) not in whole
        and _reads_the_row(scope, loop, append)
        and not _is_padded(scope, append)
    )


def _merges_shards(scope: Scope, loop: Loop, append: Append) -> bool:
    """What one row adds in bulk is not one entry per row, and a counter is no column."""
    made = scope.resolve(append.columns)
    lists = isinstance(append.call, ast.Call) or isinstance(made, ast.Attribute) or "list" in names(made)
    # `for x in batch` goes through rows, and `for x in batches` through shards.
    named = f"{text(loop.target)} {text(loop.iter) if text(loop.iter).endswith('s') else ''}"
    return lists and (scope.declared or vocabulary.has(named, vocabulary.SHARD))


def _has_a_whole_column(scope: Scope, loop: Loop, append: Append) -> bool:
    made = scope.resolve(append.columns)
    steps = (row_lists.built(scope, each) for each in made.values) if isinstance(made, ast.Dict) else ()
    rows = text(row_lists.iterated(loop.iter))
    opened_here = callee(receiver(append.call)) == "setdefault"
    return opened_here and any(step and step.aligned and text(step.rows) == rows for step in steps)


def _asks_for_key(scope: Scope, append: Append) -> bool:
    tests = (each.test for each in scope.ancestors(append.call) if isinstance(each, ast.If))
    return any(text(append.key) in names(test) and len(names(test)) > 1 for test in tests) and not _is_padded(
        scope, append
    )


def _reads_the_row(scope: Scope, loop: Loop, append: Append) -> bool:
    """Whether the one thing between the loop and the append is a test of the row."""
    between = [each for each in scope.ancestors(append.call) if each is not loop and scope.inside(each, loop)]
    skips = (each for each in scope.preceding(append.call) if scope.inside(each, loop))
    tests = [each.test for each in between if isinstance(each, ast.If)]
    tests += [
        each.test for each in skips if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Continue)
    ]
    used = (b for test in tests for name in names(test) for b in scope.bindings(name, test))
    return not any(isinstance(each, Loop | ast.While) for each in between) and any(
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
    start = position(made) if made is not append.columns else (0, 0)
    for fill in (each for each in fills if position(each) > start):
        around = (each for each in scope.ancestors(fill) if isinstance(each, ast.For | ast.DictComp))
        headers = [each.iter if isinstance(each, ast.For) else each.generators[0].iter for each in around]
        if any(
            append.name in names(each) or contains(each, append.columns)
            for each in (scope.statement(fill), *headers)
        ):
            return True
    return False


def _is_a_batch(scope: Scope, loop: Loop, append: Append) -> bool:
    if scope.declared:
        return True
    users = list(column_users(scope, columns_of(scope, scope.resolve(append.columns))))
    # Pieces that are joined end to end, like image patches, are not one per row.
    if is_reduced(scope, users) or any(callee(call) in ("cat", "concat", "join") for call in users):
        return False
    over_keys = loop_over_keys(scope, append)
    if over_keys and vocabulary.is_not_data(last_name(receiver(over_keys.iter) or over_keys.iter)):
        return False
    plain = over_keys is not None and text(receiver(over_keys.iter) or over_keys.iter) == text(loop.target)
    given = text(loop.iter) in (each.arg for each in scope.parameters)
    if not _speaks_of_rows(scope, loop, append) and not (plain and given):
        return False
    return collates(scope, row_lists.iterated(loop.iter), append.columns)


def _speaks_of_rows(scope: Scope, loop: Loop, append: Append) -> bool:
    named = [scope.qualified_name, append.name, text(loop.target), text(loop.iter)]
    return scope.declared or vocabulary.speaks_of_rows(named)


def _hazard(scope: Scope, loop: Loop, uneven: list[Append], appends: list[Append]) -> Hazard:
    name = uneven[0].name
    message = (
        f"a column of `{name}` gets an entry only from the rows that have its key, so it comes out short "
        "and its values belong to other rows"
    )
    made = [scope.resolve(each.columns) for each in uneven]
    also: list[ast.expr | ast.stmt] = [
        *(each.call for each in uneven),
        *made,
        *filter(None, (loop_over_keys(scope, each) for each in uneven)),
    ]
    advice = "give each column one entry per row, with None for what a row lacks"
    fix = even_up(scope, loop, uneven, appends)
    if fix and not _speaks_of_rows(scope, loop, uneven[0]):
        fix = fix._replace(risks=[*fix.risks, "nothing shows that these dicts are the rows of a batch"])
    return Hazard(uneven[0].call, message, advice, fix, also)

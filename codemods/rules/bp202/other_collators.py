"""Collators in one expression: columns that are filtered, or that are paired with one row's keys."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ...analysis.guards import field_asked, first_of, presence
from ...analysis.scope import Scope
from ...analysis.syntax import argument, assignment, callee, field_read, receiver, text
from ...analysis.vocabulary import speaks_of_rows
from ...edits import Edit, Replace
from ...findings import Change, Fix, Hazard
from .cells import for_every_row
from .collators import collates, column_users, is_reduced, risks

_FILTER = re.compile(r"if \w+( in \w+|\.get\(\w+\)[ \w]*)\s*\]")


def find(scope: Scope) -> Iterator[Hazard]:
    if "for " not in scope.text or not ("zip(*" in scope.text or _FILTER.search(scope.text)):
        return
    found = [_filtered(scope, each) for each in scope.all(ast.ListComp) if each.generators[0].ifs]
    found += [_paired(scope, each) for each in scope.all(ast.Call) if "zip(*" in scope.text]
    yield from filter(None, found)


def _filtered(scope: Scope, column: ast.ListComp) -> Hazard | None:
    """`{key: [row[key] for row in rows if key in row] for key in keys}`."""
    loop, above = column.generators[0], scope.parent[column]
    target, _ = assignment(above) or (None, None)
    if isinstance(above, ast.DictComp) and column is above.value:
        mapping: ast.expr = above
        key = above.key
    elif isinstance(target, ast.Subscript):
        mapping, key = target.value, target.slice
    else:
        return None
    binding, test, cell = scope.definition(key), presence(loop.ifs[0]), (text(loop.target), text(key))
    if not (binding and binding.kind == "element" and test and test.wanted and field_asked(test) == cell):
        return None
    reads = [each for each in ast.walk(column.elt) if isinstance(each, ast.expr) and field_read(each) == cell]
    users = list(column_users(scope, [column]))
    if not reads or len(column.generators) > 1 or not collates(scope, loop.iter, mapping):
        return None
    if not scope.declared and (
        is_reduced(scope, users) or not speaks_of_rows([scope.qualified_name, *cell, text(loop.iter)])
    ):
        return None
    edits = for_every_row(scope, reads[0])
    fix = Fix(edits, risks(users), [Change(mapping, (), "short", "rows")]) if edits else None
    message = (
        "the column gets an entry only from the rows that have its key, so its values belong to other rows"
    )
    return Hazard(column, message, "give it one entry per row, with None for what a row lacks", fix)


def _paired(scope: Scope, call: ast.Call) -> Hazard | None:
    """`dict(zip(rows[0], zip(*[row.values() for row in rows])))`."""
    pairs = argument(call, 0)
    if (
        callee(call) != "dict"
        or not isinstance(pairs, ast.Call)
        or callee(pairs) != "zip"
        or len(pairs.args) != 2
    ):
        return None
    keys, columns = map(scope.resolve, pairs.args)
    rows = first_of(scope, receiver(keys, "keys") or keys)
    as_lists = isinstance(columns, ast.Call) and callee(columns) == "map" and text(columns.args[0]) == "list"
    columns = columns.args[-1] if as_lists and isinstance(columns, ast.Call) else columns
    spread = argument(columns, 0) if isinstance(columns, ast.Call) and callee(columns) == "zip" else None
    values = spread.value if isinstance(spread, ast.Starred) else None
    if not (rows and isinstance(values, ast.ListComp | ast.GeneratorExp) and receiver(values.elt, "values")):
        return None
    if text(values.generators[0].iter) != text(rows) or not collates(scope, rows, call):
        return None
    row, key, code = scope.fresh("row", "each"), scope.fresh("key", "name"), scope.module.code(rows)
    cells = f"{row}.get({key}) for {row} in {code}"
    union = f"dict.fromkeys({key} for {row} in {code} for {key} in {row})"
    edit: Edit = Replace(
        call, f"{{{key}: {f'[{cells}]' if as_lists else f'tuple({cells})'} for {key} in {union}}}"
    )
    plain = not values.generators[0].ifs and text(receiver(values.elt) or values) == text(
        values.generators[0].target
    )
    fix = Fix([edit], changes=[Change(call, (), "missing", "rows")]) if plain else None
    message = f"the keys come from one row of `{code}`, so the values of other rows may land under wrong keys"
    return Hazard(
        call, message, "take the ordered union of all rows' keys, with None for what a row lacks", fix
    )

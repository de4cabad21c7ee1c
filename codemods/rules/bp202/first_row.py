"""Keys taken from the first row."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import rows as row_lists
from ...analysis.guards import first_row_in
from ...analysis.scope import Scope
from ...analysis.syntax import assignment, callee, item_read, names, receiver, substituted, text, walk
from ...edits import Edit, Insert, Replace, ReplaceStatement
from ...findings import Change, Fix, Hazard
from .collators import collates, column_users, is_reduced, risks

_WRAPPERS = ("list", "tuple", "set", "sorted", "frozenset")


class Keys(NamedTuple):
    """`node` gives the keys of `mapping`, which is reached through `first`, the first of `rows`."""

    node: ast.expr
    mapping: ast.expr
    first: ast.expr
    rows: ast.expr


def find(scope: Scope) -> Iterator[Hazard]:
    if "for " not in scope.text or not any(sign in scope.text for sign in ("[0]", "[-1]", "next(")):
        return
    loops: dict[ast.expr, tuple[Keys, list[ast.For | ast.DictComp]]] = {}
    candidates: list[ast.For | ast.DictComp] = [*scope.all(ast.For), *scope.all(ast.DictComp)]
    for loop in candidates:
        if keys := _keys(scope, _header(loop).iter):
            loops.setdefault(keys.node, (keys, []))[1].append(loop)
    for keys, users in loops.values():
        if found := _collator(scope, keys, users):
            yield found


def _header(loop: ast.For | ast.DictComp) -> ast.For | ast.comprehension:
    return loop if isinstance(loop, ast.For) else loop.generators[0]


def _keys(scope: Scope, node: ast.expr, hops: int = 5) -> Keys | None:
    mapping = receiver(node, "keys", "items") or node
    if not hops:
        return None
    if isinstance(node, ast.Call) and callee(node) in _WRAPPERS and node.args:
        return _keys(scope, node.args[0], hops - 1)
    if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
        picks = text(node.elt) in names(node.generators[0].target) and len(node.generators) == 1
        return _keys(scope, node.generators[0].iter, hops - 1) if picks else None
    if isinstance(node, ast.DictComp) and text(node.value) == "[]":
        return _keys(scope, node.generators[0].iter, hops - 1)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return _keys(scope, node.left, hops - 1)
    value = scope.resolve(node)
    derived = isinstance(value, ast.ListComp | ast.SetComp | ast.DictComp | ast.BinOp)
    if value is not node and (derived or callee(value) in (*_WRAPPERS, "keys")):
        return _keys(scope, value, hops - 1)
    for each in (mapping, scope.resolve(mapping)):
        if found := first_row_in(scope, each):
            return Keys(node, each, *found)
    return None


def _cells(scope: Scope, keys: Keys, loop: ast.For | ast.DictComp) -> Iterator[ast.expr]:
    """The reads of the loop's key from each row."""
    target = _header(loop).target
    key = text(target.elts[0] if isinstance(target, ast.Tuple) else target)
    for node in walk(loop.body if isinstance(loop, ast.For) else [loop.value]):
        read = item_read(node)
        if (
            read
            and isinstance(node, ast.expr)
            and text(read[1]) == key
            and _is_a_row(scope, read[0], keys.rows)
        ):
            yield node


def _is_a_row(scope: Scope, node: ast.expr, rows: ast.expr) -> bool:
    family = {text(step.rows) for step in row_lists.lineage(scope, rows)}
    for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
        binding = scope.definition(name)
        over = binding.value if binding and binding.kind == "element" else None
        if over and text(row_lists.iterated(over)) in family:
            return True
    return False


def _result(scope: Scope, loop: ast.For | ast.DictComp) -> ast.expr | None:
    """The mapping that the loop fills, key by key."""
    if isinstance(loop, ast.DictComp):
        return loop
    key = names(loop.target)
    for node in walk(loop.body):
        if isinstance(node, ast.Subscript) and names(node.slice) & key:
            appended = getattr(scope.parent[node], "attr", "") in ("append", "extend")
            if appended or isinstance(node.ctx, ast.Store):
                return node.value
    return None


def _collator(scope: Scope, keys: Keys, loops: list[ast.For | ast.DictComp]) -> Hazard | None:
    cells = [cell for loop in loops for cell in _cells(scope, keys, loop)]
    results = [result for loop in loops if (result := _result(scope, loop))]
    if not cells or not results or not any(collates(scope, keys.rows, result) for result in results):
        return None
    columns = [scope.parent[cell] for cell in cells]
    lists = [each for each in columns if isinstance(each, ast.ListComp | ast.GeneratorExp)]
    appended_to = (holder for each in columns if isinstance(holder := receiver(each, "append"), ast.Name))
    users = list(column_users(scope, [*lists, *map(scope.resolve, appended_to)]))
    if not scope.declared and is_reduced(users):
        return None
    message = (
        f"the keys come from one row of `{scope.module.code(keys.rows)}`, so a key that it lacks is "
        "dropped from every row, and the result depends on row order"
    )
    fix = _fix(scope, keys, loops, cells)
    if fix:
        indirect = [cell for cell, above in zip(cells, columns, strict=True) if above not in lists]
        reasons = [*risks(users), *(_used_in_place(scope, cell) for cell in indirect)]
        reasons += _other_uses(scope, keys, loops)
        mended = tuple(receiver(_header(loop).iter) or _header(loop).iter for loop in loops)
        changes = [Change(each, (), "missing", "rows", mended=mended) for each in results]
        fix = Fix(fix.edits, list(filter(None, reasons)), changes)
    advice = "take the ordered union of all rows' keys, with None for what a row lacks"
    return Hazard(keys.node, message, advice, fix, also=[*loops])


def _used_in_place(scope: Scope, cell: ast.expr) -> str:
    above = scope.parent[cell]
    return (
        ""
        if callee(above) == "append"
        else f"the code around `{scope.module.code(cell)}` may not accept None"
    )


def _other_uses(scope: Scope, keys: Keys, loops: list[ast.For | ast.DictComp]) -> list[str]:
    target, _ = assignment(scope.statement(keys.node)) or (None, None)
    if not isinstance(target, ast.Name) or any(scope.inside(keys.node, loop) for loop in loops):
        return []
    others = (
        each
        for each in scope.reads(target.id)
        if not any(scope.inside(each, _header(loop).iter) for loop in loops)
    )
    return [f"`{target.id}` is also used on line {each.lineno}" for each in others][:1]


def _fix(scope: Scope, keys: Keys, loops: list[ast.For | ast.DictComp], cells: list[ast.expr]) -> Fix | None:
    code = scope.module.code
    if receiver(keys.node, "items") or not scope.unchanged(keys.rows, keys.node):
        return None
    edits: list[Edit] = []
    for loop in loops:
        for node in walk(loop.body if isinstance(loop, ast.For) else [loop.value, *loop.generators[0].ifs]):
            read = item_read(node)
            # Code that looks at the first row's value to choose what to do has no value to look at otherwise.
            if read and text(read[1]) in names(_header(loop).target) and first_row_in(scope, read[0]):
                return None
    for cell in cells:
        if isinstance(cell, ast.Subscript):
            edits.append(Replace(cell, f"{scope.module.operand(cell.value)}.get({code(cell.slice)})"))
        elif (
            isinstance(cell, ast.Call)
            and len(cell.args) == 1 + (callee(cell) == "getattr")
            and callee(cell) != "get"
        ):
            edits.append(Replace(cell, f"{code(cell)[:-1]}, None)"))
    taken = names(keys.mapping) | names(keys.rows)
    row, key = (
        next(name for name in options if name not in taken) for options in (("row", "each"), ("key", "name"))
    )
    each_mapping = scope.module.spell(substituted(keys.mapping, keys.first, row))
    union = f"dict.fromkeys({key} for {row} in {code(keys.rows)} for {key} in {each_mapping})"
    union += ".keys()" if isinstance(scope.parent[keys.node], ast.BinOp) else ""
    around = (each for each in scope.ancestors(keys.node) if isinstance(each, ast.For))
    over_rows = next(
        (each for each in around if text(row_lists.iterated(each.iter)) == text(keys.rows)), None
    )
    if over_rows:  # once, not once for each row
        name = scope.fresh("keys", "all_keys")
        edits += [Insert(over_rows, f"{name} = {union}", after=False), Replace(keys.node, name)]
    else:
        edits.append(Replace(keys.node, union))
    binding = scope.definition(keys.first)
    if (
        binding
        and len(scope.occurrences(keys.first)) == 1
        and scope.inside(keys.first, keys.node)
        and assignment(binding.node)
    ):
        edits.append(ReplaceStatement(scope.statement(binding.node), ""))
    return Fix(edits)

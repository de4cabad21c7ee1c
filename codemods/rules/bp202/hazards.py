"""Word the findings about collators, and make their fixes. None is safe: each puts None in a list."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.scope import Scope
from ...analysis.syntax import callee, is_path, position, receiver, root, text
from ...analysis.values import Row
from ...edits import KEPT, AddElse, DropFilters, Edit, Insert, Replace
from ...findings import Change, Fix, Hazard
from .collators import FirstRowKeys, ShortColumn, first_row_keys, short_columns

_GAINS_NONE = "a column gets None for each row that lacks its key"


def find(scope: Scope) -> Iterator[Hazard]:
    short = list(short_columns(scope))
    yield from _short(scope, short)
    reported = {store.node for each in short for store in each.field.stores}
    for found in first_row_keys(scope):
        if not (found.field and found.field.stores[0].node in reported):
            yield _keys_of_one_row(scope, found)


def _short(scope: Scope, columns: list[ShortColumn]) -> Iterator[Hazard]:
    seen = set()
    for found in columns:
        field, gap = found.field, found.gap.node
        appends = [call for each in found.column.makers if (call := _append_of(scope, each))]
        stores = [store.node for store in field.stores]
        if found.takes_any_key:
            node = appends[0] if appends else gap
            message = "a row adds only to the keys that it has, so later entries shift to other rows"
            target = node.target if isinstance(node, ast.AugAssign) else receiver(node)
            column = scope.module.code(target) if target else "columns[key]"
            advice = (
                f"add None to `{column}` for a row that lacks the key, or let `collate` with `Fill` do so"
            )
            edits = _over_all_keys(scope, found, appends)
        else:
            node = gap
            message = (
                f"a row that lacks {field.shown} adds nothing to it, so later entries shift to other rows"
            )
            advice = (
                f"add a stand-in to {field.shown} for such a row, or raise unless all rows or none have it"
            )
            edits = _with_stand_in(scope, found, appends)
        if (place := gap if found.takes_any_key else (gap, field.key)) in seen:
            continue
        seen.add(place)
        change = Change(
            field.names,
            "short",
            _lists(scope, found, appends),
            _holders(scope, found),
            field.batch.maker,
            adds_none=True,
        )
        keys = [store.key_value for store in field.stores]
        by_first_row = any(isinstance(key, Row) and key.first for key in keys)  # it would still drop keys
        usable = edits and not by_first_row and found.column.can_hold_none and not found.column.flat
        fix = Fix(edits, [_GAINS_NONE], change, "give each column None for such a row") if usable else None
        guards = [each for store in stores for each in scope.ancestors(store) if isinstance(each, ast.If)]
        yield Hazard(node, message, advice, fix, [*appends, *stores, *guards], found.opt_in_rule(scope))


def _append_of(scope: Scope, added: ast.expr) -> ast.Call | ast.AugAssign | None:
    """The `append`, `extend` or `+=` that adds this expression to a list."""
    above = scope.parent.get(added)
    above = scope.parent[above] if isinstance(above, ast.List | ast.Tuple) else above
    if isinstance(above, ast.Call) and receiver(above, "append", "extend"):
        return above
    return above if isinstance(above, ast.AugAssign) else None


def _lists(scope: Scope, found: ShortColumn, appends: list[ast.Call | ast.AugAssign]) -> list[ast.expr]:
    """The expressions that give the list which grows longer."""
    named = [each for call in appends if isinstance(each := receiver(call), ast.Name)]
    later = [read for each in named for read in scope.reads(each.id) if position(read) > position(each)]
    return [*later, *(each for each in found.column.makers if isinstance(each, ast.ListComp))]


def _holders(scope: Scope, found: ShortColumn | FirstRowKeys) -> list[ast.expr]:
    """The expressions that give the mapping of columns."""
    holders: list[ast.expr] = []
    for store in found.field.stores if found.field else ():
        if store.holder:
            holders += scope.uses(store.holder, found.field.names if found.field else ())
        elif isinstance(holder := scope.parent.get(store.node), ast.expr):
            holders.append(holder)
    return holders


def _with_stand_in(scope: Scope, found: ShortColumn, appends: list[ast.Call | ast.AugAssign]) -> list[Edit]:
    """`else: masks.append(None)`, or `[row.mask if ... else None for row in rows]`."""
    node, code = found.gap.node, scope.module.code
    if len(found.column.gaps) > 1 or len(found.column.makers) > 1:
        return []
    if isinstance(node, ast.ListComp) and len(node.generators) == len(node.generators[0].ifs) == 1:
        test = node.generators[0].ifs[0]
        if any(isinstance(each, ast.NamedExpr | ast.IfExp) for each in (*ast.walk(test), node.elt)):
            return []
        if text(test) == f"{text(node.elt)} is not None":
            return [DropFilters(node)]
        return [DropFilters(node), Replace(node.elt, f"{KEPT} if {code(test)} else None", keep=node.elt)]
    column = receiver(appends[0], "append") if appends else None
    if not (isinstance(node, ast.If) and column and is_path(column)) or node.orelse:
        return []
    return (
        [AddElse(node, f"{code(column)}.append(None)")] if node.body == [scope.statement(appends[0])] else []
    )


def _over_all_keys(scope: Scope, found: ShortColumn, appends: list[ast.Call | ast.AugAssign]) -> list[Edit]:
    """Go through the keys of all rows in place of `row.items()`, if the two loops do nothing else."""
    inner = scope.parent.get(found.gap.node)
    outer = scope.parent.get(inner) if inner else None
    row = receiver(found.gap.node, "items")
    if not (isinstance(inner, ast.For) and isinstance(outer, ast.For) and row and len(appends) == 1):
        return []
    if text(row) != text(outer.target) or not is_path(outer.iter) or len(found.column.gaps) > 1:
        return []
    if not isinstance(inner.target, ast.Tuple) or inner.body != [scope.statement(appends[0])] or inner.orelse:
        return []
    (key, value), added = map(text, inner.target.elts), found.column.makers[0]
    code, keys = scope.module.code, scope.fresh("keys", "all_keys")
    if text(added) != value or sum(scope.inside(each, inner) for each in scope.reads(value)) > 1:
        return []
    rows = code(outer.iter)
    listed = f"{rows} = list({rows})\n" if _may_be_used_up(scope, outer.iter) else ""
    return [
        Insert(outer, f"{listed}{keys} = {_union(rows, code(row), key)}"),
        Replace(inner.target, key),
        Replace(inner.iter, keys),
        Replace(added, f"{code(row)}.get({key})"),
    ]


def _may_be_used_up(scope: Scope, rows: ast.expr) -> bool:
    """Whether it is a local iterator, or a parameter that only one loop reads."""
    if not isinstance(rows, ast.Name) or rows.id not in scope.bound:
        return False
    is_given = any(each.arg == rows.id and not each.annotation for each in scope.parameters)
    return scope.is_an_iterator(rows) or (is_given and len(scope.reads(rows.id)) == 1)


def _union(rows: str, row: str, key: str) -> str:
    """The keys of all rows, in the order first seen."""
    return f"dict.fromkeys({key} for {row} in {rows} for {key} in {row}.keys())"


def _keys_of_one_row(scope: Scope, found: FirstRowKeys) -> Hazard:
    ending = ", and one that a later row lacks raises" if found.opt_in_rule == "BP203" else ""
    message = f"the keys are the first row's, so a key that it lacks is dropped from every row{ending}"
    rows = found.column.source
    call = f"collate({scope.module.code(rows) if rows and is_path(rows) else 'rows'})"
    advice = f"take the keys from all rows, or use `{call}`, which names a key that only some have"
    also: list[ast.expr | ast.stmt] = [scope.statement(found.keys), *(each.node for each in found.reads)]
    return Hazard(found.keys, message, advice, _from_all_rows(scope, found), also, found.opt_in_rule)


def _from_all_rows(scope: Scope, found: FirstRowKeys) -> Fix | None:
    """The union of the rows' keys, if each read of a row is simply put in a list."""
    code, source = scope.module.code, found.column.source
    first = scope.resolve(receiver(found.keys, "keys") or found.keys)
    if not (found.column.can_hold_none and found.field and source and is_path(source) and found.reads):
        return None
    if not isinstance(first, ast.Subscript) or text(first.value) != text(source):
        return None
    edits: list[Edit] = []
    for read in found.reads:
        node, above = read.node, scope.parent[read.node]
        if read.row.first or (read.raises and not isinstance(node, ast.Subscript)):
            return None
        if not (getattr(above, "elt", None) is node or callee(above) == "append"):
            return None
        if isinstance(node, ast.Subscript):
            edits.append(Replace(node, f"{code(node.value)}.get({code(node.slice)})"))
    reads = [each.node for each in found.reads]
    taken = {text(root(source))}
    row, key = (name if name not in taken else scope.fresh(name) for name in ("row", "key"))
    if isinstance(scope.parent[found.keys], ast.BinOp | ast.Compare) or _is_used_as_a_set(scope, found.keys):
        return None
    edits.append(Replace(found.keys, _union(code(source), row, key)))
    column = [store.source for store in found.field.stores if store.source and store.source not in reads]
    change = Change((), "short", column, _holders(scope, found), adds_none=True)
    return Fix(edits, [_GAINS_NONE], change, "take the keys from all rows, with None where a row lacks one")


def _is_used_as_a_set(scope: Scope, keys: ast.expr) -> bool:
    """`keys - {"id"}` works on a view of keys, but not on a dict."""
    above = scope.parent[keys]
    reads = scope.reads(text(above.targets[0])) if isinstance(above, ast.Assign) else []
    return any(isinstance(scope.parent[each], ast.BinOp | ast.Compare | ast.Attribute) for each in reads)

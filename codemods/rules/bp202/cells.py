"""Make the read of one row's value give None where the row lacks the key."""

from __future__ import annotations

import ast

from ...analysis.guards import field_asked, presence
from ...analysis.scope import Scope
from ...analysis.syntax import callee, item_read, positional, text
from ...edits import KEPT, DropFilters, Edit, Replace, Unwrap


def whole_cell(scope: Scope, read: ast.expr) -> ast.expr:
    """All that is computed from `row[key]` on its way into the column, as in `row[key].lower()`."""
    node = read
    while isinstance(read, ast.Subscript) and isinstance(above := scope.parent[node], ast.expr):
        if node is getattr(above, "elt", None) or (callee(above) == "append" and node in positional(above)):
            return node
        if not isinstance(above, ast.Attribute | ast.Call | ast.Subscript | ast.BinOp | ast.UnaryOp):
            break
        node = above
    return read


def _is_joined(scope: Scope, read: ast.expr) -> bool:
    """Whether its entries go into the column, and not it as one entry."""
    above = scope.parent[read]
    if read is getattr(above, "elt", None):
        user = (
            scope.parent[scope.parent[above]]
            if isinstance(scope.parent[above], ast.Starred)
            else scope.parent[above]
        )
        return callee(user) in ("chain", "from_iterable") or (
            callee(user) == "sum" and len(positional(user)) == 2
        )
    flattened = isinstance(above, ast.comprehension) and read is above.iter
    if flattened and isinstance(made := scope.parent[above], ast.ListComp):
        return above is not made.generators[0] and text(made.elt) == text(getattr(above, "target", read))
    return callee(above) == "extend" or (
        isinstance(above, ast.AugAssign) and isinstance(above.target, ast.Subscript) and "[]" in scope.text
    )


def _only_asks(test: ast.expr, whole: ast.expr, read: ast.expr) -> bool:
    """Whether a filter can go: it keeps from the computation no value that is there."""
    own = presence(test)
    return whole is read or (own is not None and own.how == "key")


def for_every_row(scope: Scope, cell: ast.expr) -> list[Edit] | None:
    """Edits after which the cell is read from every row, and is None where the row lacks the key."""
    code, above = scope.module.code, scope.parent[cell]
    holder, key = item_read(cell) or (cell, cell)
    edits: list[Edit] = []
    whole, asked = whole_cell(scope, cell), f"{code(key)} in {scope.module.operand(holder)}"
    if isinstance(cell, ast.Subscript) and _is_joined(scope, cell):
        # It is a shard's column, so what stands in for it is a None for each of that shard's rows.
        size = f"len(next(iter({scope.module.operand(holder)}.values()), ()))"
        filled = f"{KEPT} if {asked} else [None] * {size}"
        edits.append(
            Replace(cell, f"({filled})" if isinstance(above, ast.comprehension) else filled, keep=cell)
        )
    elif whole is not cell:
        edits.append(Replace(whole, f"{KEPT} if {asked} else None", keep=whole))
    elif isinstance(cell, ast.Subscript):
        edits.append(Replace(cell, f"{scope.module.operand(holder)}.get({code(key)})"))
    elif (
        isinstance(cell, ast.Call) and callee(cell) != "get" and len(cell.args) == 1 + (callee(cell) != "pop")
    ):
        edits.append(Replace(cell, f"{code(cell)[:-1]}, None)"))

    def skips_rows(test: ast.expr) -> bool:
        own = presence(test)
        return own is not None and field_asked(own) == (text(holder), text(key))

    for around in scope.ancestors(cell):
        if isinstance(around, ast.ListComp | ast.GeneratorExp):
            tests = around.generators[0].ifs
            if any(scope.inside(cell, test) and skips_rows(test) for test in tests):
                return []  # it goes with its filter
            if any(map(skips_rows, tests)):
                return (
                    [*edits, DropFilters(around)]
                    if len(tests) == 1 and around.elt is whole and _only_asks(tests[0], whole, cell)
                    else None
                )
        elif isinstance(around, ast.If) and not around.orelse and skips_rows(around.test):
            if scope.inside(cell, around.test):
                return []
            plain = (
                around.body == [scope.statement(cell)]
                and callee(scope.parent[whole]) == "append"
                and _only_asks(around.test, whole, cell)
            )
            return [*edits, Unwrap(around)] if plain and not scope.is_elif(around) else None
    return edits

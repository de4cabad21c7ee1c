"""Rewrite a loop so that each row adds one entry to every column."""

from __future__ import annotations

import ast

from ...analysis.flow import follow
from ...analysis.guards import field_asked, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    is_empty,
    item_read,
    leaves,
    position,
    receiver,
    string,
    text,
    walk,
)
from ...analysis.uses import tests_value
from ...analysis.vocabulary import IN_EVERY_ROW
from ...edits import KEPT, AddElse, Edit, Insert, Replace
from ...findings import Change, Fix
from .appends import Append, common_block, loop_over_keys
from .collators import column_users, columns_of, risks


def even_up(scope: Scope, loop: Loop, uneven: list[Append], appends: list[Append]) -> Fix | None:
    """`uneven` are those of `appends` that some rows skip."""
    for each in appends:
        made = scope.resolve(each.columns)
        loops = (a for a in scope.ancestors(each.call) if isinstance(a, Loop | ast.While))
        repeats = {a for a in loops if not scope.inside(made, a)} - {loop, loop_over_keys(scope, each)}
        if repeats or not isinstance(scope.statement(each.call), ast.Expr | ast.AugAssign):
            return None
    exits = _exits(scope, loop)
    late = [each for each in exits if position(each) > position(appends[0].call)]
    fix = None if late else _with_else(scope, loop, uneven, appends)
    if fix is None and any(_needs_measuring(scope, loop, each) for each in uneven):
        fix = None if late else _measured(scope, loop, uneven, appends)
    elif fix is None:
        fix = _padded(
            scope, loop, uneven, late, counted=len(late) < len(exits) or isinstance(loop, ast.AsyncFor)
        )
    if fix is None:
        return None
    reasons, changes = list(fix.risks), list(fix.changes)
    for name, each in {each.name: each for each in uneven}.items():
        named = [string(other.key) for other in uneven if other.name == name]
        keys = () if None in named else tuple(filter(None, named))  # noqa: BP201
        columns = [one for one in columns_of(scope, scope.resolve(each.columns)) if _may_be_one_of(one, keys)]
        reasons += risks(column_users(scope, columns)) or _read_later(scope, loop, columns)
        changes.append(Change(each.columns, keys, "short", "rows"))
    return Fix(fix.edits, reasons, changes)


def _may_be_one_of(column: ast.expr, keys: tuple[str, ...]) -> bool:
    """Whether this read may give a column that was short. No keys means any."""
    read = item_read(column)
    key = string(read[1]) if read else None
    return key is None or (key in keys if keys else key not in IN_EVERY_ROW)


def _maker(scope: Scope, made: ast.expr) -> str:
    """The name of the class that is called, whatever it was imported as."""
    return scope.dotted(made.func).rpartition(".")[2] if isinstance(made, ast.Call) else ""


def _read_later(scope: Scope, loop: Loop, columns: list[ast.expr]) -> list[str]:
    """The first place after the loop that goes through a column's entries, or counts them."""
    for node, route in (step for column in columns for step in follow(scope, column)):
        above = scope.parent[node]
        goes_through = isinstance(above, Loop | ast.comprehension) or callee(above) == "len"
        picks = isinstance(above, ast.Subscript) and node is above.value
        if (
            not route
            and position(node) > position(loop)
            and not scope.inside(node, loop)
            and (goes_through or picks or tests_value(scope, node))
        ):
            return [f"line {node.lineno} reads a column that may now be longer and hold None"]
    return []


def _needs_measuring(scope: Scope, loop: Loop, append: Append) -> bool:
    """Whether the number of passes says nothing of how long the columns are."""
    rebound = any(scope.inside(each.node, loop) for each in scope.bound.get(append.name, ()))
    emptied = any(
        scope.inside(each, loop) for each in scope.calls_on(append.columns, "clear", "pop", "popitem")
    )
    return append.many or isinstance(append.columns, ast.Attribute) or rebound or emptied


def _measured(scope: Scope, loop: Loop, uneven: list[Append], appends: list[Append]) -> Fix | None:
    """As `_padded`, with the rows so far taken from the longest column."""
    name, kept = uneven[0].name, isinstance(uneven[0].columns, ast.Attribute)
    if len({(each.name, each.many) for each in uneven}) > 1 or not (
        kept or _starts_empty(scope, loop, uneven[0])
    ):
        return None
    first, *_, last = [each for each in loop.body if any(scope.inside(a.call, each) for a in appends)] * 2
    uses = (
        each
        for each in scope.occurrences(uneven[0].columns)
        if first.lineno <= each.lineno <= (last.end_lineno or 0)
    )
    if any(
        isinstance(scope.parent[each], ast.Call | ast.Yield)
        or getattr(scope.parent[each], "attr", "") == "clear"
        for each in uses
    ):
        return None  # they are handed on or emptied in the middle of a row
    longest = f"max(map(len, {name}.values()), default=0)"
    filled, column = scope.fresh("filled", "rows_so_far"), scope.fresh("column", "values")
    many = any(each.many for each in uneven)
    padding = f"{column}.extend([None] * ({filled}{'' if many else ' + 1'} - len({column})))"
    closing = (f"{filled} = {longest}\n" if many else "") + f"for {column} in {name}.values():\n    {padding}"
    edits = [
        Insert(first, f"{filled} = {longest}", after=False),
        *(_open_column(scope, each, filled) for each in uneven),
        Insert(last, closing),
    ]
    reasons = ["the lists that are joined are not evidently one entry per row"] if many else []
    return Fix(edits, [*reasons, *([f"`{name}` is used in other methods too"] if kept else [])])


def _with_else(scope: Scope, loop: Loop, uneven: list[Append], appends: list[Append]) -> Fix | None:
    """Where the code names the keys, an `else` keeps the row's place, and every shard has the column."""
    lines: dict[ast.If, list[str]] = {}
    changes = []
    for each in uneven:
        branch, over_keys = scope.parent[scope.statement(each.call)], loop_over_keys(scope, each)
        if (
            not isinstance(branch, ast.If)
            or branch.orelse
            or branch not in (over_keys.body if over_keys else common_block(scope, loop, appends))
        ):
            return None
        listed = getattr(scope.resolve(over_keys.iter), "elts", [None]) if over_keys else [each.key]
        keys = tuple(filter(None, map(string, listed)))
        same = [a for a in appends if (a.name, text(a.key)) == (each.name, text(each.key))]
        if len(keys) < len(listed) or len(same) > 1 or each.many or isinstance(each.key, ast.JoinedStr):
            return None
        if over_keys and (scope.parent[over_keys] is not loop or _exits(scope, over_keys)):
            return None
        made, column = (
            scope.resolve(each.columns),
            receiver(each.call) or getattr(each.call, "target", each.key),
        )
        opened = set(keys) <= set(map(string, made.keys if isinstance(made, ast.Dict) else ()))
        if not (opened or _maker(scope, made) == "defaultdict" or callee(column) == "setdefault"):
            return None
        lines.setdefault(branch, []).append(f"{scope.module.code(column)}.append(None)")
        changes += [] if opened else [Change(each.columns, keys, "missing", "rows")]
    return Fix([AddElse(branch, "\n".join(code)) for branch, code in lines.items()], changes=changes)


def _padded(
    scope: Scope, loop: Loop, uneven: list[Append], late: list[ast.stmt], *, counted: bool
) -> Fix | None:
    """Open each new column with a None for the rows so far, and even all columns up after each row.

    `late` are the exits after an append. Rows are `counted` if some are left out before any.
    """
    if not all(_starts_empty(scope, loop, each) for each in uneven):
        return None
    index, edits = _row_counter(scope, loop) if counted else _row_index(scope, loop)
    # A column that the code names is opened at once, so that every shard has it.
    named = [each for each in uneven if string(each.key) is not None]
    edits += [Insert(loop, f"{each.name}[{scope.module.code(each.key)}] = []", after=False) for each in named]
    edits += [_open_column(scope, each, index) for each in uneven if each not in named]
    column = scope.fresh("column", "values")
    padding = [
        f"for {column} in {name}.values():\n    {column}.extend([None] * ({index} + 1 - len({column})))"
        for name in dict.fromkeys(each.name for each in uneven)
    ]
    reasons = []
    if len(padding) > 1:
        reasons.append("a key whose values go to different dicts in different rows ends up in each of them")
    if late or any(_is_filtered(scope, loop, each) for each in uneven):
        reasons.append(
            "a row that adds nothing gets None in every column, though it may be meant to be left out"
        )
    closing = "\n".join([*padding, *([f"{index} += 1"] if counted else [])])
    edits += [Insert(each, closing, after=False) for each in late]
    edits += [] if leaves(loop.body) else [Insert(loop.body[-1], closing)]
    return Fix(
        edits, reasons, [Change(each.columns, (string(each.key) or "",), "missing", "rows") for each in named]
    )


def _exits(scope: Scope, loop: Loop) -> list[ast.stmt]:
    """Each `continue` and `break` of this very loop."""
    found = (each for each in walk(loop.body) if isinstance(each, ast.Continue | ast.Break))
    return [
        each
        for each in found
        if next((a for a in scope.ancestors(each) if isinstance(a, Loop | ast.While)), None) is loop
    ]


def _row_counter(scope: Scope, loop: Loop) -> tuple[str, list[Edit]]:
    count = scope.fresh("kept", "kept_rows")
    return count, [Insert(loop, f"{count} = 0", after=False)]


def _starts_empty(scope: Scope, loop: Loop, append: Append) -> bool:
    """Whether the mapping holds only columns, none of which has an entry before the loop."""
    made = scope.resolve(append.columns)
    first = (
        made.values if isinstance(made, ast.Dict) else [made.value] if isinstance(made, ast.DictComp) else []
    )
    if isinstance(made, ast.Call):
        # Python 3.10 prints a space before a lambda's colon.
        factories = [*map(text, made.args)] in ([], ["list"], ["lambda: []"], ["lambda : []"])
        empty = (
            _maker(scope, made) in ("defaultdict", "dict", "OrderedDict") and factories and not made.keywords
        )
    else:
        empty = isinstance(made, ast.Dict | ast.DictComp)
    for read in scope.reads(append.name):
        if position(made) < position(read) < position(loop):
            return False
        if scope.inside(read, loop) and (pair := assignment(scope.parent[scope.parent[read]])):
            first = [*first, pair[1]] if pair[0] is scope.parent[read] else first
    opened = _opened_with_its_entry(scope, append)
    return empty and all(is_empty(each) or each is opened for each in first)


def _opened_with_its_entry(scope: Scope, append: Append) -> ast.expr | None:
    """`[value]` in `if key in columns: columns[key].append(value)`, `else: columns[key] = [value]`."""
    branch = scope.parent[scope.statement(append.call)]
    asked = presence(branch.test) if isinstance(branch, ast.If) else None
    if not (asked and isinstance(branch, ast.If) and field_asked(asked) == (append.name, text(append.key))):
        return None
    values = (pair[1] for pair in map(assignment, branch.orelse if asked.wanted else branch.body) if pair)
    return next((each for each in values if text(each) == f"[{text(append.value)}]"), None)


def _is_filtered(scope: Scope, loop: Loop, append: Append) -> bool:
    over_keys = loop_over_keys(scope, append)
    return over_keys is not None and scope.parent[over_keys] is not loop


def _row_index(scope: Scope, loop: Loop) -> tuple[str, list[Edit]]:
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
    columns, key = append.name, scope.module.code(append.key)
    if opened := _opened_with_its_entry(scope, append):
        return Replace(opened, f"[None] * {index} + {KEPT}", keep=opened)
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

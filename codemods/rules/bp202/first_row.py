"""Keys taken from the first row."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple, cast

from ...analysis import rows as row_lists
from ...analysis.guards import first_row_in
from ...analysis.scope import Scope
from ...analysis.syntax import (
    argument,
    assignment,
    callee,
    is_empty,
    is_none,
    item_read,
    names,
    receiver,
    substituted,
    text,
    walk,
)
from ...edits import Edit, Insert, Replace, ReplaceStatement
from ...findings import Change, Fix, Hazard
from .cells import for_every_row, whole_cell
from .collators import collates, column_users, is_reduced, risks

_FIRST_ROW = re.compile(r"\[(0|-1)\]|next\(|\*\w+ ?=")
_WRAPPERS = ("list", "tuple", "set", "sorted", "frozenset")
_SAMPLED = "the code looks at one row's value to choose what to do, and other rows may now give None"

KeyLoop = ast.For | ast.DictComp | ast.GeneratorExp | ast.ListComp | ast.SetComp


class Keys(NamedTuple):
    """`node` gives the keys of `mapping`, which is reached through `first`, the first of `rows`."""

    node: ast.expr
    mapping: ast.expr
    first: ast.expr
    rows: ast.expr


def find(scope: Scope) -> Iterator[Hazard]:
    if "for " not in scope.text or not _FIRST_ROW.search(scope.text):
        return
    loops: dict[ast.expr, tuple[Keys, list[KeyLoop]]] = {}
    candidates: list[KeyLoop] = [*scope.all(ast.For), *scope.all(ast.DictComp)]
    for call in scope.all(ast.Call) if "dict(" in scope.text else ():
        if callee(call) == "dict":
            candidates += [each for each in call.args if isinstance(each, ast.GeneratorExp | ast.ListComp)]
    for loop in candidates:
        if keys := _keys(scope, _header(loop).iter):
            loops.setdefault(keys.node, (keys, []))[1].append(loop)
    for keys, users in loops.values():
        if found := _collator(scope, keys, users):
            yield found


def _header(loop: KeyLoop) -> ast.For | ast.comprehension:
    return loop if isinstance(loop, ast.For) else loop.generators[0]


def _body(loop: KeyLoop) -> list[ast.AST]:
    if isinstance(loop, ast.For):
        return [*loop.body]
    return [loop.value if isinstance(loop, ast.DictComp) else loop.elt, *loop.generators[0].ifs]


def _key(loop: KeyLoop) -> str:
    target = _header(loop).target
    return text(target.elts[0] if isinstance(target, ast.Tuple) else target)


def _keys(scope: Scope, node: ast.expr, hops: int = 5) -> Keys | None:
    mapping = receiver(node, "keys", "items") or node
    if not hops:
        return None
    if isinstance(node, ast.Call) and callee(node) in _WRAPPERS and node.args:
        return _keys(scope, node.args[0], hops - 1)
    if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
        picks = text(node.elt) in names(node.generators[0].target) and len(node.generators) == 1
        return _keys(scope, node.generators[0].iter, hops - 1) if picks else None
    if isinstance(node, ast.DictComp) and isinstance(node.value, ast.List):
        return _keys(scope, node.generators[0].iter, hops - 1)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return _keys(scope, node.left, hops - 1)
    if isinstance(node, ast.IfExp):  # `rows[0].keys() if rows else []`
        sides = [
            each
            for each in (node.body, node.orelse)
            if not is_empty(each) and text(each) not in ("{}", "set()")
        ]
        return _keys(scope, sides[0], hops - 1) if len(sides) == 1 else None
    value = scope.resolve(node)
    derived = isinstance(value, ast.ListComp | ast.SetComp | ast.DictComp | ast.BinOp | ast.IfExp)
    if value is not node and (derived or callee(value) in (*_WRAPPERS, "keys")):
        return _keys(scope, value, hops - 1)
    for each in (mapping, scope.resolve(mapping)):
        if found := first_row_in(scope, each):
            return Keys(node, each, *found)
    return None


def _cells(scope: Scope, keys: Keys, loop: KeyLoop) -> Iterator[ast.expr]:
    """The reads of the loop's key from each row."""
    for node in walk(_body(loop)):
        read = item_read(node)
        if (
            read
            and isinstance(node, ast.expr)
            and text(read[1]) == _key(loop)
            and _is_a_row(scope, read[0], keys.rows)
        ):
            yield node


def _is_a_row(scope: Scope, node: ast.expr, rows: ast.expr) -> bool:
    family = {text(step.rows) for step in row_lists.lineage(scope, rows)}
    for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
        binding = scope.definition(name)
        over = binding.value if binding and binding.kind == "element" else _mapped_over(scope, name)
        if over and text(row_lists.iterated(over)).removesuffix("[1:]") in family:
            return True
    return False


def _mapped_over(scope: Scope, name: ast.Name) -> ast.expr | None:
    """`rows` for the `row` in `map(lambda row: ..., rows)`."""
    function = next((each for each in scope.ancestors(name) if isinstance(each, ast.Lambda)), None)
    call = (
        scope.parent[function]
        if function and [each.arg for each in function.args.args] == [name.id]
        else None
    )
    return argument(call, 1) if isinstance(call, ast.Call) and callee(call) == "map" else None


def _result(scope: Scope, loop: KeyLoop) -> ast.expr | None:
    """The mapping that the loop fills, key by key."""
    if not isinstance(loop, ast.For):
        return loop if isinstance(loop, ast.DictComp) else cast(ast.Call, scope.parent[loop])
    key = names(loop.target)
    for node in walk(loop.body):
        if isinstance(node, ast.Subscript) and names(node.slice) & key:
            appended = getattr(scope.parent[node], "attr", "") in ("append", "extend")
            if appended or isinstance(node.ctx, ast.Store):
                return node.value
    return None


def _collator(scope: Scope, keys: Keys, loops: list[KeyLoop]) -> Hazard | None:
    cells = [cell for loop in loops for cell in _cells(scope, keys, loop)]
    results = [result for loop in loops if (result := _result(scope, loop))]
    if not cells or not results or not any(collates(scope, keys.rows, result) for result in results):
        return None
    columns = [scope.parent[whole_cell(scope, cell)] for cell in cells]
    lists = [each for each in columns if isinstance(each, ast.ListComp | ast.GeneratorExp)]
    appended_to = (holder for each in columns if isinstance(holder := receiver(each, "append"), ast.Name))
    users = list(column_users(scope, [*lists, *map(scope.resolve, appended_to)]))
    if not scope.declared and is_reduced(scope, users):
        return None
    message = (
        f"the keys come from one row of `{scope.module.code(keys.rows)}`, so a key that it lacks is "
        "dropped from every row, and the result depends on row order"
    )
    fix = _fix(scope, keys, loops, cells)
    if fix:
        indirect = [cell for cell, above in zip(cells, columns, strict=True) if above not in lists]
        reasons = [
            *fix.risks,
            *risks(users),
            *(_used_in_place(scope, whole_cell(scope, cell)) for cell in indirect),
        ]
        reasons += _other_uses(scope, keys, loops) + _lookups(scope, keys, loops, [*cells, *results])
        mended = tuple(receiver(_header(loop).iter) or _header(loop).iter for loop in loops)
        changes = [Change(each, (), "missing", "rows", mended=mended) for each in results]
        fix = Fix(fix.edits, list(filter(None, reasons)), changes)
    advice = "take the ordered union of all rows' keys, with None for what a row lacks"
    return Hazard(keys.node, message, advice, fix, also=[*loops])


def _used_in_place(scope: Scope, cell: ast.expr) -> str:
    above = scope.parent[cell]
    tests = [*getattr(above, "ifs", ()), getattr(above, "test", None)]
    tested = cell in tests or (isinstance(above, ast.Compare) and is_none(above.comparators[0]))
    if tested or callee(above) == "append":
        return ""
    return f"the code around `{scope.module.code(cell)}` may not accept None"


def _lookups(scope: Scope, keys: Keys, loops: list[KeyLoop], known: list[ast.expr]) -> list[str]:
    """A table that is looked up by the key may lack those that only later rows have."""
    items = (
        each
        for loop in loops
        for each in ast.walk(loop)
        if isinstance(each, ast.Subscript) and text(each.slice) == _key(loop)
    )
    own = {text(each) for each in (*known, keys.mapping)}
    others = (
        each
        for each in items
        if isinstance(each.ctx, ast.Load) and own.isdisjoint((text(each), text(each.value)))
    )
    return [
        f"`{scope.module.code(each)}` may raise for a new key"
        for each in others
        if not first_row_in(scope, each.value)
    ][:1]


def _other_uses(scope: Scope, keys: Keys, loops: list[KeyLoop]) -> list[str]:
    target, _ = assignment(scope.statement(keys.node)) or (None, None)
    if not isinstance(target, ast.Name) or any(scope.inside(keys.node, loop) for loop in loops):
        return []
    others = (
        each
        for each in scope.reads(target.id)
        if not any(scope.inside(each, _header(loop).iter) for loop in loops)
    )
    return [f"`{target.id}` is also used on line {each.lineno}" for each in others][:1]


def _fix(scope: Scope, keys: Keys, loops: list[KeyLoop], cells: list[ast.expr]) -> Fix | None:
    code = scope.module.code
    if not scope.unchanged(keys.rows, keys.node):
        return None
    taken = names(keys.mapping) | names(keys.rows) | {_key(loop) for loop in loops}
    row = next(name for name in ("row", "each", scope.fresh("other")) if name not in taken)
    key = "name" if "key" in names(keys.mapping) | names(keys.rows) else "key"
    each_mapping = scope.module.spell(substituted(keys.mapping, keys.first, row))
    edits: list[Edit] = []
    pickers = [each for each in scope.ancestors(keys.node) if isinstance(each, KeyLoop)][:1]
    pickers = [each for each in pickers if _header(each).iter is keys.node]
    if receiver(keys.node, "items") and not pickers:
        return None
    for loop in dict.fromkeys([*pickers, *loops]):
        own = _key(loop)
        sample = f"next({each_mapping}[{own}] for {row} in {code(keys.rows)} if {own} in {each_mapping})"
        if isinstance(loop, ast.DictComp) and loop in pickers and isinstance(loop.value, ast.List):
            sample = (
                f"{code(keys.mapping)}.get({own})"  # it opens the columns with the first row's own values
            )
        sampling = _with_sample(scope, keys, loop, sample)
        if sampling is None:
            return None
        edits += sampling
    sampled = any(isinstance(edit, Replace | Insert) and "next(" in edit.code for edit in edits)
    reasons = [_SAMPLED] if sampled else []
    for cell in cells:
        tolerant = for_every_row(scope, cell)
        if tolerant is None:
            return None
        edits += tolerant
    # Going through a TensorDict gives its rows, so `.keys()` stays wherever the author needed it.
    each_keys = each_mapping + (".keys()" if receiver(keys.node, "keys", "items") else "")
    union = f"dict.fromkeys({key} for {row} in {code(keys.rows)} for {key} in {each_keys})"
    as_a_set = isinstance(scope.parent[keys.node], ast.BinOp) or (
        assignment(scope.parent[keys.node]) and _other_uses(scope, keys, loops)
    )
    union += ".keys()" if as_a_set and callee(keys.node) == "keys" else ""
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
        and binding.kind == "value"
        and len(scope.occurrences(keys.first)) == 1
        and scope.inside(keys.first, keys.node)
        and assignment(binding.node)
    ):
        edits.append(ReplaceStatement(scope.statement(binding.node), ""))
    return Fix(edits, reasons)


def _with_sample(scope: Scope, keys: Keys, loop: KeyLoop, sample: str) -> list[Edit] | None:
    """Where the loop looks at the first row's value, have it look at the first row that has the key."""
    edits: list[Edit] = []
    for node in walk(_body(loop)):
        read = item_read(node)
        if read and text(read[1]) == _key(loop) and first_row_in(scope, read[0]):
            if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
                return None
            if text(scope.resolve(read[0])) != text(scope.resolve(keys.mapping)):
                return None
            edits.append(Replace(node, sample))
    if not receiver(keys.node, "items") or _header(loop).iter is not keys.node:
        return edits
    target = _header(loop).target
    if not isinstance(target, ast.Tuple):
        return None
    value = text(target.elts[-1])
    reads = [each for each in scope.reads(value) if scope.inside(each, loop)]
    if isinstance(loop, ast.For) and reads:
        edits.append(Insert(loop.body[0], f"{value} = {sample}", after=False))
    else:
        edits += [Replace(each, sample) for each in reads if _is_bound_by(scope, each, loop)]
    return [*edits, Replace(target, _key(loop))]


def _is_bound_by(scope: Scope, name: ast.Name, loop: KeyLoop) -> bool:
    return any(each.node is _header(loop) for each in scope.bindings(name.id, name))

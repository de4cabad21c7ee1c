"""Every place where a function may set a key of a mapping or take one out, and what it does with the rest."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.scope import Binding, Scope, remembered
from ...analysis.syntax import (
    Loop,
    argument,
    callee,
    contains,
    is_none,
    is_path,
    item_read,
    names,
    position,
    receiver,
    root,
    string,
    text,
    walk,
)
from .entries import (
    Entries,
    Entry,
    display_entries,
    entry,
    is_complete,
    key_names,
    removal,
    splatted,
    store,
    stored_by,
)

_COPIES = ("dict", "copy", "deepcopy")


class Site(NamedTuple):
    """`node` sets the entry of `holder`, or takes it out."""

    node: ast.stmt | ast.expr
    holder: ast.expr
    entry: Entry
    removes: bool = False


def sites(scope: Scope) -> list[Site]:
    """In the order of the source."""
    return _sites_in(scope, scope.node)


@remembered
def _sites_in(scope: Scope, _: ast.AST) -> list[Site]:
    nodes: list[ast.stmt | ast.expr] = [*scope.all(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete)]
    nodes += (each for each in scope.all(ast.Call) if receiver(each, "update", "setdefault", "set", "pop"))
    return sorted(
        (site for node in nodes for site in _sites_of(scope, node)), key=lambda each: position(each.node)
    )


def _sites_of(scope: Scope, node: ast.stmt | ast.expr) -> Iterator[Site]:
    if (removed := removal(node)) and is_path(removed[0]):
        for each in entry(scope, removed[1], ast.Subscript(*removed)).values():
            yield Site(node, removed[0], each, removes=True)
    made = store(scope, node) if isinstance(node, ast.stmt) else stored_by(scope, node)
    if made is None:
        return
    merged = node.value if isinstance(node, ast.AugAssign) else None
    if isinstance(node, ast.Call) and callee(node) == "update" and node.args:
        merged = node.args[0]
    if isinstance(merged, ast.IfExp):
        for side in (merged.body, merged.orelse):
            yield from (Site(side, made.holder, each) for each in splatted(scope, side).values())
    else:
        yield from (Site(node, made.holder, each) for each in (made.entries or {}).values())


def values_under(scope: Scope, wanted: Entry) -> list[ast.expr]:
    """Every value that the function puts under this key, in any mapping or result."""
    results = (display_entries(scope, each.value) or {} for each in scope.all(ast.Return) if each.value)
    entries = (
        *(each.entry for each in sites(scope) if not each.removes),
        *(e for each in results for e in each.values()),
    )
    return [
        each.value
        for each in entries
        if each.names and each.names == wanted.names and not is_none(each.value)
    ]


def loop_over_rows(scope: Scope, node: ast.AST, holder: ast.expr, key: str = "") -> ast.stmt | None:
    """A loop around `node` that the mapping outlives, other than one over its keys or over this `key`."""
    made = [
        each.node
        for each in scope.bound.get(text(root(holder)), ())
        if not isinstance(each.node, ast.AugAssign)
    ]
    for loop in (each for each in scope.ancestors(node) if isinstance(each, Loop | ast.While)):
        keyed = (
            isinstance(loop, Loop) and bool(key) and not names(loop.target).isdisjoint(names(ast.parse(key)))
        )
        listed = isinstance(loop, Loop) and isinstance(scope.resolve(loop.iter), ast.Tuple | ast.List)
        if not (keyed or (listed and not key)) and not any(scope.inside(each, loop) for each in made):
            return loop
    return None


def may_be_set(scope: Scope, holder: ast.expr, wanted: Entry, at: ast.AST, *, after: bool = False) -> bool:
    """Whether the key may have a value that a fill at `at`, or just after it, would overwrite."""
    end = (getattr(at, "end_lineno", 0), getattr(at, "end_col_offset", 0)) if after else position(at)

    def comes_first(node: ast.AST) -> bool:
        return position(node) < end and not scope.exclusive(node, at)

    for each in (each for each in sites(scope) if text(each.holder) == text(holder) and not each.removes):
        same = not each.entry.names or not set(each.entry.names).isdisjoint(wanted.names)
        if same and not is_none(each.entry.value) and comes_first(each.node):
            return True
    for read in filter(comes_first, scope.occurrences(holder)):
        above = scope.parent[read]
        unnamed = (
            isinstance(above, ast.Subscript)
            and isinstance(above.ctx, ast.Store)
            and not entry(scope, above.slice, read)
        )
        if unnamed or (isinstance(above, ast.Call) and callee(above) not in ("len", "print", "list")):
            return True
    return loop_over_rows(scope, at, holder, wanted.key) is not None


def may_come_later(scope: Scope, head: ast.stmt | ast.expr, holder: ast.expr, entry: Entry) -> bool:
    """Whether a later row or a later `setdefault` may yet bring the key, which a fill here would prevent."""
    if loop_over_rows(scope, head, holder, entry.key):
        return True
    later = (each for each in scope.calls_on(holder, "setdefault") if each.lineno > (head.end_lineno or 0))
    return any(each.args and set(key_names(scope, each.args[0])) & set(entry.names) for each in later)


def origins(scope: Scope, holder: ast.expr, at: ast.AST) -> list[Binding]:
    """Where the mapping that is meant at `at` was made or given. `|=` does not make a new one."""
    found = list(scope.bindings(text(root(holder)), at))
    for each in found:
        if isinstance(each.node, ast.AugAssign) and each.node in scope.parent:
            found += [one for one in scope.bindings(text(root(holder)), each.node) if one not in found]
    return [each for each in found if not isinstance(each.node, ast.AugAssign)]


def stored_fill(
    scope: Scope,
    holder: ast.expr,
    wanted: Entry,
    code: str,
    has: Entries,
    at: ast.AST,
    *,
    after: bool = False,
) -> str:
    """A statement that gives the key its fill, and spares a value that it may have. `has` is what is sure."""
    target, key = scope.module.code(holder), wanted.key
    is_there = any(each.key == key or set(each.names) & set(wanted.names) for each in has.values())
    if not may_be_set(scope, holder, wanted, at, after=after) and (is_there or is_complete(has)):
        return f"{target}[{key}] = {code}"
    if is_there:
        return f"if {target}[{key}] is None:\n    {target}[{key}] = {code}"
    return f"{target}.setdefault({key}, {code})"


def is_returned(scope: Scope, result: ast.Return, holder: ast.expr) -> bool:
    """Whether the mapping is returned, or what holds it, and not just something read out of it."""
    reads = (each for path in (holder, root(holder)) for each in scope.occurrences(path))
    whole = (each for each in reads if not isinstance(scope.parent[each], ast.Attribute | ast.Subscript))
    return any(scope.inside(each, result) for each in whole)


def is_upkeep(tests: list[ast.expr], holder: ast.expr, entry: Entry) -> bool:
    """Whether it only converts a key that is there, or supplies one that is not."""
    spelled = {f"{name!r}" for name in entry.names} | {entry.key}
    for node in walk([entry.value, *tests]):
        if isinstance(node, ast.Compare | ast.Subscript | ast.Call) and contains(node, holder):
            parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            direct = any(
                text(each) in (text(holder), f"{text(holder)}.keys()", f"{text(holder)}.get")
                for each in parts
            )
            if direct and spelled & {text(each) for each in parts}:
                return True
    return False


def was_read(scope: Scope, head: ast.stmt, holder: ast.expr, entry: Entry) -> bool:
    """Whether a mapping from elsewhere, or its original, has had this key read, and so came with it."""
    made = scope.resolve(holder)
    original = receiver(made, "copy") or (
        argument(made, 0) if isinstance(made, ast.Call) and callee(made) in _COPIES else None
    )
    earlier = (each for path in filter(None, (holder, original)) for each in scope.occurrences(path))
    above = (scope.parent[each] for each in earlier if position(each) < position(head))
    reads = (scope.parent[each] if isinstance(each, ast.Attribute) else each for each in above)
    loads = (
        each for each in reads if isinstance(getattr(each, "ctx", None), ast.Load) or callee(each) == "get"
    )
    keys = (item[1] for item in map(item_read, loads) if item)
    return any((string(key) or text(key)) in entry.names for key in keys)

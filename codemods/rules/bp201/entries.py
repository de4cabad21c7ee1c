"""The keys that a display or a run of statements gives to a mapping."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...analysis.flow import is_constructor
from ...analysis.scope import Scope, remembered
from ...analysis.syntax import (
    assignment,
    callee,
    is_none,
    is_path,
    last_name,
    leaves,
    receiver,
    root,
    string,
    text,
    words,
)


class Entry(NamedTuple):
    """`key` is code for the key, and `names` are the strings that it can be: several, in a loop over keys.

    A splat of unknown keys has no names.
    """

    key: str
    names: tuple[str, ...]
    value: ast.expr


Entries = dict[str, Entry]
"""By name, or by code where the key is not one fixed string."""


class Store(NamedTuple):
    """A statement that adds entries to `holder`, or that binds it anew."""

    holder: ast.expr
    entries: Entries | None
    rebinds: bool = False


def key_names(scope: Scope, key: ast.expr) -> tuple[str, ...]:
    if (name := string(scope.resolve(key))) is not None:
        return (name,)
    binding = scope.definition(key)
    if not binding or not binding.value:
        return ()
    over = scope.resolve(receiver(binding.value, "items", "keys") or binding.value)
    if isinstance(over, ast.Attribute) and text(over.value) in ("self", "cls") and scope.owner:
        constants = filter(None, map(assignment, scope.owner.body))
        over = next((value for target, value in constants if text(target) == over.attr), over)
    listed = over.keys if isinstance(over, ast.Dict) else getattr(over, "elts", [])
    found = [string(each.elts[0] if isinstance(each, ast.Tuple) and each.elts else each) for each in listed]
    return () if None in found else tuple(filter(None, found))


def _is_fixed(scope: Scope, key: ast.expr) -> bool:
    """Whether a key that is not spelled out is a constant, or one of a list that the rows have no say in."""
    if isinstance(key, ast.JoinedStr):
        parts = (each.value for each in key.values if isinstance(each, ast.FormattedValue))
        return scope.declared and all(key_names(scope, each) or _is_fixed(scope, each) for each in parts)
    binding = scope.definition(key)
    if not (binding and binding.kind == "element" and binding.value):
        return isinstance(key, ast.Name | ast.Attribute) and last_name(key).isupper()
    over = binding.value
    sources = scope.bindings(text(root(over)), over)
    given = all(each.kind == "parameter" or each.node not in scope.parent for each in sources)
    named = words(last_name(over))[-1:] in (("keys",), ("fields",), ("columns",))
    return isinstance(over, ast.Name | ast.Attribute) and given and named


def entry(scope: Scope, key: ast.expr, value: ast.expr) -> Entries:
    names = key_names(scope, key)
    if not names and not _is_fixed(scope, key):
        return {}
    # A local name for a key may not be set in the branch that gets the fill.
    local = isinstance(key, ast.Name) and key.id in scope.bound and string(scope.resolve(key))
    code = scope.module.code(scope.resolve(key) if local else key)
    return {names[0] if len(names) == 1 else code: Entry(code, names or (code,), value)}


def is_display(node: ast.expr) -> bool:
    """A dict literal, or a call such as `dict(a=1)` or `Batch(a=1)`."""
    return isinstance(node, ast.Dict) or (
        isinstance(node, ast.Call) and not node.args and (callee(node) == "dict" or is_constructor(node))
    )


def display_entries(scope: Scope, node: ast.expr) -> Entries | None:
    if not is_display(node):
        return None
    if isinstance(node, ast.Call):
        return keyword_entries(scope, node)
    assert isinstance(node, ast.Dict)
    found: Entries = {}
    for key, value in zip(node.keys, node.values, strict=True):
        found |= _splatted(scope, value) if key is None else entry(scope, key, value)
    return found


def keyword_entries(scope: Scope, call: ast.Call) -> Entries:
    found: Entries = {}
    for each in call.keywords:
        found |= (
            {each.arg: Entry(f'"{each.arg}"', (each.arg,), each.value)}
            if each.arg
            else _splatted(scope, each.value)
        )
    return found


def _splatted(scope: Scope, node: ast.expr) -> Entries:
    if isinstance(node, ast.Name):
        return entries_before(scope, node, node)
    return display_entries(scope, node) or _unknown(node)


def _unknown(node: ast.expr) -> Entries:
    return {f"**{text(node)}": Entry("", (), node)}


def lacks(own: Entries, name: str, wanted: Entry) -> bool:
    """Whether the key is missing, or is None where it could be a value for each row."""
    return name not in own or (is_none(own[name].value) and not isinstance(wanted.value, ast.Constant))


def is_complete(entries: Entries) -> bool:
    return all(each.names for each in entries.values())


@remembered
def store(scope: Scope, statement: ast.stmt) -> Store | None:
    if pair := assignment(statement):
        target, value = pair
        if isinstance(target, ast.Subscript) and is_path(target.value):
            found = entry(scope, target.slice, value)
            return Store(target.value, found) if found else None
        if isinstance(target, ast.Name):
            wrapped = (
                value.args[0]
                if isinstance(value, ast.Call) and is_constructor(value) and value.args
                else value
            )
            return Store(target, display_entries(scope, wrapped), rebinds=True)
    if isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.BitOr):
        return Store(statement.target, _splatted(scope, statement.value))
    call = statement.value if isinstance(statement, ast.Expr) else None
    holder = receiver(call, "update", "setdefault", "set")
    if not (holder and is_path(holder) and isinstance(call, ast.Call)):
        return None
    if callee(call) != "update":
        return Store(holder, entry(scope, *call.args)) if len(call.args) == 2 else None
    return Store(holder, (_splatted(scope, call.args[0]) if call.args else {}) | keyword_entries(scope, call))


def stores(scope: Scope, block: Sequence[ast.stmt]) -> Iterator[Store]:
    """The stores that are made whenever the block runs to its end."""
    for statement in block:
        if found := store(scope, statement):
            yield found
        elif isinstance(statement, ast.With):
            yield from stores(scope, statement.body)
        elif isinstance(statement, ast.For):
            yield from _in_a_loop_over_keys(scope, statement)
        elif isinstance(statement, ast.If) and statement.orelse:
            yield from _on_both_sides(scope, statement)


def _in_a_loop_over_keys(scope: Scope, loop: ast.For) -> Iterator[Store]:
    if isinstance(scope.resolve(loop.iter), ast.Tuple | ast.List):
        for inner in stores(scope, loop.body):
            each_key = ((name, each) for each in (inner.entries or {}).values() for name in each.names)
            if not inner.rebinds:
                yield Store(
                    inner.holder, {name: Entry(f'"{name}"', (name,), e.value) for name, e in each_key}
                )


def _on_both_sides(scope: Scope, branch: ast.If) -> Iterator[Store]:
    sides = [list(stores(scope, side)) for side in (branch.body, branch.orelse) if not leaves(side)]
    for first in sides[0] if sides else ():
        other = given(sides[-1], first.holder)
        if first.entries and not first.rebinds:
            yield Store(first.holder, {name: each for name, each in first.entries.items() if name in other})


def given(made: Sequence[Store], holder: ast.expr, start: Entries | None = None) -> Entries:
    """The holder's entries after these stores."""
    found = dict(start or {})
    for each in made:
        if text(each.holder) == text(holder):
            if each.rebinds:
                found = _unknown(holder) if each.entries is None else {}
            found |= each.entries or {}
    return found


def entries_before(scope: Scope, holder: ast.expr, at: ast.AST) -> Entries:
    """What the holder is sure to have at `at`, with a splat for whatever else it may have."""
    name = text(root(holder))
    earlier = [each for each in scope.preceding(at) if name in scope.module.lines_of(each)]
    return given(list(stores(scope, earlier[::-1])), holder, _unknown(holder))

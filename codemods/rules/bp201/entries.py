"""The keys that a display or a run of statements gives to a mapping."""

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...analysis.flow import is_constructor
from ...analysis.forks import Fork, ends, is_fork, ways
from ...analysis.guards import presence
from ...analysis.rows import is_scalar
from ...analysis.scope import Scope, remembered
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    is_none,
    is_path,
    item_read,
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
    if isinstance(key, ast.JoinedStr) or (isinstance(key, ast.BinOp) and isinstance(key.op, ast.Add)):
        parts = key.values if isinstance(key, ast.JoinedStr) else [key.left, key.right]
        plain = (
            each.value if isinstance(each, ast.FormattedValue) and not each.format_spec else each
            for each in parts
        )
        return tuple(map("".join, itertools.product(*(key_names(scope, each) for each in plain))))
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
        found |= splatted(scope, value) if key is None else entry(scope, key, value)
    return found


def keyword_entries(scope: Scope, call: ast.Call) -> Entries:
    found: Entries = {}
    for each in call.keywords:
        found |= (
            {each.arg: Entry(f'"{each.arg}"', (each.arg,), each.value)}
            if each.arg
            else splatted(scope, each.value)
        )
    return found


def field_at(scope: Scope, call: ast.Call, given: ast.expr) -> str | None:
    """The field that a positional argument fills, if the class is defined in this file."""
    for definition in scope.module.scopes[0].all(ast.ClassDef):
        if definition.name == callee(call) and given in call.args:
            fields = [text(each.target) for each in definition.body if isinstance(each, ast.AnnAssign)]
            return next(iter(fields[call.args.index(given) :]), None)
    return None


def merged_parts(node: ast.expr) -> list[ast.expr]:
    """The mappings in `base | {...}` and `dict(base, k=v)`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr) and isinstance(node.right, ast.Dict):
        return [node.left, node.right]
    return node.args if isinstance(node, ast.Call) and text(node.func) == "dict" and node.keywords else []


def splatted(scope: Scope, node: ast.expr) -> Entries:
    """The entries that `**node` or `update(node)` brings."""
    if isinstance(node, ast.Name):
        return dict(_entries_of_a_name(scope, node))
    if parts := merged_parts(node):
        found = {name: each for part in parts for name, each in splatted(scope, part).items()}
        return found | keyword_entries(scope, node) if isinstance(node, ast.Call) else found
    if isinstance(node, ast.List | ast.Tuple) and all(
        len(getattr(each, "elts", ())) == 2 for each in node.elts
    ):
        pairs = (
            entry(scope, *each.elts) or _unknown(node)
            for each in node.elts
            if isinstance(each, ast.Tuple | ast.List)
        )
        return {name: each for pair in pairs for name, each in pair.items()}
    if isinstance(node, ast.IfExp):
        return _in_all([splatted(scope, node.body), splatted(scope, node.orelse)])
    if isinstance(node, ast.DictComp) and len(node.generators) == 1:
        loop = node.generators[0]
        # A filter that spares the keys which are there already leaves the mapping with all of them.
        if all(text(test).startswith(f"{text(node.key)} not in ") for test in loop.ifs):
            if keys := key_names(scope, node.key):
                return {key: Entry(f'"{key}"', (key,), node.value) for key in keys}
            if text(node.key) == text(loop.target) and is_path(loop.iter):
                return _unknown(loop.iter)
    return (
        display_entries(scope, node) or _returned(scope, node) or ({} if is_display(node) else _unknown(node))
    )


@remembered
def _entries_of_a_name(scope: Scope, name: ast.Name) -> Entries:
    return entries_before(scope, name, name)


def _returned(scope: Scope, call: ast.expr) -> Entries | None:
    """The keys that a function of this file gives, if it returns one display."""
    own = isinstance(call, ast.Call) and text(receiver(call) or ast.Name("self")) in ("self", "cls")
    makers = [each for each in scope.module.scopes if own and each.name == callee(call)]
    results = [each.value for maker in makers for each in maker.all(ast.Return)]
    made = results[0] if len(makers) == len(results) == 1 else None
    keys = [string(key) for key in made.keys] if isinstance(made, ast.Dict) else []
    return {key: Entry(f'"{key}"', (key,), call) for key in keys if key} if keys and all(keys) else None


def _unknown(node: ast.expr) -> Entries:
    return {f"**{text(node)}": Entry("", (), node)}


def lacks(own: Entries, name: str, wanted: Entry) -> bool:
    """Whether the key is missing, or is None where it could be a value for each row."""
    return name not in own or (is_none(own[name].value) and not is_scalar(wanted.value))


def is_complete(entries: Entries) -> bool:
    return all(each.names for each in entries.values())


@remembered
def store(scope: Scope, statement: ast.stmt) -> Store | None:
    if isinstance(statement, ast.Assign) and (several := _several_items(scope, statement)):
        return several
    if pair := assignment(statement):
        target, value = pair
        if isinstance(target, ast.Name) and merged_parts(value):
            return Store(target, splatted(scope, value), rebinds=True)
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
        return Store(statement.target, splatted(scope, statement.value))
    return stored_by(scope, statement.value) if isinstance(statement, ast.Expr) else None


def _several_items(scope: Scope, statement: ast.Assign) -> Store | None:
    """For `out["a"], out["b"] = a, b` and `out["a"] = a = ...`."""
    first, value = statement.targets[0], statement.value
    pairs = [(each, value) for each in statement.targets if isinstance(each, ast.Subscript)]
    if len(statement.targets) == 1:
        unpacks = (
            isinstance(first, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(first.elts) == len(value.elts)
        )
        pairs = (
            list(zip(getattr(first, "elts", ()), getattr(value, "elts", ()), strict=True)) if unpacks else []
        )
    holders = {
        text(each.value) if isinstance(each, ast.Subscript) and is_path(each.value) else ""
        for each, _ in pairs
    }
    if len(holders) != 1 or "" in holders:
        return None
    found = {name: each for item, one in pairs for name, each in entry(scope, item.slice, one).items()}
    return Store(pairs[0][0].value, found) if found else None


def stored_by(scope: Scope, call: ast.expr) -> Store | None:
    holder = receiver(call, "update", "setdefault", "set")
    if not (holder and is_path(holder) and isinstance(call, ast.Call)):
        return None
    if callee(call) != "update":
        return Store(holder, entry(scope, *call.args)) if len(call.args) == 2 else None
    return Store(holder, (splatted(scope, call.args[0]) if call.args else {}) | keyword_entries(scope, call))


def removal(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """`(x, k)` for `del x[k]`, for `x.pop(k)`, and for a statement that is only that call."""
    if isinstance(node, ast.Delete):
        return item_read(node.targets[0]) if len(node.targets) == 1 else None
    call = node.value if isinstance(node, ast.Expr) else node
    return item_read(call) if callee(call) == "pop" else None


def stores(scope: Scope, block: Sequence[ast.stmt]) -> Iterator[Store]:
    """The stores of a block that no `if` decides, or that all its branches make."""
    for statement in block:
        if found := store(scope, statement):
            yield found
        elif isinstance(statement, ast.With | ast.AsyncWith) and not is_fork(statement):
            yield from stores(scope, statement.body)
        elif isinstance(statement, ast.For):
            yield from _in_a_loop_over_keys(scope, statement)
        elif isinstance(statement, ast.If) and statement.orelse:
            for first in stores(scope, statement.orelse if leaves(statement.body) else statement.body):
                sure = entries_after(scope, [statement], first.holder, {}) if first.entries else {}
                if both := {name: each for name, each in (first.entries or {}).items() if name in sure}:
                    yield Store(first.holder, both)


def _in_a_loop_over_keys(scope: Scope, loop: ast.For) -> Iterator[Store]:
    if isinstance(scope.resolve(loop.iter), ast.Tuple | ast.List):
        for inner in stores(scope, loop.body):
            each_key = ((name, each) for each in (inner.entries or {}).values() for name in each.names)
            if not inner.rebinds:
                yield Store(
                    inner.holder, {name: Entry(f'"{name}"', (name,), e.value) for name, e in each_key}
                )


def entries_after(scope: Scope, block: Sequence[ast.stmt], holder: ast.expr, start: Entries) -> Entries:
    """What the holder is sure to have once the block has run to its end."""
    found, name = dict(start), text(root(holder))
    for statement in block:
        if name not in scope.module.lines_of(statement):
            continue
        if is_fork(statement):
            found = _after_a_fork(scope, statement, holder, found)
        elif isinstance(statement, ast.With | ast.AsyncWith):
            found = entries_after(scope, statement.body, holder, found)
        elif isinstance(statement, Loop | ast.While):
            found = _in_all([found, entries_after(scope, statement.body, holder, found)])
        for made in stores(scope, [statement]) if not isinstance(statement, ast.If | ast.With) else ():
            if text(made.holder) == text(holder):
                if made.rebinds:
                    found = _unknown(holder) if made.entries is None else {}
                found |= made.entries or {}
        removed = removal(statement) or removal((assignment(statement) or (statement,))[-1])
        if removed and text(removed[0]) == text(holder):
            found = {key: each for key, each in found.items() if key not in entry(scope, removed[1], holder)}
    return found


def _after_a_fork(scope: Scope, fork: Fork, holder: ast.expr, start: Entries) -> Entries:
    blocks = ways(fork)
    first = entries_after(scope, blocks[0], holder, start)
    # A handler starts from wherever the block before it failed.
    other = start if isinstance(fork, ast.If | ast.Match) else _in_all([start, first])
    results = [first, *(entries_after(scope, block, holder, other) for block in blocks[1:])]
    asked = presence(fork.test) if isinstance(fork, ast.If) else None
    item = asked and ((asked.subject, asked.key) if asked.key else item_read(asked.subject))
    if asked and item and text(item[0]) == text(holder):
        # One way is taken because the key is there, and the other may supply it.
        has, lacks_it = (0, 1) if asked.wanted else (1, 0)
        supplied = {
            name: each for name, each in results[lacks_it].items() if name in entry(scope, item[1], item[1])
        }
        results[has] = supplied | results[has] if asked.key else results[has] | supplied
    found = _in_all([end for end, block in zip(results, blocks, strict=True) if not ends(block)] or [start])
    return entries_after(scope, getattr(fork, "finalbody", ()), holder, found)


def _in_all(results: list[Entries]) -> Entries:
    """The entries that every way gives, None where any gives None, and the splats of any."""
    found: Entries = {}
    for result in results:
        for name, each in result.items():
            shared = not each.names or all(name in other for other in results)
            if shared and (name not in found or is_none(each.value)):
                found[name] = each
    return found


def entries_added(scope: Scope, statement: ast.stmt) -> Entries:
    """Those of the result in `return {**out, "k": v}` and its like."""
    result = statement.value if isinstance(statement, ast.Return) else None
    merges = result and ((isinstance(result, ast.Dict) and None in result.keys) or merged_parts(result))
    return (
        {name: each for name, each in splatted(scope, result).items() if each.names}
        if result and merges
        else {}
    )


def entries_before(scope: Scope, holder: ast.expr, at: ast.AST) -> Entries:
    """What the holder is sure to have at `at`, with a splat for whatever else it may have."""
    return entries_after(scope, list(scope.preceding(at))[::-1], holder, _unknown(holder))

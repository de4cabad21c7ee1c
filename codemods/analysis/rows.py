"""Which collection of rows a value was built from, and whether it has one entry for each."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .scope import Scope
from .syntax import Comprehension, Loop, argument, callee, is_none, is_path, leaves, text

_SAME_LENGTH = ("list", "tuple", "enumerate", "zip", "reversed", "sorted", "tqdm")
_SCALARS = ("len", "sum", "min", "max", "mean", "std", "item", "any", "all", "bool", "int", "float", "join")
_MAX_HOPS = 6


class Built(NamedTuple):
    """A list made by going through `rows`. If it is not `aligned`, a row may give no entry, or several."""

    rows: ast.expr
    aligned: bool


def iterated(node: ast.expr) -> ast.expr:
    """The collection behind `enumerate(rows)`, `zip(rows, ...)`, `range(len(rows))` and their like."""
    while isinstance(node, ast.Call) and node.args:
        if callee(node) in _SAME_LENGTH and not isinstance(node.args[0], ast.Starred):
            node = node.args[0]
        elif callee(node) == "range" and len(node.args) == 1 and callee(node.args[0]) == "len":
            node = getattr(node.args[0], "args", [node.args[0]])[0]
        else:
            break
    return node


def object_array_items(node: ast.expr) -> ast.expr | None:
    """`items` for `np.array(items, dtype=object)`."""
    if isinstance(node, ast.Call) and callee(node) in ("array", "asarray", "fromiter") and node.args:
        dtype = argument(node, 1, "dtype")
        if dtype and text(dtype) in ("object", "'object'", "'O'", "np.object_", "numpy.object_"):
            return node.args[0]
    return None


def additions(scope: Scope, name: ast.Name) -> list[ast.Call]:
    """The `append` and `extend` calls on the list that `name` holds here."""
    mine = scope.bindings(name.id, name)
    calls = scope.calls_on(name, "append", "extend", "insert")
    return [call for call in calls if call.args and any(b in mine for b in scope.bindings(name.id, call))]


def built(scope: Scope, node: ast.expr) -> Built | None:
    """One step back from a list to the rows that it was made from."""
    value = scope.resolve(iterated(object_array_items(node) or node))
    if items := object_array_items(value):
        value = scope.resolve(items)
    if isinstance(value, ast.ListComp | ast.GeneratorExp):
        first = value.generators[0]
        return Built(iterated(first.iter), len(value.generators) == 1 and not first.ifs)
    if not (isinstance(value, ast.List) and not value.elts):
        return None
    name = iterated(object_array_items(node) or node)
    calls = additions(scope, name) if isinstance(name, ast.Name) else []
    loops = [each for call in calls for each in scope.ancestors(call) if isinstance(each, Loop)]
    loop = next((each for each in reversed(loops) if not scope.inside(value, each)), None)
    if loop is None:
        return None
    once = all(callee(call) == "append" and scope.inside(call, loop) for call in calls)
    return Built(iterated(loop.iter), once and appends_once(loop.body, calls))


def appends_once(body: list[ast.stmt], calls: Sequence[ast.AST]) -> bool:
    """Whether every pass through a loop body makes exactly one of the calls."""
    return _counts(body, calls) == {1}


def _counts(block: list[ast.stmt], calls: Sequence[ast.AST], start: int = 0) -> set[int]:
    """How many of the calls one pass through a loop body can make; -1 stands for any number."""
    for index, statement in enumerate(block):
        inner = [
            node
            for node in ast.walk(statement)
            if node in calls or isinstance(node, ast.Continue | ast.Break)
        ]
        if isinstance(statement, ast.Raise):
            return set()
        if isinstance(statement, ast.Continue):
            return {start}
        if isinstance(statement, ast.If) and inner:
            rest = block[index + 1 :]
            branches = (
                branch if leaves(branch) else branch + rest for branch in (statement.body, statement.orelse)
            )
            return {count for branch in branches for count in _counts(branch, calls, start)}
        if isinstance(statement, ast.Expr | ast.AugAssign):
            start += len(inner)
        elif any(node in calls for node in inner) or (inner and not isinstance(statement, Loop | ast.While)):
            return {-1}
    return {start}


def lineage(scope: Scope, node: ast.expr) -> list[Built]:
    """The collection itself, then each that it was made from in turn. Once unaligned, always so."""
    chain = [Built(iterated(node), True)]
    while len(chain) < _MAX_HOPS and (step := built(scope, chain[-1].rows)):
        chain.append(Built(step.rows, step.aligned and chain[-1].aligned))
    return chain


def sources(scope: Scope, node: ast.expr, hops: int = _MAX_HOPS) -> Iterator[str]:
    """The collections that a value draws on. A count, a sum or a flag draws on none."""
    if not hops or callee(node) in _SCALARS or isinstance(node, ast.Compare | ast.JoinedStr):
        return
    if isinstance(node, Comprehension):
        for generator in node.generators:
            zipped = getattr(generator.iter, "args", [])
            for each in (generator.iter, *zipped):
                yield from (text(step.rows) for step in lineage(scope, each))
    elif isinstance(node, ast.Name):
        yield from (text(step.rows) for step in lineage(scope, node))
        for binding in scope.bindings(node.id, node):
            if binding.kind == "value" and binding.value:
                yield from sources(scope, binding.value, hops - 1)
    elif isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
        yield text(node)
    else:
        if isinstance(node, ast.Attribute):
            yield text(node)
        children = [node.body, node.orelse] if isinstance(node, ast.IfExp) else ast.iter_child_nodes(node)
        for child in children:
            value = child.value if isinstance(child, ast.keyword) else child
            if isinstance(value, ast.expr) and not isinstance(node, ast.Attribute | ast.BinOp):
                yield from sources(scope, value, hops)
            elif isinstance(value, ast.Call | ast.Name | ast.ListComp) and not _divides(node):
                yield from sources(scope, value, hops - 1)


def _divides(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)


def count(scope: Scope, rows: ast.expr, at: ast.AST) -> str | None:
    """Code for the number of rows at `at`, from the nearest collection that has one entry for each."""
    chain = lineage(scope, rows)
    if not chain[-1].aligned:
        chain = [step for step in chain if not step.aligned][-1:]
    for candidate, _ in chain:
        if not scope.unchanged(candidate, at):
            continue
        if isinstance(candidate, ast.Call) and callee(candidate) == "range" and len(candidate.args) == 1:
            return scope.module.operand(candidate.args[0])
        if is_path(candidate) and _is_sized(scope, candidate):
            return f"len({scope.module.code(candidate)})"
    return None


def _is_sized(scope: Scope, node: ast.expr) -> bool:
    value = scope.resolve(node)
    lazy = isinstance(value, ast.GeneratorExp) or callee(value) in ("map", "filter", "iter", "zip", "chain")
    return not lazy and not any(kind in scope.annotation(node) for kind in ("Itera", "Generator"))


def is_fill(node: ast.expr) -> bool:
    """Whether it is None for each row, as in `[None] * n`."""
    if isinstance(node, ast.BinOp) and isinstance(node.left, ast.List):
        return all(map(is_none, node.left.elts))
    return isinstance(node, ast.Call) and callee(node) == "full" and is_none(argument(node, 1, "fill_value"))

"""Which collection of rows a value was built from, and whether it has one entry for each."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .scope import Scope
from .syntax import (
    Comprehension,
    Loop,
    argument,
    assignment,
    callee,
    is_empty,
    is_none,
    leaves,
    text,
)

_SAME_LENGTH = ("list", "tuple", "enumerate", "zip", "reversed", "sorted", "tqdm")
_SCALARS = ("len", "sum", "min", "max", "mean", "std", "item", "any", "all", "bool", "int", "float", "join")
_ADDING = ("append", "extend", "insert")
_MAX_HOPS = 6


class Built(NamedTuple):
    """A list made by going through `rows`. If it is not `aligned`, a row may give no entry, or several."""

    rows: ast.expr
    aligned: bool


def iterated(node: ast.expr) -> ast.expr:
    """The collection behind `enumerate(rows)`, `zip(rows, ...)`, `range(len(rows))` and their like."""
    while (isinstance(node, ast.Call) and node.args) or isinstance(node, ast.NamedExpr):
        if isinstance(node, ast.NamedExpr):
            node = node.value
        elif callee(node) in _SAME_LENGTH and not isinstance(node.args[0], ast.Starred):
            node = node.args[0]
        elif callee(node) == "range" and len(node.args) == 1 and callee(node.args[0]) == "len":
            node = getattr(node.args[0], "args", [node.args[0]])[0]
        else:
            break
    return node


def _holds_objects(call: ast.Call) -> bool:
    dtype = argument(call, 1 + (callee(call) == "full"), "dtype")
    return dtype is not None and text(dtype) in ("object", "'object'", "'O'", "np.object_", "numpy.object_")


def object_array_items(node: ast.expr) -> ast.expr | None:
    """`items` for `np.array(items, dtype=object)`."""
    if isinstance(node, ast.Call) and callee(node) in ("array", "asarray", "fromiter") and node.args:
        return node.args[0] if _holds_objects(node) else None
    return None


def non_tensor_items(node: ast.expr) -> ast.expr | None:
    """`items` for `NonTensorStack(*items)` and `NonTensorStack.from_list(items)`."""
    if isinstance(node, ast.Call) and len(node.args) == 1 and "NonTensorStack" in text(node.func):
        return node.args[0].value if isinstance(node.args[0], ast.Starred) else node.args[0]
    return None


def is_object_array(node: ast.expr) -> bool:
    made = isinstance(node, ast.Call) and callee(node) in ("empty", "full") and _holds_objects(node)
    return made or object_array_items(node) is not None


def unwrapped(node: ast.expr) -> ast.expr:
    """The list that an object array or a `NonTensorStack` is made of, or else the node itself."""
    return object_array_items(node) or non_tensor_items(node) or node


def _places_for(scope: Scope, node: ast.expr) -> ast.expr | None:
    """`rows` for `[None] * len(rows)` and `np.empty(len(rows), dtype=object)`, which are then filled in."""
    size = None
    if isinstance(node, ast.BinOp) and is_fill(node):
        size = scope.resolve(node.right)
    elif isinstance(node, ast.Call) and is_object_array(node) and node.args and not object_array_items(node):
        size = scope.resolve(node.args[0])
    return argument(size, 0) if isinstance(size, ast.Call) and callee(size) == "len" else None


def additions(scope: Scope, holder: ast.expr) -> list[ast.Call]:
    """The `append` and `extend` calls on the list that a name holds here, or that is stored under a key."""
    if not isinstance(holder, ast.Name):
        target, value = assignment(scope.parent.get(holder)) or (None, None)
        stored = isinstance(target, ast.Subscript) and value is holder
        return [call for call in scope.calls_on(target, *_ADDING) if call.args] if target and stored else []
    mine = scope.bindings(holder.id, holder)
    calls = scope.calls_on(holder, *_ADDING)
    return [call for call in calls if call.args and any(b in mine for b in scope.bindings(holder.id, call))]


def built(scope: Scope, node: ast.expr) -> Built | None:
    """One step back from a list to the rows that it was made from."""
    name = iterated(unwrapped(node))
    value = scope.resolve(name)
    if (items := unwrapped(value)) is not value:
        name, value = items, scope.resolve(items)
    if isinstance(value, ast.ListComp | ast.GeneratorExp):
        first = value.generators[0]
        return Built(iterated(first.iter), len(value.generators) == 1 and not first.ifs)
    if rows := _places_for(scope, value):
        return Built(rows, True)
    if not (isinstance(value, ast.List) and not value.elts):
        return None
    calls = additions(scope, name)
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
    if not hops or _reduces(node) or isinstance(node, ast.Compare | ast.JoinedStr):
        return
    if isinstance(node, Comprehension):
        for generator in node.generators:
            zipped = getattr(generator.iter, "args", [])
            for each in (generator.iter, *zipped):
                yield from (text(step.rows) for step in lineage(scope, each))
    elif is_empty(node) or _places_for(scope, node):
        yield from (text(step.rows) for step in lineage(scope, node)[1:])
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


def is_scalar(node: ast.expr) -> bool:
    """Whether it is evidently one value for the whole batch: a constant, a count, a mean or a flag."""
    if isinstance(node, ast.BinOp):
        return is_scalar(node.left) and is_scalar(node.right)
    return _reduces(node) or isinstance(node, ast.Constant | ast.JoinedStr)


def _reduces(node: ast.expr) -> bool:
    """`sum(lists, [])` joins, and `mean(dim=1)` keeps the rows."""
    if not isinstance(node, ast.Call) or callee(node) not in _SCALARS or argument(node, None, "dim", "axis"):
        return False
    return not any(map(is_empty, node.args))


def is_fill(node: ast.expr) -> bool:
    """Whether it is None for each row, as in `[None] * n`."""
    if isinstance(node, ast.BinOp) and isinstance(node.left, ast.List):
        return all(map(is_none, node.left.elts))
    return isinstance(node, ast.Call) and callee(node) == "full" and is_none(argument(node, 1, "fill_value"))

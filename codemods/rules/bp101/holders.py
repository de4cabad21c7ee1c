"""What holds the tensor: can it take a new one, and does anything else keep the old?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Literal

from ...analysis.flow import is_constructor
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    integer,
    is_none,
    is_path,
    item_read,
    position,
    positional,
    receiver,
    root,
    text,
)
from .writes import Write

_ACCESSORS = re.compile(r"_*(get|pop|next|fetch|find|lookup|cast|unwrap|maybe)|.*cache")


def place_of(scope: Scope, item: ast.expr) -> str | None:
    """Code to assign to, for `batch[key]` and `batch.get(key)`."""
    read = item_read(item) if isinstance(item, ast.Subscript) or callee(item) == "get" else None
    if not (read and is_path(ast.Subscript(*read))) or not all(map(is_none, positional(item)[1:])):
        return None
    return (
        scope.module.code(item)
        if isinstance(item, ast.Subscript)
        else f"{scope.module.code(read[0])}[{scope.module.code(read[1])}]"
    )


def lockable(scope: Scope, item: ast.expr) -> list[str]:
    """Code for each container on the way to an item that may be a TensorDict, outermost first."""
    if isinstance(item, ast.Attribute):
        return (
            [] if text(item.value) == "self" else [scope.module.code(item.value)]
        )  # it may be a tensorclass
    holders: list[ast.expr] = []
    node: ast.expr | None = item
    while node is not None:
        if (read := item_read(node)) and is_path(read[0]) and scope.unchanged(read[0], item):
            node, key = read
            if not _is_a_position(scope, key):
                holders.insert(0, node)
        elif holders and (binding := scope.definition(node)) and binding.node in scope.parent:
            node = binding.value if binding.kind == "value" else receiver(binding.value, "values", "items")
            if node and binding.kind != "value" and is_path(node) and scope.unchanged(node, item):
                holders.insert(0, node)
        else:
            break
    return [scope.module.code(each) for each in holders if not _is_plain(scope, each)]


def _is_a_position(scope: Scope, key: ast.expr) -> bool:
    binding = scope.definition(key)
    counted = (
        binding is not None and binding.kind != "value" and callee(binding.value) in ("range", "enumerate")
    )
    return counted or integer(scope.resolve(key)) is not None


def _is_plain(scope: Scope, holder: ast.expr) -> bool:
    """Whether it is evidently a dict or a list."""
    made = scope.resolve(holder)
    if isinstance(made, ast.Dict | ast.List | ast.DictComp | ast.ListComp) or _is_gathered(
        scope, holder, "kwarg"
    ):
        return True
    return bool(re.match(r"(typing\.)?([dD]ict|[lL]ist)\b", scope.annotation(holder) or callee(made)))


def _is_gathered(scope: Scope, holder: ast.expr, kind: Literal["vararg", "kwarg"]) -> bool:
    """Whether it is the function's `*args` or its `**kwargs`."""
    binding = scope.definition(scope.resolve(holder))
    return binding is not None and binding.node is getattr(scope.parent.get(binding.node), kind, None)


def is_a_tuple(scope: Scope, holder: ast.expr) -> bool:
    made = scope.resolve(holder)
    named = re.match(r"(typing\.)?[tT]uple\b", scope.annotation(holder) or callee(made))
    return bool(named) or isinstance(made, ast.Tuple) or _is_gathered(scope, holder, "vararg")


def _is_a_shallow_copy(scope: Scope, holder: ast.expr) -> bool:
    """Whether the container, or one that it was read from, was made here out of another's items."""
    made = scope.resolve(holder)
    if read := item_read(made):
        return _is_a_shallow_copy(scope, read[0])
    if _is_gathered(scope, holder, "kwarg") or isinstance(made, ast.BinOp | ast.DictComp):
        return True
    if isinstance(made, ast.Dict | ast.List):
        items = made.values if isinstance(made, ast.Dict) else made.elts
        return None in getattr(made, "keys", ()) or any(map(item_read, items))
    if not isinstance(made, ast.Call):
        return False
    owner = receiver(made)
    if owner and text(root(owner)) not in (*scope.module.imports, "self"):
        return callee(made) != "consolidate" and not (
            callee(made) == "clone" and not made.args + made.keywords
        )
    given = [*made.args, *(each.value for each in made.keywords if each.arg is None)]
    return callee(made) in ("dict", "list", "copy", "TensorDict") and any(map(is_path, given))


def risks(scope: Scope, write: Write) -> Iterator[str]:
    tensor = write.tensor
    name = f"`{scope.module.code(tensor)}`"
    relied = "and its other holders, which relied on the mutation, keep the old tensor"
    if isinstance(tensor, ast.Name):
        bindings = scope.bindings(tensor.id, tensor)
        if any(each.kind == "parameter" for each in bindings):
            yield f"{name} is a parameter, {relied}"
            return
        if not bindings or not all(each.kind == "value" and _is_new(scope, each.node) for each in bindings):
            yield f"{name} may be an alias, {relied}"
            return
    elif isinstance(tensor, ast.Attribute):
        yield f"{name} may be read-only or an alias, {relied}"
        return
    elif _came_from_a_name(scope, tensor):
        yield f"{name} is an alias, {relied}"
        return
    elif isinstance(tensor, ast.Subscript):
        holder = f"`{scope.module.code(tensor.value)}`"
        if _is_a_shallow_copy(scope, tensor.value):
            yield f"{holder} may be a shallow copy, so {name} is an alias, {relied}"
            return
        if _is_a_position(scope, tensor.slice) and not _is_plain(scope, tensor.value):
            yield f"{holder} may be a tuple, which takes no new item"
    loops = [each for each in scope.ancestors(tensor) if isinstance(each, Loop | ast.While)]
    for read in scope.occurrences(tensor):
        earlier = position(read) < position(tensor) or any(
            scope.inside(read, loop) and scope.unchanged(tensor, loop) for loop in loops
        )
        if earlier and _is_shared(scope, read):
            yield f"{name} gets an alias on line {read.lineno}, {relied}"
            return


def _is_new(scope: Scope, binder: ast.AST) -> bool:
    _, value = assignment(binder) or (None, None)
    if isinstance(value, ast.BinOp):
        return True
    if not isinstance(value, ast.Call) or _ACCESSORS.match(callee(value)):
        return False
    if holder := receiver(value):
        from_a_module = text(root(holder)) in scope.module.imports and is_path(holder)
        return from_a_module or callee(value) in ("clone", "detach")
    # A function of this file may hand back something that it holds or was given.
    for function in scope.module.scopes:
        if function.name == callee(value):
            results = [function.resolve(each.value) for each in function.all(ast.Return) if each.value]
            return all(isinstance(each, ast.Call) and not _ACCESSORS.match(callee(each)) for each in results)
    return True


def _came_from_a_name(scope: Scope, item: ast.expr) -> bool:
    """Whether this scope put into the container a tensor that it also holds by name."""
    stores = filter(None, map(assignment, scope.preceding(item)))
    values = [value for target, value in stores if text(target) in (text(item), text(root(item)))]
    inner = (each for value in values for each in (value, *ast.walk(value)) if isinstance(each, ast.Name))
    held = (each for each in inner if each in values or isinstance(scope.parent[each], ast.Dict | ast.List))
    return any(
        scope.bindings(each.id, each)[:1] != [] and _is_read_elsewhere(scope, each, item) for each in held
    )


def _is_read_elsewhere(scope: Scope, name: ast.Name, after: ast.expr) -> bool:
    given = any(each.kind == "parameter" for each in scope.bindings(name.id, name))
    return given or any(position(each) > position(after) for each in scope.reads(name.id))


def _is_shared(scope: Scope, read: ast.expr) -> bool:
    above = scope.parent[read]
    if isinstance(above, ast.Call):
        return callee(above) not in (
            "isinstance",
            "len",
            "print",
            "getattr",
            "hasattr",
            "setattr",
            "__setattr__",
            "vars",
        ) and (is_constructor(above) or not isinstance(scope.parent[above], ast.Assign))
    holders = (
        ast.Assign,
        ast.AnnAssign,
        ast.NamedExpr,
        ast.Dict,
        ast.List,
        ast.Tuple,
        ast.keyword,
        ast.Yield,
    )
    return isinstance(above, (*holders, ast.IfExp))

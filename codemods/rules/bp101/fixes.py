"""Fold the write into the constructor before it, or replace it by `repack`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ...analysis.flow import is_constructor
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    argument,
    assignment,
    callee,
    has_splat,
    integer,
    is_none,
    is_path,
    item_read,
    names,
    position,
    receiver,
    root,
    text,
)
from ...edits import ChangeArguments, Edit, Import, Insert, Replace, ReplaceStatement
from ...findings import Fix
from .writes import TAG, Write

_ACCESSORS = re.compile(r"_*(get|pop|next|fetch|find|lookup|cast|unwrap|maybe)|.*cache")


def _stands_alone(scope: Scope, write: Write) -> bool:
    statement = scope.statement(write.node)
    if isinstance(statement, ast.Expr):
        return statement.value is write.node
    return (assignment(statement) or (None,))[0] is write.node


def fold(scope: Scope, write: Write) -> Fix | None:
    if write.dim is None or not _stands_alone(scope, write):
        return None
    statement = scope.statement(write.node)
    call = _constructor_before(scope, statement, write.tensor, write.dim)
    if call is None:
        return None
    code = scope.module.code
    added = [f"jagged_dim={code(write.dim)}"]
    edits: list[Edit] = [ReplaceStatement(statement, "")]
    if integer(write.dim) != 1 and not _given(call, 5, "max_seqlen"):
        lengths = _given(call, 2, "lengths")
        cuts = lengths or _given(call, 1, "offsets")
        if cuts is None:
            return None
        name = code(cuts)
        if not is_path(cuts):
            name = scope.fresh("lengths" if lengths else "offsets")
            edits += [
                Insert(scope.statement(call), f"{name} = {code(cuts)}", after=False),
                Replace(cuts, name),
            ]
        # With no maximum cached, `to_padded_tensor` truncates rows that are ragged past axis 1.
        added.append(f"max_seqlen=max({name}{'' if lengths else '.diff()'}.tolist(), default=0)")
    replaced = tuple(each.partition("=")[0] for each in added)
    return Fix([*edits, ChangeArguments(call, tuple(added), drop=replaced)])


def _given(call: ast.Call, place: int, name: str) -> ast.expr | None:
    value = argument(call, place, name)
    return None if is_none(value) else value


def _constructor_before(
    scope: Scope, statement: ast.stmt, tensor: ast.expr, dim: ast.expr
) -> ast.Call | None:
    """The `nested_tensor_from_jagged` call that made the tensor, if it and the axis are untouched since."""
    involved = names(root(tensor)) | names(dim)
    if names(root(tensor)) & names(dim):
        return None
    block = scope.block(statement)
    for earlier in reversed(block[: block.index(statement)]):
        target, call = assignment(earlier) or (None, None)
        if target and text(target) == text(tensor) and isinstance(call, ast.Call):
            made = scope.dotted(call.func).rpartition(".")[2] == "nested_tensor_from_jagged"
            return call if made and not has_splat(call) and len(call.args) <= 3 else None
        if names(earlier) & involved or not isinstance(earlier, ast.Assign | ast.AnnAssign | ast.Expr):
            return None
    return None


def repack(scope: Scope, write: Write) -> Fix | None:
    tensor, statement, module = write.tensor, scope.statement(write.node), scope.module
    if write.dim is None or not is_path(tensor) or text(tensor) in ("self", "cls"):
        return None
    if not scope.unchanged(tensor, write.node) or _is_outside(scope, tensor):
        return None
    ragged, imports = module.reference("batchpact.contracts", "ragged", "ragged")
    target, dim = module.code(tensor), module.code(write.dim)
    if isinstance(statement, ast.AugAssign):
        tag = ast.Attribute(tensor, TAG)
        dim = module.spell(ast.BinOp(tag, statement.op, write.dim))
    code, unlocking = _unlocked(scope, tensor, f"{target} = {ragged}.repack({target}, dim={dim})")
    edits: list[Edit] = [*imports, *unlocking]
    if _stands_alone(scope, write) or isinstance(statement, ast.AugAssign):
        edits.append(ReplaceStatement(statement, code))
    elif isinstance(statement, ast.Assign) and (rest := _without(scope, statement, write)):
        edits.append(ReplaceStatement(statement, f"{code}\n{rest}"))
    else:
        return None
    return Fix(edits, list(_risks(scope, write)))


def _is_outside(scope: Scope, tensor: ast.expr) -> bool:
    """Assigning to a name of an outer scope would make a new local, and the read before it would fail."""
    if not isinstance(tensor, ast.Name) or tensor.id in scope.bound:
        return False
    shared = (name for each in scope.all(ast.Global) for name in each.names)
    enclosed = (name for each in scope.all(ast.Nonlocal) for name in each.names)
    return scope.outer is not None and tensor.id not in {*shared, *enclosed}


def _without(scope: Scope, statement: ast.Assign, write: Write) -> str | None:
    """The rest of a chained or tuple assignment, if it can run after the write with the same effect."""
    code = scope.module.code
    others = [each for each in statement.targets if each is not write.node]
    if len(others) < len(statement.targets):
        if integer(statement.value) is None and not isinstance(statement.value, ast.Name):
            return None
        return " = ".join([*map(code, others), code(statement.value)])
    targets, values = statement.targets[0], statement.value
    if len(others) > 1 or not (
        isinstance(targets, ast.Tuple | ast.List) and isinstance(values, ast.Tuple | ast.List)
    ):
        return None
    pairs = [pair for pair in zip(targets.elts, values.elts, strict=True) if pair[0] is not write.node]
    if len(pairs) != len(targets.elts) - 1 or any(
        names(value) & names(root(write.tensor)) for _, value in pairs
    ):
        return None
    return " = ".join(", ".join(map(code, side)) for side in zip(*pairs, strict=True))


def _holders(scope: Scope, item: ast.expr) -> list[ast.expr]:
    """The containers on the way to an item, outermost first: a TensorDict can't unlock under a locked one."""
    holders: list[ast.expr] = []
    node: ast.expr | None = item
    while node is not None:
        if (read := item_read(node)) and is_path(read[0]) and scope.unchanged(read[0], item):
            node, key = read
            if integer(key) is None:
                holders.insert(0, node)
        elif holders and (binding := scope.definition(node)) and binding.node in scope.parent:
            node = binding.value if binding.kind == "value" else receiver(binding.value, "values", "items")
            if node and binding.kind != "value" and is_path(node) and scope.unchanged(node, item):
                holders.insert(0, node)
        else:
            break
    return holders


def _unlocked(scope: Scope, tensor: ast.expr, store: str) -> tuple[str, list[Import]]:
    """A consolidated TensorDict is locked. The write got past the lock, so its replacement must too."""
    contexts: list[str] = []
    imports: list[Import] = []
    for holder in _holders(scope, tensor):
        made = scope.resolve(holder)
        kind, name = scope.annotation(holder) or callee(made), scope.module.code(holder)
        if re.fullmatch(r"'?(\w+\.)?(TensorDict(Base)?|consolidate)'?", kind):
            contexts.append(f"{name}.unlock_()")
            break
        plain = isinstance(made, ast.Dict | ast.List | ast.DictComp | ast.ListComp)
        if not plain and not re.match(r"(typing\.)?([dD]ict|[lL]ist)\b", kind):
            nothing, imports = scope.module.reference("contextlib", "nullcontext", "nullcontext")
            contexts.append(f'{name}.unlock_() if getattr({name}, "is_locked", False) else {nothing}()')
    for context in reversed(contexts):
        store = f"with {context}:\n    " + store.replace("\n", "\n    ")
    return store, imports


def _risks(scope: Scope, write: Write) -> Iterator[str]:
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

"""Report each write, and fold it into the constructor before it or replace it by `repack`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.scope import Scope
from ...analysis.syntax import (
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
    string,
    text,
    walk,
)
from ...edits import ChangeArguments, Edit, Insert, Replace, ReplaceStatement
from ...findings import Fix, Hazard
from .holders import is_a_tuple, lockable, place_of
from .shapes import row_shape
from .writes import TAG, Write, writes

_ROLES = ("values", "offsets", "lengths")


def find(scope: Scope) -> Iterator[Hazard]:
    for write in writes(scope):
        message = (
            f"writing `{TAG}` changes the tag but not the values, so a tensor that was built on another axis "
            "comes apart into wrong rows"
        )
        if fix := _fold(scope, write):
            advice = (
                "pass the axis to the constructor as `jagged_dim`, with `max_seqlen` so that padding is whole"
            )
        else:
            fix = _repack(scope, write)
            name = scope.module.code(write.tensor)
            advice = f"use `ragged.repack({name}, dim=..., row_shape=...)`, which moves the values too"
        statement = scope.statement(write.node)
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        yield Hazard(write.node, message, advice, fix, [statement] * is_assignment)


def _stands_alone(scope: Scope, write: Write) -> bool:
    statement = scope.statement(write.node)
    if isinstance(statement, ast.Expr):
        return statement.value is write.node
    return isinstance(statement, ast.AugAssign) or (assignment(statement) or (None,))[0] is write.node


def _fold(scope: Scope, write: Write) -> Fix | None:
    statement, code = scope.statement(write.node), scope.module.code
    call = _constructor_before(scope, statement, write.tensor, write.dim) if write.dim else None
    if call is None or write.dim is None:
        return None
    dim, rest = _written(statement, write.dim, call), None
    if _stands_alone(scope, write):
        rest = ""
    elif isinstance(statement, ast.Assign):
        rest = _without(scope, statement, write)
    if dim is None or rest is None:
        return None
    added = [f"jagged_dim={code(dim) if dim is write.dim else text(dim)}"]
    edits: list[Edit] = [ReplaceStatement(statement, rest)]
    if integer(dim) != 1 and not _given(call, 5, "max_seqlen"):
        lengths = _given(call, 2, "lengths")
        cuts = lengths or _given(call, 1, "offsets")
        if cuts is None:
            return None
        name = code(cuts)
        if not is_path(cuts):
            # The arguments before it must still be worked out first.
            given = ((role, argument(call, place, role)) for place, role in enumerate(_ROLES))
            named = {
                each: scope.fresh(role)
                for role, each in given
                if each
                and (each is cuts or (position(each) < position(cuts) and any(map(callee, walk([each])))))
            }
            name = named[cuts]
            lines = (f"{named[each]} = {code(each)}" for each in sorted(named, key=position))
            edits += [Insert(scope.statement(call), "\n".join(lines)), *map(Replace, named, named.values())]
        sizes = name if lengths else f"{name}.diff()"
        if lengths and not _is_a_tensor(scope, lengths):  # a tensor without holes has None for its lengths
            offsets = _given(call, 1, "offsets")
            if offsets and not is_path(receiver(offsets, "offsets") or offsets):
                return None
            sizes = f"({code(offsets)}.diff() if {name} is None else {name})" if offsets else name
        # With no maximum cached, `to_padded_tensor` truncates rows that are ragged past axis 1.
        added.append(f"max_seqlen=max({sizes}.tolist(), default=0)")
    replaced = tuple(each.partition("=")[0] for each in added)
    risk = "it reads the longest row's length on the host, and this file compiles code"
    risks = [risk] * ("max_seqlen" in replaced and scope.module.compiles)
    return Fix([*edits, ChangeArguments(call, tuple(added), drop=replaced)], risks)


def _is_a_tensor(scope: Scope, value: ast.expr) -> bool:
    made = scope.resolve(value)
    is_computed = isinstance(made, ast.BinOp) or callee(made) in ("tensor", "as_tensor", "diff", "sum", "to")
    return is_computed or scope.annotation(value) in ("Tensor", "torch.Tensor")


def _written(statement: ast.stmt, value: ast.expr, call: ast.Call) -> ast.expr | None:
    """The tag after the write. That of `+=` is known only if both numbers are."""
    if not isinstance(statement, ast.AugAssign):
        return value
    before, step = integer(argument(call, None, "jagged_dim") or ast.Constant(1)), integer(value)
    return ast.Constant(before + step) if before and step and isinstance(statement.op, ast.Add) else None


def _given(call: ast.Call, place: int, name: str) -> ast.expr | None:
    value = argument(call, place, name)
    return None if is_none(value) else value


def _constructor_before(
    scope: Scope, statement: ast.stmt, tensor: ast.expr, dim: ast.expr
) -> ast.Call | None:
    """The `nested_tensor_from_jagged` call that made the tensor, if it and the axis are untouched since."""
    involved = names(tensor) | names(dim)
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


def _repack(scope: Scope, write: Write) -> Fix | None:
    tensor, statement, module = write.tensor, scope.statement(write.node), scope.module
    if (
        write.dim is None
        or not (is_path(tensor) or place_of(scope, tensor))
        or text(tensor) in ("self", "cls")
    ):
        return None
    if not scope.unchanged(tensor, write.node) or _is_outside(scope, tensor):
        return None
    if isinstance(tensor, ast.Subscript) and is_a_tuple(scope, tensor.value):
        return None
    ragged, imports = module.reference("batchpact.contracts", "ragged", "ragged")
    target, dim = place_of(scope, tensor) or module.code(tensor), module.code(write.dim)
    if isinstance(statement, ast.AugAssign):
        tag = ast.Attribute(tensor, TAG)
        dim = module.spell(ast.BinOp(tag, statement.op, write.dim))
    axis = None if isinstance(statement, ast.AugAssign) else integer(scope.resolve(write.dim))
    shape = row_shape(scope, tensor, axis) if axis else None
    code = f"{target} = {ragged}.repack({target}, dim={dim}{f', row_shape={shape}' if shape else ''})"
    # A name for an item would otherwise be mended alone, and the item stay as it was.
    item = _item_behind(scope, tensor) or tensor
    if item is tensor and _was_for_its_holder(scope, tensor, statement):
        return None
    lines = [code] if item is tensor else [code, f"{place_of(scope, item)} = {target}"]
    if holders := lockable(scope, item):
        lines[-1] = f"with {ragged}.unlocked({', '.join(holders)}):\n    {lines[-1]}"
    code = "\n".join(lines)
    edits: list[Edit] = [*imports]
    if _stands_alone(scope, write):
        edits.append(ReplaceStatement(statement, code))
    elif isinstance(statement, ast.Assign) and (rest := _without(scope, statement, write)):
        edits.append(ReplaceStatement(statement, f"{code}\n{rest}"))
    else:
        return None
    risks = [f"whoever else holds `{module.code(tensor)}` keeps the old tensor, which is no longer mended"]
    if not shape:
        risks.append(
            "without `row_shape`, it raises where the values can be cut in two ways, as square ones can"
        )
    return Fix(edits, risks)


def _item_behind(scope: Scope, tensor: ast.expr) -> ast.expr | None:
    """`batch["k"]` for a name that was given it, if nothing has stored under a key of `batch` since."""
    binding = scope.definition(tensor)
    item = binding.value if binding and binding.kind == "value" and binding.node in scope.parent else None
    read = item_read(item) if item else None
    if not (item and read and string(read[1]) and place_of(scope, item) and scope.unchanged(item, tensor)):
        return None
    uses = (
        scope.parent[each]
        for each in scope.occurrences(read[0])
        if position(item) < position(each) < position(tensor)
    )
    return (
        item
        if all(isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Load) for each in uses)
        else None
    )


def _was_for_its_holder(scope: Scope, tensor: ast.expr, statement: ast.stmt) -> bool:
    """Whether it is a name for another's tensor, and the code shows that the write was meant for that other.

    Then at most an `assert` reads the name afterwards, or the holder is used again without getting it back.
    """
    binding = scope.definition(tensor)
    if not (isinstance(tensor, ast.Name) and binding) or scope.home_of(tensor.id).outer is None:
        return False
    source = binding.value
    if binding.kind == "value" and not (source and (is_path(source) or item_read(source))):
        return False  # made here

    def later(name: str) -> list[ast.Name]:
        reads = (each for each in scope.reads(name) if position(each) > position(tensor))
        return [each for each in reads if not scope.inside(each, statement)]

    if all(isinstance(scope.statement(each), ast.Assert) for each in later(tensor.id)):
        return True
    is_handed_on = any(isinstance(scope.parent[each], ast.Assign | ast.Return) for each in later(tensor.id))
    holder = text(root(source)) if source else ""
    return not is_handed_on and any(isinstance(scope.parent[each], ast.Return) for each in later(holder))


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

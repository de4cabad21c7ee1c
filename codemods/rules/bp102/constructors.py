"""Find the constructors whose layout depends on the rows, and rewrite them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.flow import flow_of
from ...analysis.scope import Scope
from ...analysis.syntax import (
    argument,
    assignment,
    callee,
    has_splat,
    is_none,
    is_path,
    last_name,
    root,
    text,
)
from ...edits import KEPT, ChangeArguments, Edit, Insert, Replace
from ...findings import Fix, Hazard
from .axes import Axis, axes_of_rows, by_name, compared_axis
from .stacking import Choice, drop_stacking, stack_or_jagged, stacks_unbound_rows

_CONSTRUCTORS = ("as_nested_tensor", "nested_tensor")
_DENSE_IF_EQUAL = "the result is dense when the rows have equal lengths and jagged when not, so shards differ"
_MAY_BE = "the rows may be ragged past their first axis"
_RESHAPING = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "resize_")
_TENSOR_METHODS = ("clone", "contiguous", "cpu", "detach", "narrow", "to", "unbind", "unsqueeze")


def find(scope: Scope) -> Iterator[Hazard]:
    for call in scope.all(ast.Call):
        name, rows = callee(call), _jagged_rows(scope, call)
        wraps = "nested" in name or "jagged" in name or (name == "pack" and text(call.func) == "ragged.pack")
        if name == "stack" and (branch := stacks_unbound_rows(scope, call)):
            yield Hazard(
                branch,
                _DENSE_IF_EQUAL,
                "keep it jagged, or always pad it with `ragged.to_padded`",
                also=[call],
            )
        if (rows or wraps) and (choice := stack_or_jagged(scope, call)):
            fix = _always_jagged(scope, choice, call, rows) if rows else None
            advice = "always build it with `ragged.pack(rows, dim=...)`"
            is_strided = not rows and _constructor(scope, call)
            yield Hazard(call, _DENSE_IF_EQUAL, advice, fix, [choice], "BP204" if is_strided else "")
        elif rows and (cause := _cause(axes := _axes(scope, call, rows))):
            message = (
                f"{cause}, but when all lengths are equal, or there is one row, torch makes axis 1 ragged"
            )
            advice, packed = "name the axis: `ragged.pack(rows, dim=...)`", _pack(scope, call, rows, axes)
            is_shown = cause != _MAY_BE or scope.declared or _makes_any_field(scope, call)
            yield Hazard(call, message, advice, packed, moved_to="" if is_shown else "BP204")


def _makes_any_field(scope: Scope, call: ast.Call) -> bool:
    """Whether it is stored under a key that is a variable, and so meets rows of every shape."""
    stores = (each for each in flow_of(scope).stores if each.source is call)
    keys = (each.key_value for each in stores if isinstance(each.key, ast.Name))
    return any(not getattr(key, "strings", ()) for key in keys)


def _constructor(scope: Scope, call: ast.Call) -> str | None:
    dotted = scope.dotted(call.func)
    if "*torch.nested" in scope.module.imports and dotted in _CONSTRUCTORS:
        return dotted
    module, _, name = dotted.rpartition(".")
    return name if module == "torch.nested" and name in _CONSTRUCTORS else None


def _jagged_rows(scope: Scope, call: ast.Call) -> ast.expr | None:
    """The list given to a constructor whose layout is, or may be, jagged."""
    layout = argument(call, 3, "layout")
    if not (layout or any(each.arg is None for each in call.keywords)) or not _constructor(scope, call):
        return None
    rows = argument(call, 0, "ts", "tensor_list")
    for splat in (scope.resolve(each.value) for each in call.keywords if each.arg is None):
        layout = layout or (splat if "jagged" in text(splat) else None)
    if layout is None or rows is None or is_none(layout) or scope.dotted(layout) == "torch.strided":
        return None
    made = scope.resolve(rows)
    dense = isinstance(made, ast.Call) and scope.dotted(made.func).rpartition(".")[0] == "torch"
    if (dense and callee(made) not in ("unbind", "split", "chunk", "tensor_split")) or (
        scope.annotation(rows) in ("Tensor", "torch.Tensor")
    ):
        return None
    return rows


def _axes(scope: Scope, call: ast.Call, rows: ast.expr) -> set[Axis]:
    target, _ = assignment(scope.parent[call]) or (None, None)
    return by_name(axes_of_rows(scope, rows), last_name(target))


def _cause(axes: set[Axis]) -> str | None:
    kinds = {axis.kind for axis in axes}
    if "last" in kinds or any(axis.kind == "cut" and axis.dim > 1 for axis in axes):
        return "the rows are ragged past their first axis"
    if "unbound" in kinds:
        return "the rows come from a tensor whose ragged axis is then forgotten"
    return _MAY_BE if "unknown" in kinds else None


def _pack(scope: Scope, call: ast.Call, rows: ast.expr, axes: set[Axis]) -> Fix | None:
    layout = argument(call, 3, "layout")
    if (
        has_splat(call)
        or not layout
        or scope.dotted(layout) != "torch.jagged"
        or argument(call, None, "pin_memory")
    ):
        return None
    if not call.args:
        return None
    edits: list[Edit] = []
    name, given = scope.module.code(rows), KEPT
    if (
        not is_path(rows)
        and any(axis.kind in ("last", "flat") for axis in axes)
        and len(axes - {Axis("flat")})
    ):
        statement = scope.statement(call)
        if getattr(statement, "value", None) is not call or isinstance(rows, ast.GeneratorExp):
            return None
        name = scope.fresh("rows", "tensors")
        edits.append(Insert(statement, f"{name} = {scope.module.code(rows)}"))
        given = name
    if _may_be_arrays(scope, call, rows):
        torch, imports = scope.module.reference("torch", None, "torch")
        edits += imports
        given = f"list(map({torch}.as_tensor, {given}))"
    if given != KEPT:
        edits.append(Replace(rows, given, keep=rows))
    dim = _dim(scope, axes, name, call)
    if dim is None:
        return None
    ragged, imports = scope.module.reference("batchpact.contracts", "ragged", "ragged")
    dropped = ("layout", "dtype", "device", "requires_grad")
    edits += [
        *imports,
        Replace(call.func, f"{ragged}.pack"),
        ChangeArguments(call, (f"dim={dim}",), dropped, 1),
    ]
    if methods := _conversions(scope, call):
        edits.append(Replace(call, KEPT + methods, keep=call))
    risks = ["`ragged.pack` breaks a graph, and this file compiles code"] * scope.module.compiles
    if any(callee(each) in _RESHAPING for each in scope.all(ast.Call)):
        risks.append("a row's axes may have been changed in place")
    if any(axis.doubtful for axis in axes):
        risks.append("the cut may be of features, and the rows ragged on their first axis")
    return Fix(edits, risks)


def _may_be_arrays(scope: Scope, call: ast.Call, rows: ast.expr) -> bool:
    """`nested_tensor` takes NumPy arrays too, which `ragged.pack` does not."""
    made = scope.resolve(rows)
    row = made.elt if isinstance(made, ast.ListComp) else made
    origin = scope.dotted(root(row)) == "torch" or "Tensor" in scope.annotation(root(row))
    return _constructor(scope, call) == "nested_tensor" and not origin and callee(row) not in _TENSOR_METHODS


def _dim(scope: Scope, axes: set[Axis], rows: str, at: ast.Call) -> str | None:
    """Code for the ragged axis, counted with the batch axis as torch counts it."""
    flat, rest = Axis("flat") in axes, axes - {Axis("flat")}
    if not rest:
        return "1"
    if len(rest) > 1:
        return None
    (axis,) = rest
    if axis.kind == "last":
        return f"{rows}[0].ndim"
    if axis.kind == "cut":
        return f"min({rows}[0].ndim, {axis.dim})" if flat and axis.dim > 1 else str(axis.dim)
    if axis.source and not flat and is_path(axis.source) and scope.unchanged(axis.source, at):
        return f'getattr({scope.module.code(axis.source)}, "_ragged_idx", 1)'
    return None


def _conversions(scope: Scope, call: ast.Call) -> str:
    """What the constructor did besides packing."""
    code = scope.module.code
    given = {"dtype": argument(call, 1, "dtype"), "device": argument(call, 2, "device")}
    moves = ", ".join(
        f"{name}={code(value)}" for name, value in given.items() if value and not is_none(value)
    )
    methods = f".to({moves})" if moves else ""
    if _constructor(scope, call) == "nested_tensor":
        tracked = argument(call, None, "requires_grad")
        methods += ".detach()" + (f".requires_grad_({code(tracked)})" if tracked else "")
    return methods


def _always_jagged(scope: Scope, choice: Choice, call: ast.Call, rows: ast.expr) -> Fix | None:
    axes = _axes(scope, call, rows)
    if axes == {Axis("unknown")} and not isinstance(choice, ast.Try):
        axes = {compared_axis(scope, choice.test) or Axis("unknown")}
    packed = _pack(scope, call, rows, axes)
    dropped = drop_stacking(scope, choice, call)
    risk = "equal-length batches become jagged, and code that gets them may expect a dense tensor"
    return Fix([*packed.edits, dropped], [risk, *packed.risks]) if packed and dropped else None

"""The sizes of one row, where the code shows them, for the `row_shape` of `ragged.repack`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.scope import Scope
from ...analysis.syntax import argument, callee, integer, last_name, receiver, string, text

_SIZED = ("zeros", "ones", "empty", "rand", "randn", "view", "reshape", "expand")


def row_shape(scope: Scope, tensor: ast.expr, dim: int) -> str | None:
    """Code such as `(4, None)`. Axes count from the batch's, which is 0."""
    sizes, rank = dict(_tested_sizes(scope, tensor)), dim + 1
    if listed := _annotated(scope, tensor) or _constructed(scope, tensor):
        sizes, rank = dict(enumerate(listed, 1)), len(listed) + 1
    elif sizes.get(0) != rank:
        return None  # there may be more axes
    parts = [None if axis == dim else sizes.get(axis) or 0 for axis in range(1, rank)]
    return repr(tuple(parts)) if 1 <= dim < rank and len(parts) > 1 and 0 not in parts else None


def _tested_sizes(scope: Scope, tensor: ast.expr) -> Iterator[tuple[int, int | None]]:
    """From `t.shape[1] == 4` and `t.size(1) == 4` on the way to the write. `t.dim() == 3` goes under 0."""
    for test, holds in scope.tests_before(tensor):
        if isinstance(test, ast.Compare) and list(map(type, test.ops)) == [ast.Eq if holds else ast.NotEq]:
            left, size = test.left, integer(scope.resolve(test.comparators[0]))
            if text(left) in (f"{text(tensor)}.dim()", f"{text(tensor)}.ndim"):
                yield 0, size
            for axis in range(1, 8):
                if text(left) in (f"{text(tensor)}.shape[{axis}]", f"{text(tensor)}.size({axis})"):
                    yield axis, size


def _annotated(scope: Scope, tensor: ast.expr) -> list[int | None]:
    """From `Int[Tensor, "b 4 seq"]`."""
    annotation = getattr(getattr(scope.definition(tensor), "node", None), "annotation", None)
    for node in ast.walk(annotation) if annotation else ():
        if isinstance(node, ast.Tuple) and last_name(node.elts[0]).endswith("Tensor"):
            axes = (string(node.elts[-1]) or "").split()
            if not any(each.startswith(("*", "...")) for each in axes):
                return [int(each) if each.isdecimal() else None for each in axes[1:]]
    return []


def _constructed(scope: Scope, tensor: ast.expr) -> list[int | None]:
    """From `as_nested_tensor([torch.ones(4, n) for n in lengths])`, or rows that end in `.view(4, -1)`."""
    made = scope.resolve(tensor)
    rows = (
        argument(made, 0) if isinstance(made, ast.Call) and callee(made).endswith("nested_tensor") else None
    )
    row = getattr(rows and scope.resolve(rows), "elt", None)
    if not (isinstance(row, ast.Call) and callee(row) in _SIZED and receiver(row)):
        return []
    sizes = getattr(row.args[0], "elts", row.args) if row.args else []
    if any(isinstance(each, ast.Starred) for each in sizes):
        return []
    return [size if (size := integer(scope.resolve(each))) != -1 else None for each in sizes]

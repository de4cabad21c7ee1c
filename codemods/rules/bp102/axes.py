"""Work out, from how each row is made, the axis on which rows differ in length."""

from __future__ import annotations

import ast
import itertools
from typing import Literal, NamedTuple

from ...analysis import vocabulary
from ...analysis.scope import Scope
from ...analysis.syntax import (
    argument,
    callee,
    integer,
    is_none,
    last_name,
    names,
    receiver,
    text,
    walk,
    words,
)

_MAX_HOPS = 12
_SAME_SHAPE = {
    *("to", "cpu", "cuda", "clone", "detach", "contiguous", "long", "int", "float", "bool", "half", "double"),
    *("bfloat16", "type", "type_as", "abs", "exp", "log", "clamp", "masked_fill", "copy", "pin_memory"),
    *("roll", "softmax", "from_numpy"),
    *(f"{maker}_like" for maker in ("ones", "zeros", "full", "empty", "rand", "randn")),
}
_SIZED = ("zeros", "ones", "empty", "rand", "randn", "full", "new_zeros", "new_ones", "new_empty", "new_full")
_FLAT = ("arange", "flatten", "ravel", "randperm", "linspace", "masked_select")
# The comparisons of a rank that show it to be 1, by how they come out.
_SAYS_FLAT = {
    True: ((ast.Eq, 1), (ast.Lt, 2), (ast.LtE, 1)),
    False: ((ast.NotEq, 1), (ast.GtE, 2), (ast.Gt, 1)),
}


class Axis(NamedTuple):
    """Rows are 1-D, cut at `dim` (the batch is 0) or on their last axis, or unbound from `source`."""

    kind: Literal["flat", "cut", "last", "unbound", "unknown"]
    dim: int = 0
    source: ast.expr | None = None
    doubtful: bool = False
    """Whether another axis may be the ragged one, as a name, a broadcast or another cut can suggest."""


_FLAT_ROW, _FIRST, _UNKNOWN = Axis("flat"), Axis("cut", 1), Axis("unknown")


def axes_of_rows(scope: Scope, rows: ast.expr, hops: int = _MAX_HOPS) -> set[Axis]:
    """One axis for each way in which a row of this list can be made."""
    if _asserted_flat(scope, rows, rows):
        return {_FLAT_ROW}
    found = _rows(scope, rows, hops - 1) if hops else {_UNKNOWN}
    # The rows of one tensor share their ragged axis, so a cut in any of them speaks for the rest.
    cuts = {axis for axis in found if axis.kind in ("cut", "last")}
    return by_name(cuts | (found & {_FLAT_ROW}) if cuts else found, last_name(rows))


def _rows(scope: Scope, rows: ast.expr, hops: int) -> set[Axis]:
    if isinstance(rows, ast.ListComp | ast.GeneratorExp):
        return _row(scope, rows.elt, hops)
    if isinstance(rows, ast.List | ast.Tuple):
        cuts = [text(each.slice) if isinstance(each, ast.Subscript) else None for each in rows.elts]
        if len(cuts) > 1 and None not in cuts and len(set(cuts)) == 1:
            return {_UNKNOWN}  # all are cut alike, so this is not where they differ
        each_row = (
            axes_of_rows(scope, each.value, hops)
            if isinstance(each, ast.Starred)
            else _row(scope, each, hops)
            for each in rows.elts
        )
        return set().union(*each_row)
    if isinstance(rows, ast.Name):
        if any(
            isinstance(getattr(scope.parent[each], "ctx", None), ast.Store) for each in scope.reads(rows.id)
        ):
            return {_UNKNOWN}  # `rows[i] = ...` may give a row any shape
        found: set[Axis] = set()
        for binding in scope.bindings(rows.id, rows):
            known = binding.kind == "value" and binding.value
            found |= axes_of_rows(scope, known, hops) if known else {_UNKNOWN}
        own = scope.bindings(rows.id, rows)
        for call in scope.calls_on(rows, "append", "extend", "insert"):
            if call.args and any(each in own for each in scope.bindings(rows.id, call)):
                found |= (axes_of_rows if callee(call) == "extend" else _row)(scope, call.args[-1], hops)
        return found or {_UNKNOWN}
    if isinstance(rows, ast.Subscript) and isinstance(rows.slice, ast.Slice):
        return axes_of_rows(scope, rows.value, hops)
    if isinstance(rows, ast.BinOp):
        sides = [rows.left, rows.right] if isinstance(rows.op, ast.Add) else [rows.left]
        return set().union(*(axes_of_rows(scope, side, hops) for side in sides))
    return _returned_rows(scope, rows, hops) if isinstance(rows, ast.Call) else {_UNKNOWN}


def _returned_rows(scope: Scope, call: ast.Call, hops: int) -> set[Axis]:
    name = callee(call)
    tensor, given = _operands(scope, call)
    if name == "unbind" and tensor:
        return by_name({Axis("unbound", source=tensor)}, last_name(tensor))
    if name in ("split", "chunk", "tensor_split", "split_with_sizes"):
        return {_along(argument(given, 1, "dim"))}
    if name in ("list", "tuple", "sorted", "reversed") and call.args:
        return axes_of_rows(scope, call.args[0], hops)
    return {_UNKNOWN}


def _row(scope: Scope, row: ast.expr, hops: int) -> set[Axis]:
    if not hops:
        return {_UNKNOWN}
    if isinstance(row, ast.Name):
        found: set[Axis] = set()
        for binding in scope.bindings(row.id, row):
            if binding.kind == "value" and binding.value:
                found |= _row(scope, binding.value, hops - 1)
            elif binding.kind == "element" and binding.value:
                found |= axes_of_rows(scope, binding.value, hops - 1)
            else:
                found.add(_UNKNOWN)
        return by_name(found or {_UNKNOWN}, row.id)
    if isinstance(row, ast.IfExp):
        return _row(scope, row.body, hops - 1) | _row(scope, row.orelse, hops - 1)
    if isinstance(row, ast.BinOp) and not isinstance(row.op, ast.MatMult):
        sides = {side: _row(scope, side, hops - 1) for side in (row.left, row.right)}
        known = set().union(*sides.values()) - {_UNKNOWN}
        # A tensor of unknown shape may add axes in front, as it is broadcast.
        if any(axes == {_UNKNOWN} and names(side) for side, axes in sides.items()):
            known = {a._replace(doubtful=True) if a.kind == "unbound" or a.dim > 1 else a for a in known}
        return known or {_UNKNOWN}
    if isinstance(row, ast.Subscript):
        return _indexed(scope, row, hops - 1)
    if isinstance(row, ast.Call):
        return _computed(scope, row, hops - 1)
    return by_name({_UNKNOWN}, last_name(row))


def _indexed(scope: Scope, row: ast.Subscript, hops: int) -> set[Axis]:
    if _asserted_flat(scope, row.value, row):
        return {_FLAT_ROW}
    indices = row.slice.elts if isinstance(row.slice, ast.Tuple) else [row.slice]
    kept = [each for each in indices if is_none(each) or not _is_scalar(scope, each)]
    cuts = [place for place, each in enumerate(kept) if _is_cut(scope, row.value, each)]
    if not cuts:
        if len(kept) > 2 and text(kept[0]) == text(kept[-1]) == ":":
            return {_FIRST}  # `row[:, heads, :]` picks features of each token
        if 0 < len(kept) < len(indices):  # `row[0, :]` has lost an axis
            return by_name({_UNKNOWN}, last_name(row))
        if kept:
            return _with_new_axes(scope, row.value, kept, hops)
        tests = (text(each.test) for each in scope.ancestors(row) if isinstance(each, ast.If))
        if any(f"{text(row.value)}.is_nested" in test for test in tests):
            return by_name({Axis("unbound", source=row.value)}, last_name(row))
        return by_name(axes_of_rows(scope, row.value, hops), last_name(row))
    if any(_is_ellipsis(each) for each in kept[: cuts[0]]):
        along_tokens = by_name({_UNKNOWN}, last_name(row)) == {_FIRST}
        return {_FIRST if along_tokens else Axis("last") if cuts[0] == len(kept) - 1 else _UNKNOWN}
    if cuts[0] == 0:
        return {_FIRST}
    named = by_name(_row(scope, row.value, hops), last_name(row))
    by_features = vocabulary.has(text(kept[cuts[0]]), vocabulary.FEATURES)
    is_each_rows_own = _varies(scope, kept[cuts[0]], surely=True)
    return {Axis("cut", cuts[0] + 1, doubtful=by_features or named == {_FIRST} or not is_each_rows_own)}


def _with_new_axes(scope: Scope, row: ast.expr, indices: list[ast.expr], hops: int) -> set[Axis]:
    """Each None before the ragged axis, as in `row[None]`, moves it on by one."""
    found = _row(scope, row, hops)
    if not any(map(is_none, indices)):
        return found
    leading = len(list(itertools.takewhile(is_none, indices)))
    if not leading or any(map(is_none, indices[leading:])):
        return {_FIRST if not leading and axis in (_FLAT_ROW, _FIRST) else _UNKNOWN for axis in found}
    guessed = by_name({_UNKNOWN}, last_name(row)) != {_UNKNOWN}
    moved = {axis for axis in found if axis.kind == "flat" or (axis.kind == "cut" and not guessed)}
    rest = {axis if axis.kind == "last" else _UNKNOWN for axis in found - moved}
    return {Axis("cut", max(axis.dim, 1) + leading) for axis in moved} | rest


def _is_ellipsis(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is Ellipsis


def _is_scalar(scope: Scope, index: ast.expr) -> bool:
    """Whether an index picks one entry, and so removes an axis."""
    value = scope.resolve(index)
    if (
        isinstance(value, ast.Slice | ast.Compare)
        or _is_ellipsis(value)
        or callee(value) in ("slice", "bool")
    ):
        return False
    if isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.Invert):
        return False
    spelled = {*words(last_name(index)), *words(last_name(value))}
    if binding := scope.definition(index):
        spelled.update(words(last_name(binding.value)) if "indices" not in last_name(binding.value) else ())
        spelled -= {"indices"} if binding.kind == "element" else set()
    return callee(value) == "range" or not spelled & {"mask", "masks", "keep", "valid", "indices", "nonzero"}


def _is_cut(scope: Scope, row: ast.expr, index: ast.expr) -> bool:
    """Whether an index takes a part whose size can change from one row to the next."""
    if is_none(index) or _is_ellipsis(index):
        return False
    value = scope.resolve(index)
    if isinstance(value, ast.Slice):
        if not names(value):
            return False
        lower, upper = (scope.resolve(each or ast.Constant(0)) for each in (value.lower, value.upper))
        if isinstance(upper, ast.BinOp) and isinstance(upper.op, ast.Add):
            start, width = sorted(
                (upper.left, upper.right), key=lambda each: text(each) != text(value.lower or lower)
            )
            if value.lower and text(start) == text(value.lower):
                return bool(names(width)) and _varies(scope, width)  # a window that only moves
        own = {f"{text(row)}.shape", f"{text(row)}.size"}
        if any(text(each) in own for each in walk([lower, upper]) if isinstance(each, ast.Attribute)):
            return False  # `row[:, : row.shape[1] // 2]` is as wide in every row, if the rows are
    return _varies(scope, index)


def _computed(scope: Scope, call: ast.Call, hops: int) -> set[Axis]:
    name = callee(call)
    tensor, given = _operands(scope, call)
    if name in _FLAT or (name in ("view", "reshape") and [integer(each) for each in given.args] == [-1]):
        return {_FLAT_ROW}
    if name in _SAME_SHAPE and tensor:
        return _row(scope, tensor, hops)
    if name in ("cat", "concat", "concatenate"):
        # On a later axis it may be features that are joined, so only a cut in the parts can tell.
        along = _along(argument(call, 1, "dim", "axis"))
        parts = axes_of_rows(scope, call.args[0], hops) if call.args and along != _FIRST else {along}
        return {_UNKNOWN if each.kind == "unbound" else each for each in parts}
    if name in ("unsqueeze", "repeat", "tile") and tensor:
        return _widened(scope, tensor, given, hops)
    if name == "narrow":
        return {_along(argument(given, 0, "dim"))}
    if name in _SIZED or name in ("view", "reshape", "expand", "randint"):
        sizes = _sizes(given if name in ("view", "reshape", "expand") else call)
        varying = [place for place, size in enumerate(sizes) if _varies(scope, size)]
        if len(sizes) == 1 and not isinstance(sizes[0], ast.Starred):
            return {_FIRST if not isinstance(scope.resolve(sizes[0]), ast.Attribute) else _UNKNOWN}
        return {Axis("cut", varying[0] + 1) if varying else _UNKNOWN}
    if name in ("tensor", "as_tensor", "LongTensor", "FloatTensor") and call.args:
        data = scope.resolve(call.args[0])
        inner = data.left if isinstance(data, ast.BinOp) else data
        nested = isinstance(inner, ast.List) and any(not _is_a_number(each) for each in inner.elts)
        return {_UNKNOWN if nested or "position" in text(call.args[0]) else _FLAT_ROW}
    if name == "stack" and call.args and not argument(call, 1, "dim"):
        parts = axes_of_rows(scope, call.args[0], hops)
        return {
            Axis("cut", max(each.dim, 1) + 1) if each.kind in ("flat", "cut") else _UNKNOWN for each in parts
        }
    return by_name({_UNKNOWN}, name)


def _is_a_number(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_a_number(node.left) and _is_a_number(node.right)
    return isinstance(node, ast.Constant | ast.Name) or integer(node) is not None or callee(node) == "len"


def _widened(scope: Scope, tensor: ast.expr, call: ast.Call, hops: int) -> set[Axis]:
    if callee(call) == "unsqueeze":
        place = integer(argument(call, 0, "dim"))
        new, rest = ast.Constant(None), ast.Constant(...)
        indices: list[ast.expr] = [new] if place == 0 else [rest, new]
        return _with_new_axes(scope, tensor, indices, hops) if place in (0, 1, -1) else {_UNKNOWN}
    flat = _row(scope, tensor, hops) == {_FLAT_ROW} and [integer(each) for each in _sizes(call)[-1:]] == [1]
    return {Axis("cut", len(_sizes(call))) if flat else _UNKNOWN}


def compared_axis(scope: Scope, test: ast.expr) -> Axis | None:
    """The one axis whose sizes a test compares, as in `len({row.shape[-1] for row in rows}) == 1`."""
    found = set()
    for node in walk([scope.resolve(part) for part in ast.walk(test) if isinstance(part, ast.expr)]):
        if isinstance(node, ast.Subscript) and last_name(node.value) == "shape":
            found.add(_along(node.slice))
        elif isinstance(node, ast.Call) and callee(node) == "size" and node.args:
            found.add(_along(node.args[0]))
    return found.pop() if len(found) == 1 else None


def _operands(scope: Scope, call: ast.Call) -> tuple[ast.expr | None, ast.Call]:
    """The tensor and the other arguments, alike for `x.f(a)` and `torch.f(x, a)`."""
    holder = receiver(call)
    if holder and scope.dotted(holder) != "torch":
        return holder, call
    return argument(call, 0), ast.Call(call.func, call.args[1:], call.keywords)


def _along(dim: ast.expr | None) -> Axis:
    place = 0 if dim is None else integer(dim)
    if place is None or place < -1:
        return _UNKNOWN
    return Axis("last") if place == -1 else Axis("cut", place + 1)


def _sizes(call: ast.Call) -> list[ast.expr]:
    shapes = [
        each for each in (*call.args, argument(call, None, "size")) if isinstance(each, ast.Tuple | ast.List)
    ]
    return shapes[0].elts if shapes else call.args


def _varies(scope: Scope, size: ast.expr, *, surely: bool = False) -> bool:
    """Whether a size may differ between rows. It `surely` does only if it comes from the loop's own row."""
    loops = [
        each for each in scope.ancestors(size) if isinstance(each, ast.ListComp | ast.GeneratorExp | ast.For)
    ]
    if not loops:
        return not surely and integer(size) in (None, -1)
    inside = (each for name in names(size) for each in scope.bindings(name, size))
    return integer(size) == -1 or any(
        each.kind != "value"
        or not each.value
        or (not surely and _is_drawn(each.value))
        or _varies(scope, each.value, surely=surely)
        for each in inside
        if scope.inside(each.node, loops[0])
    )


def _is_drawn(value: ast.expr) -> bool:
    """Whether it has a call that may give another number each time, with the same arguments."""
    return any(
        callee(each) not in ("", "len", "min", "max", "int", "size", "get") for each in ast.walk(value)
    )


def by_name(found: set[Axis], name: str) -> set[Axis]:
    """Where the code does not say, a name such as `input_ids` or `log_probs` does."""
    spelled = words(name)
    if "position" in spelled or "pos" in spelled:
        return found
    if vocabulary.has(name, vocabulary.ALONG_TOKENS) or "ids" in spelled or "model_output" in name:
        return {_FIRST if axis.kind in ("unknown", "unbound") else axis for axis in found}
    return found


def _asserted_flat(scope: Scope, subject: ast.expr, at: ast.expr) -> bool:
    """Whether an `if` or an `assert` on the way to `at` has shown the subject, or its rows, to be 1-D."""
    owners = (text(subject), f"{text(subject)}[0]")
    ranks = {form.format(each) for each in owners for form in ("{}.dim()", "{}.ndim", "len({}.shape)")}
    return any(
        (type(test.ops[0]), integer(test.comparators[0])) in _SAYS_FLAT[holds]
        for test, holds in scope.tests_before(at)
        if isinstance(test, ast.Compare) and text(scope.resolve(test.left)) in ranks
    )

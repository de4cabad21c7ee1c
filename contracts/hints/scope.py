"""Bind the names of axes to sizes, and hold shapes to them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import ContractError, ErrorKind
from ..base.offsets import OffsetTable
from ..values import dtype_name, show_array
from .shapes import ArraySpec, Axis, Expression


class Lengths:
    """The size of a ragged axis: one length per row, compared by value."""

    __slots__ = ("table",)

    def __init__(self, table: OffsetTable) -> None:
        self.table = table

    @staticmethod
    def into_shape(shape: Sequence[int | None], table: OffsetTable) -> tuple[Any, ...]:
        axis = shape.index(None)
        return (*shape[:axis], Lengths(table), *shape[axis + 1 :])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lengths) and self.table.same_lengths(other.table)

    def __hash__(self) -> int:
        return self.table.total

    def __repr__(self) -> str:
        return _show_size(self.table.lengths)


def _show_size(size: Any) -> str:
    if isinstance(size, tuple):
        return f"({', '.join([_show_size(item) for item in size])})"
    if not isinstance(size, np.ndarray):
        # Under torch.compile a size may be symbolic, and `index` gives its number.
        return str(operator.index(size) if isinstance(size, int) else size)
    return f"ragged({','.join(map(str, size[:4].tolist()))}{',...' if len(size) > 4 else ''})"


class Binding(NamedTuple):
    size: Any
    path: str
    broadcasts: bool = False


class Array(NamedTuple):
    """A value, as far as its annotation is concerned. None in `shape` is a ragged axis of unread lengths."""

    spec: ArraySpec
    dtype: Any
    shape: Sequence[Any]
    path: str


class Scope:
    """The names of one call or one batch. Those in `linked` belong to the parent scope.

    `names` are those that something may bind. Any other in an expression is a slip of the pen.
    """

    def __init__(
        self,
        names: frozenset[str],
        arguments: Mapping[str, Any],
        parent: Scope | None = None,
        linked: frozenset[str] = frozenset(),
        about: Any = None,
    ) -> None:
        # What value rules need to know of `arguments`.
        self.about = about
        self.names = names
        self.arguments = arguments
        self.parent = parent
        self.linked = linked
        self.bound: dict[str, Binding] = {}
        self.expressions: list[tuple[Array, int, Expression]] = []

    def home(self, name: str) -> dict[str, Binding]:
        return self.parent.home(name) if self.parent is not None and name in self.linked else self.bound

    def match(self, array: Array, *, is_offsets: bool = False) -> None:
        """Bind the array's names, or raise. Its expressions wait for `finish`."""
        spec, shape = array.spec, array.shape
        if not spec.allows_dtype(array.dtype):
            raise self._error(
                array, f"dtype is {dtype_name(array.dtype)}, which is not {spec.dtype_text}", "dtype"
            )
        many, spare = spec.variadic_at, len(shape) - len(spec.axes)
        if spare != 0 if many is None else spare < -1:
            wanted = len(spec.axes) if many is None else f"at least {len(spec.axes) - 1}"
            raise self._error(array, f"has {len(shape)} axes, but needs {wanted}")
        for index, axis in enumerate(spec.axes):
            position = index + spare if many is not None and index > many else index
            if axis.kind == "any":
                continue
            if index == many:
                self._match_many(array, axis, tuple(shape[index : index + spare + 1]))
            elif shape[position] is not None and not (axis.broadcasts and shape[position] == 1):
                self._match_one(array, axis, position, is_offsets)

    def _match_one(self, array: Array, axis: Axis, position: int, is_offsets: bool) -> None:
        size = array.shape[position]
        if axis.kind == "fixed":
            if size != axis.value:
                raise self._error(array, f"axis {position} is {_show_size(size)}, but must be {axis.value}")
        elif axis.kind == "named":
            if conflict := self.bind(axis.value, size, array.path):
                raise self._error(array, f"axis {position} is {_show_size(size)}, but {conflict}")
        else:
            names = axis.value.names
            if is_offsets and len(names) == 1 and axis.value.text == f"{names[0]}+1":
                self.home(names[0]).setdefault(names[0], Binding(size - 1, array.path))
            self.expressions.append((array, position, axis.value))

    def bind(self, name: str, size: Any, path: str) -> str | None:
        """Bind a name, or say what it is bound to where that differs."""
        home = self.home(name)
        if name not in home:
            home[name] = Binding(size, path)
            return None
        known = home[name]
        if known.size == size:
            return None
        return f"{name} is {_show_size(known.size)} in {known.path}{_first_unequal_row(known.size, size)}"

    def _match_many(self, array: Array, axis: Axis, sizes: tuple[Any, ...]) -> None:
        home = self.home(axis.value)
        known = home.get(axis.value)
        if known is not None:
            common = _broadcast(known.size, sizes)
            if (
                common is None
                or not (axis.broadcasts or common == sizes)
                or not (known.broadcasts or common == known.size)
            ):
                raise self._error(
                    array,
                    f"{axis.value} is {_show_size(sizes)} here, but {_show_size(known.size)} in {known.path}",
                )
            if not known.broadcasts:
                return
            sizes = common
        home[axis.value] = Binding(sizes, array.path, axis.broadcasts)

    def solve(self) -> None:
        """Now that every plain name is bound, let expressions such as `t-1` bind those that are left."""
        for array, position, expression in self.expressions:
            if self._can_solve(expression):
                name = expression.names[0]
                self.home(name)[name] = Binding(self._solution(array, position, expression), array.path)

    def finish(self) -> None:
        """Evaluate the expressions."""
        self.solve()
        expressions, self.expressions = self.expressions, []
        for array, position, expression in expressions:
            unbound = [name for name in expression.names if name not in self.home(name)]
            for name in unbound:
                if not self._knows(name):
                    raise self._error(
                        array, f"the axis {expression.text} uses {name}, which nothing binds", "declaration"
                    )
            if not unbound:  # else what would bind it is None, or an empty list
                self._evaluate(array, position, expression)

    def evaluate_ready(self, after: int) -> None:
        """Evaluate early what can be of the latest expressions, to choose within a union."""
        for array, position, expression in self.expressions[after:]:
            if all(name in self.home(name) for name in expression.names):
                self._evaluate(array, position, expression)
            elif self._can_solve(expression):
                self._solution(array, position, expression)

    def _knows(self, name: str) -> bool:
        return name in self.names or (
            self.parent is not None and name in self.linked and self.parent._knows(name)
        )

    def _can_solve(self, expression: Expression) -> bool:
        name = expression.names[0] if expression.slope else ""
        return name not in self.home(name) and self._knows(name)

    def _solution(self, array: Array, position: int, expression: Expression) -> Any:
        size = array.shape[position]
        scaled = _as_numbers(size) - expression.offset
        misfits = (scaled % expression.slope != 0) | (scaled // expression.slope < 0)
        if misfits.any() if isinstance(size, Lengths) else misfits:
            raise self._error(
                array, f"axis {position} is {_show_size(size)}, which {expression.text} cannot be"
            )
        solved = scaled // expression.slope
        return Lengths(OffsetTable.from_lengths(solved, "cpu")) if isinstance(size, Lengths) else solved

    def _evaluate(self, array: Array, position: int, expression: Expression) -> None:
        sizes = {name: _as_numbers(self.home(name)[name].size) for name in expression.names}
        try:
            wanted = expression.evaluate(sizes, self.arguments)
        except (KeyError, AttributeError, TypeError, ValueError, ArithmeticError) as cause:
            raise self._error(array, f"the axis {expression.text} cannot be evaluated: {cause!r}") from cause
        size = _as_numbers(array.shape[position])
        ragged = isinstance(size, np.ndarray) or isinstance(wanted, np.ndarray)
        if not (np.array_equal(size, wanted) if ragged else size == wanted):
            problem = f"axis {position} is {_show_size(size)}, but {expression.text} is {_show_size(wanted)}"
            raise self._error(array, problem)

    def _error(self, array: Array, problem: str, kind: ErrorKind = "shape") -> ContractError:
        homes = [(name, self.home(name)) for name in sorted(array.spec.names)]
        bound = [
            f"{name}={_show_size(home[name].size)}"
            for name, home in homes
            if name in home and home[name].path != array.path
        ]
        is_ragged = any(isinstance(size, Lengths) for size in array.shape)
        return ContractError(
            problem,
            kind,
            path=array.path,
            expected=array.spec.text + (f" with {', '.join(bound)}" if bound else ""),
            found=show_array(array.dtype, [_show_size(size) for size in array.shape]),
            fix="if its tag was overwritten, ragged.repack(t, dim=..., row_shape=...) mends it"
            if is_ragged and "must be" in problem
            else None,
        )


def _as_numbers(size: Any) -> Any:
    return size.table.lengths if isinstance(size, Lengths) else size


def _first_unequal_row(known: Any, size: Any) -> str:
    if not (isinstance(known, Lengths) and isinstance(size, Lengths) and known.table.rows == size.table.rows):
        return ""
    row = int((known.table.lengths != size.table.lengths).argmax())
    return f" (row {row}: {size.table.lengths[row]} != {known.table.lengths[row]})"


def _broadcast(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...] | None:
    a, b = (1,) * (len(b) - len(a)) + tuple(a), (1,) * (len(a) - len(b)) + tuple(b)
    if any(x != y and 1 not in (x, y) for x, y in zip(a, b, strict=True)):
        return None
    return tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))

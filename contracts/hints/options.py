"""Which options of a union a value fits, so that a batch holds it to the rules of those alone."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
from typing_extensions import is_typeddict

from ..ragged import layout
from .resolve import is_union
from .shapes import ArraySpec, Axis, DtypeNames, is_among, is_array_annotation

_LIBRARIES = {"builtins", "collections", "numbers", "numpy", "torch"}
# How well a value fits: not at all, by its class, by its dtype or its items too, or in all that is looked at.
_NOT, _BY_CLASS, _BY_CONTENTS, _FULLY = range(4)


class Option(NamedTuple):
    """One type in a union. A class of the user's goes by its name, so that no cache keeps it alive."""

    classes: tuple[type | str, ...]
    dtypes: DtypeNames = None
    # Those of an array, or one for a tuple's length.
    axes: tuple[Axis, ...] | None = None
    variadic_at: int | None = None
    items: tuple[Option, ...] = ()
    # Those that a TypedDict requires.
    keys: frozenset[str] = frozenset()
    literals: frozenset[object] = frozenset()

    @classmethod
    def of(cls, hint: Any, items: tuple[Option, ...] = ()) -> Option:
        origin, arguments = get_origin(hint), get_args(hint)
        if is_array_annotation(hint):
            spec = ArraySpec(hint)
            axes = tuple(Axis("any", None) if axis.kind == "expression" else axis for axis in spec.axes)
            return cls(_classes(spec.array_type), spec.dtypes, axes, spec.variadic_at)
        if origin is np.ndarray and arguments:
            return cls((np.ndarray,), _numpy_dtypes(arguments[-1]))
        if origin is Literal:
            return cls((object,), literals=frozenset(_literal(a) for a in arguments if a is not None))
        if is_typeddict(origin or hint):
            return cls((Mapping,), keys=(origin or hint).__required_keys__)
        is_fixed = origin is tuple and arguments and ... not in arguments
        return cls(_classes(hint), axes=(Axis("fixed", len(arguments)),) if is_fixed else None, items=items)

    def fit(self, value: Any, is_stacked: bool = False) -> int:
        """With `is_stacked`, the option describes each row of the value, as a row's own class does."""
        if is_stacked and isinstance(value, list):
            return _fit_of_cells((self,), value)
        names = [each.__qualname__ for each in type(value).__mro__]
        if not any(c in names if isinstance(c, str) else isinstance(value, c) for c in self.classes):
            return _NOT
        if self.literals and _literal(value) not in self.literals:
            return _NOT
        if self.dtypes is not None and not is_among(getattr(value, "dtype", None), self.dtypes):
            return _BY_CLASS
        if not all(key in value for key in self.keys):
            return _BY_CLASS
        if self.items and (fit := _fit_of_cells(self.items, value)) < _FULLY:
            return max(_BY_CLASS, fit)
        if self.axes is not None and not _allows([*self.axes], self.variadic_at, _shape(value)[is_stacked:]):
            return _BY_CONTENTS
        return _FULLY


class Choice(NamedTuple):
    """Goes with a rule that only some options of a union have, which are those at `own`.

    Each of `options` has a type for the field, then one for its values if it is a mapping, and so on.
    """

    options: tuple[tuple[Option, ...], ...]
    own: frozenset[int]
    # The options that have any such rule.
    ruled: frozenset[int]
    # Whether the union is written on the class of the rows that `collate` was given.
    is_of_rows: bool = False

    def fitting(self, values: Sequence[Any], has_row_axis: bool) -> frozenset[int]:
        """The options that fit best. `values` are the field, and the values in it down to the rule's."""
        fits = self._fits(values, is_stacked=self.is_of_rows and has_row_axis)
        if not any(fits):  # `collate` may have made it of values that do
            fits = self._fits(values, is_stacked=True)
        best = frozenset(n for n, fit in enumerate(fits) if fit == max(fits))
        # An operation takes a value that fits none. No rule is waived for that.
        return best if max(fits) == _FULLY else best & self.ruled or best

    def _fits(self, values: Sequence[Any], *, is_stacked: bool) -> list[int]:
        stacked = [False] * (len(values) - 1) + [is_stacked]
        return [min(map(Option.fit, option, values, stacked)) for option in self.options]


def _fit_of_cells(options: Sequence[Option], cells: Collection[Any]) -> int:
    """That of the cell which fits worst. Any per-row list may hold None."""
    if all(option == Option(option.classes) for option in options):
        cells = dict(zip(map(type, cells), cells, strict=True)).values()  # one of each class will do
    fits = (max(option.fit(cell) for option in options) for cell in cells if cell is not None)
    return min(fits, default=_FULLY)


def _literal(value: Any) -> object:
    """Stands for a value that a Literal may name, without referring to its class."""
    if isinstance(value, enum.Enum):
        return type(value).__qualname__, value.name
    return value if isinstance(value, (int, str, bytes, np.integer)) else None


def _shape(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [len(value)]
    return list(layout.shape_of(value) or ())


def _allows(axes: list[Axis], variadic_at: int | None, shape: list[Any]) -> bool:
    """A name may have any size, as long as that is one size: what other fields bind is not known here."""
    if variadic_at is not None:
        del axes[variadic_at]
        del shape[variadic_at : variadic_at + max(len(shape) - len(axes), 0)]
    named: dict[str, Any] = {}
    return len(shape) == len(axes) and all(
        size == (axis.value if axis.kind == "fixed" else named.setdefault(axis.value, size))
        for axis, size in zip(axes, shape, strict=True)
        if axis.kind != "any" and not (axis.broadcasts and size == 1)
    )


def _numpy_dtypes(hint: Any) -> DtypeNames:
    """The names that `np.dtype[scalar]` allows, where the scalar may be as wide as `np.floating`."""
    scalars = [option for scalar in get_args(hint) for option in _members(scalar)]
    if not (scalars and all(isinstance(each, type) and issubclass(each, np.generic) for each in scalars)):
        return None
    return tuple(each.__name__ for each in set(np.sctypeDict.values()) if issubclass(each, tuple(scalars)))


def _members(hint: Any) -> list[Any]:
    return [get_origin(each) or each for each in (get_args(hint) if is_union(hint) else [hint])]


def _classes(hint: Any) -> tuple[type | str, ...]:
    cls = object if hint is Any else get_origin(hint) or hint
    if cls is float:
        return float, int  # as for type checkers
    if not isinstance(cls, type):
        return ()
    return (cls if cls.__module__.partition(".")[0] in _LIBRARIES else cls.__qualname__,)

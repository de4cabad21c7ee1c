"""Which options of a union a value fits, so that a batch holds it to the rules of those alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

from typing_extensions import is_typeddict

from ..values import dtype_name
from .shapes import ArraySpec, is_array_annotation

_LIBRARIES = {"builtins", "collections", "numbers", "numpy", "torch"}
# How well a value fits: not at all, by its class alone, or in all that is looked at.
_NOT, _BY_CLASS, _FULLY = range(3)


class Option(NamedTuple):
    """One type in a union. A class of the user's goes by its name, so that no cache keeps it alive."""

    classes: tuple[type | str, ...]
    dtypes: Sequence[str | re.Pattern[str]] | None = None
    # With None for an axis of any size.
    shape: tuple[int | None, ...] | None = None
    items: tuple[Option, ...] = ()

    @classmethod
    def of(cls, hint: Any, items: Sequence[Any] = ()) -> Option:
        if is_array_annotation(hint):
            spec = ArraySpec(hint)
            sizes = tuple(a.value if a.kind == "fixed" and not a.broadcasts else None for a in spec.axes)
            return cls(_classes(spec.array_type), spec.dtypes, sizes if spec.variadic_at is None else None)
        return cls(_classes(hint), items=tuple(map(cls.of, items)))

    def fit(self, value: Any) -> int:
        names = [each.__qualname__ for each in type(value).__mro__]
        if not any(c in names if isinstance(c, str) else isinstance(value, c) for c in self.classes):
            return _NOT
        if self.dtypes is not None:
            name = dtype_name(getattr(value, "dtype", None))
            if not any(each == name if isinstance(each, str) else each.match(name) for each in self.dtypes):
                return _BY_CLASS
        if self.shape is not None:
            shape = getattr(value, "shape", ())
            pairs = zip(self.shape, shape, strict=False)
            if len(shape) != len(self.shape) or any(size not in (None, found) for size, found in pairs):
                return _BY_CLASS
        if self.items and isinstance(value, Collection):
            fits = (max(item.fit(cell) for item in self.items) for cell in _one_of_each_class(value))
            return max(_BY_CLASS, min(fits, default=_FULLY))
        return _FULLY


class Choice(NamedTuple):
    """Goes with a rule that only some options of a union have, which are those at `own`.

    Each of `options` has a type for the field, then one for its values if it is a mapping, and so on.
    """

    options: tuple[tuple[Option, ...], ...]
    own: frozenset[int]
    # The options that have any such rule.
    ruled: frozenset[int]

    def fitting(self, values: Sequence[Any]) -> frozenset[int]:
        """The options that fit best. `values` are the field, and the values in it down to the rule's."""
        fits = [min(map(Option.fit, option, values)) for option in self.options]
        if not any(fits) and isinstance(values[-1], list):  # as `collate` makes it of the rows' values
            cells = _one_of_each_class(values[-1])
            fits = [min(map(option[-1].fit, cells), default=_NOT) for option in self.options]
        # An operation takes a value that fits none. No rule is waived for that.
        return frozenset(n for n, fit in enumerate(fits) if fit == max(fits)) if any(fits) else self.ruled


def _one_of_each_class(cells: Collection[Any]) -> Collection[Any]:
    return dict(zip(map(type, cells), cells, strict=True)).values()


def _classes(hint: Any) -> tuple[type | str, ...]:
    if get_origin(hint) is Literal:
        return tuple(cls for value in get_args(hint) for cls in _classes(type(value)))
    cls = object if hint is Any else Mapping if is_typeddict(hint) else get_origin(hint) or hint
    if cls is float:
        return float, int  # as for type checkers
    if not isinstance(cls, type):
        return ()
    return (cls if cls.__module__.partition(".")[0] in _LIBRARIES else cls.__qualname__,)

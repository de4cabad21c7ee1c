"""What all markers have in common."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any, ClassVar

from beartype.vale import Is

if TYPE_CHECKING:
    Validator = object
else:
    Validator = type(Is[lambda value: True])

_CONSTANTS = (type(None), int, float, str)


class Marker(Validator):
    """Says how a field relates to the rows of its batch. A subclass keeps its arguments as attributes.

    Every marker is a beartype validator, since beartype ignores a validator that follows anything else.
    """

    __slots__ = ("__dict__",)  # beartype would give a subclass no attributes

    per_row: ClassVar[bool] = True
    # Whether a container holds this one value for all its rows. Marked per-row, it is repeated for each.
    is_broadcast: ClassVar[bool] = False
    # The attributes that are no arguments.
    _notes: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        """The validator is set up only if beartype asks for it: see `__getattr__`."""

    @property
    def row_axis(self) -> int:
        return 0

    def reaches_into_mappings(self) -> bool:
        """Whether, on a mapping, this marker is meant for each of its values."""
        return True

    def holds_for(self, value: Any) -> bool:
        """The verdict under plain `@beartype`."""
        return True

    def may_hold_data(self) -> bool:
        """Whether an argument, such as a tensor or a closure, might keep a batch alive."""
        return not all(map(_is_weightless, self._arguments().values()))

    def _arguments(self) -> dict[str, Any]:
        cls, cached = type(self), functools.cached_property
        given = (name for name in vars(self) if not isinstance(getattr(cls, name, None), cached))
        return {name: vars(self)[name] for name in given if name not in self._notes}

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        # Caches go by equality, so Fill(0) must differ from Fill(0.0) and Fill(False).
        arguments = self._arguments().values()
        return type(self), *(repr(a) if isinstance(a, _CONSTANTS) else id(a) for a in arguments)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in Validator.__slots__:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            validator = Is[lambda value: self.holds_for(value)]  # noqa: PLW0108
            for slot in Validator.__slots__:
                setattr(self, slot, getattr(validator, slot))
            return getattr(self, name)

        def __setattr__(self, name, value):
            # A user's subclass may set an argument twice as it is constructed, which is before any use.
            if name in vars(self) and (
                "_identity" in vars(self) or type(self).__module__.startswith(__package__)
            ):
                self.__delattr__(name)
            super().__setattr__(name, value)

        def __delattr__(self, name):
            raise AttributeError(f"a marker cannot be changed: make a new {type(self).__name__}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marker) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self._arguments()


def _is_weightless(argument: Any) -> bool:
    if isinstance(argument, types.FunctionType):
        return not (argument.__closure__ or argument.__defaults__ or argument.__kwdefaults__)
    return type(argument) in (bool, *_CONSTANTS) or (type(argument) in (list, tuple, dict) and not argument)


def require_axis(marker: str, dim: int, *, may_count_back: bool = False) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int) or not (dim >= 1 or (may_count_back and dim < 0)):
        raise ValueError(f"{marker}({dim!r}): the axis must be 1 or more, since axis 0 holds the rows")
    return dim

"""What all markers have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from beartype.vale import Is

if TYPE_CHECKING:
    from .column import Column, Field

    Validator = object
else:
    Validator = type(Is[lambda value: True])


class Marker(Validator):
    """Says how a field relates to the rows of its batch. A subclass keeps its arguments as attributes.

    Every marker is a beartype validator, since beartype ignores a validator that follows anything else.
    """

    __slots__ = ("__dict__",)  # beartype would give a subclass no attributes

    per_row: ClassVar[bool] = True

    def __init__(self) -> None:
        """The validator is set up only if beartype asks for it: see `__getattr__`."""

    def column(self, field: Field) -> Column:
        """The field's values across shards, under this marker."""
        raise NotImplementedError

    def reaches_into_mappings(self) -> bool:
        """Whether, on a mapping, this marker is meant for each of its values."""
        return True

    def holds_for(self, value: Any) -> bool:
        """The verdict under plain `@beartype`."""
        return True

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in Validator.__slots__:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            validator = Is[lambda value: self.holds_for(value)]  # noqa: PLW0108
            for slot in Validator.__slots__:
                setattr(self, slot, getattr(validator, slot))
            return getattr(self, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._arguments().items())})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Marker) or type(other) is not type(self):
            return False
        # `Annotated` caches by equality, so Fill(0) must differ from Fill(0.0) and Fill(False).
        pairs = zip(self._arguments().values(), other._arguments().values(), strict=True)
        return all(a is b or (isinstance(a, (int, float, str)) and repr(a) == repr(b)) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), self._arguments()


def require_axis(marker: str, dim: int) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int) or dim < 1:
        raise ValueError(f"{marker}({dim!r}): the axis must be 1 or more, since axis 0 holds the rows")
    return dim

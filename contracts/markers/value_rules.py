"""Value rules: what a field's numbers promise. `judging` acts on them.

`where`, `within`, `of` and `to` name a sibling field or another argument, with dots for a field inside one.
"""

from __future__ import annotations

import ast
import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from ..values import show
from .marker import Marker

Bound = float | str | None


class ValueRule(Marker):
    """A promise about values. Any number of them may stand beside a field's layout marker."""

    _notes = ("_choice", "_spares_none")

    @property
    def choice(self) -> Any:
        """Which options of a union have this rule, if not all do. It is no part of the rule's identity."""
        return vars(self).get("_choice")

    @property
    def spares_none(self) -> bool:
        """Whether it stood on a list's numbers alone, as in `list[Annotated[float, rule] | None]`."""
        return bool(vars(self).get("_spares_none"))

    def with_choice(self, choice: Any) -> ValueRule:
        return self._with(_choice=choice)

    def sparing_none(self) -> ValueRule:
        return self._with(_spares_none=True)

    def _with(self, **notes: Any) -> ValueRule:
        rule = object.__new__(type(self))
        vars(rule).update(vars(self), **notes)
        return rule

    def __reduce__(self) -> tuple[Any, ...]:
        notes = {"_choice": self.choice, "_spares_none": self.spares_none}
        return object.__new__, (type(self),), self._arguments() | notes

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._arguments().items() if value is not None]
        return f"{type(self).__name__}({', '.join(given)})"

    def _refuse_to_combine(self, *others: object) -> NoReturn:
        # beartype's operators would hide the rule inside a validator that always passes.
        raise TypeError(f"{self!r} does not combine with &, | or ~: list it, as in Annotated[Tensor, a, b]")

    __and__ = __rand__ = __or__ = __ror__ = __invert__ = _refuse_to_combine


class Finite(ValueRule):
    """No NaN or infinity. Since NaN times 0 is NaN, `where` suits only a loss that selects its tokens."""

    def __init__(self, *, where: str | None = None) -> None:
        self.where = where if where is None else _name("Finite", "where", where)


class Within(ValueRule):
    """Every entry is in the closed range, and so is no NaN. A bound may be as in "vocab-1" or "{step}"."""

    def __init__(self, low: Bound = None, high: Bound = None, *, where: str | None = None) -> None:
        self.low, self.high = low, high = _bound(low), _bound(high)
        if low is None and high is None:
            raise ValueError("Within needs a low or a high bound")
        if isinstance(low, (int, float)) and isinstance(high, (int, float)) and low > high:
            raise ValueError(f"Within({low}, {high}): the low bound is above the high one")
        self.where = where if where is None else _name("Within", "where", where)


class Mask(ValueRule):
    """Only 0 and 1. With `side`, which is where the padding lies, each row has one run of ones.

    It is 1 only where the mask `within` is. With `nonempty`, each "row" or the whole "batch" has a 1.
    """

    def __init__(
        self,
        side: Literal["right", "left", "both"] | None = None,
        *,
        within: str | None = None,
        nonempty: Literal["row", "batch"] | None = None,
    ) -> None:
        if side not in (None, "right", "left", "both"):
            raise ValueError(f"Mask: side must be 'right', 'left' or 'both', not {show(side)}")
        if nonempty not in (None, "row", "batch"):
            raise ValueError(f"Mask: nonempty must be 'row' or 'batch', not {show(nonempty)}")
        self.side = side
        self.within = within if within is None else _name("Mask", "within", within)
        self.nonempty = nonempty


class Positions(ValueRule):
    """Counts 0, 1, 2 along each row's kept entries. `of` is a mask, or the offsets of a packed field.

    Without `of`, every entry is kept.
    """

    def __init__(self, of: str | None = None) -> None:
        self.of = of if of is None else _name("Positions", "of", of)


class Close(ValueRule):
    """In each row, the mean absolute gap to the field `to` is at most `atol`."""

    def __init__(self, to: str, *, atol: float, where: str | None = None) -> None:
        if isinstance(atol, bool) or not isinstance(atol, numbers.Real) or not 0 <= atol < math.inf:
            raise ValueError(f"Close: atol must be a finite number of 0 or more, not {show(atol)}")
        self.to = _name("Close", "to", to)
        self.atol = float(atol)
        self.where = where if where is None else _name("Close", "where", where)


class Groups(ValueRule):
    """Rows with equal values form a group: of `size` rows if given, and side by side if `adjacent`.

    The operations keep groups whole. `Rows()` in `fields` lifts the rule, for micro-batches.
    """

    def __init__(self, size: int | None = None, *, adjacent: bool = True) -> None:
        if size is not None and (
            isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1
        ):
            raise ValueError(f"Groups: size must be a whole number of 1 or more, not {show(size)}")
        if not isinstance(adjacent, bool):
            raise TypeError(f"Groups: adjacent must be True or False, not {show(adjacent)}")
        self.size = None if size is None else int(size)
        self.adjacent = adjacent


class Holds(ValueRule):
    """`test(value, batch)` gives True, or True for each row. `says` is the sentence for the error."""

    def __init__(self, test: Callable[[Any, Any], Any], says: str) -> None:
        if not callable(test):
            raise TypeError(f"Holds takes a function of the value and its batch, not {show(test)}")
        if not (isinstance(says, str) and says.strip()):
            raise TypeError(f"Holds takes a sentence that says what must hold, not {show(says)}")
        self.test = test
        self.says = says


def _name(rule: str, argument: str, name: object) -> str:
    if not (isinstance(name, str) and name):
        raise TypeError(f"{rule}: `{argument}` is the name of a field or an argument, not {show(name)}")
    return str(name)


def _bound(bound: object) -> Bound:
    if isinstance(bound, str):
        try:
            ast.parse(bound.strip(), mode="eval")
        except SyntaxError:
            raise ValueError(f"Within: the bound {bound!r} is not an expression") from None
        return bound.strip()
    if bound is None or isinstance(bound, numbers.Integral):
        return None if bound is None else int(bound)
    if not isinstance(bound, numbers.Real):
        raise TypeError(f"Within: a bound is a number or an expression, not {show(bound)}")
    if math.isnan(bound):
        raise ValueError("Within: a bound cannot be NaN")
    return float(bound)

"""BP102: a layout left to the data."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples

_ALIASED = tuple(f"nested_tensor{end}" for end in ("\n", " ", ";"))


def find(scope: Scope) -> Iterator[Hazard]:
    wraps = "stack" in scope.text and any(word in scope.text for word in ("nested", "jagged", "ragged"))
    if wraps or "nested_tensor" in scope.text or any(map(scope.module.mentions, _ALIASED)):
        from . import constructors  # few files get this far

        yield from constructors.find(scope)


RULE = Rule(
    code="BP102",
    name="layout-left-to-data",
    summary="a jagged constructor that guesses the axis, or dense if lengths are equal and jagged if not",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

"""BP102: a layout left to the data."""

from __future__ import annotations

from ..rule import Rule
from . import examples
from .constructors import find

RULE = Rule(
    code="BP102",
    name="layout-left-to-data",
    summary="a jagged constructor that guesses the axis, or dense if lengths are equal and jagged if not",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

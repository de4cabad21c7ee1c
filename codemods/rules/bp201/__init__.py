"""BP201: a producer whose key set, or whose None-or-rows value, depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples
from .hazards import hazards


def find(scope: Scope) -> Iterator[Hazard]:
    return hazards(scope, "BP201")


RULE = Rule(
    code="BP201",
    name="data-dependent-keys",
    summary="a producer whose key set, or whose None-or-rows value, depends on the data",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

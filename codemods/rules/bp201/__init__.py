"""BP201: a producer whose key set, or whose None-or-rows value, depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import attributes, branches, buried, displays, dropped, examples, optional_values
from .producers import may_produce


def find(scope: Scope) -> Iterator[Hazard]:
    if not may_produce(scope):
        return
    plain = [
        each
        for form in (attributes, branches, displays, dropped, optional_values)
        for each in form.find(scope)
    ]
    yield from plain
    yield from buried.find(scope, {node for each in plain for node in each.also})


RULE = Rule(
    code="BP201",
    name="data-dependent-keys",
    summary="a producer whose key set, or whose None-or-rows value, depends on the data",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

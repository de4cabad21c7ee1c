"""BP202: a collator that silently drops a key, or lets a column come out short."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples
from .hazards import keys_of_one_row, short


def find(scope: Scope) -> Iterator[Hazard]:
    yield from short(scope, "BP202")
    yield from keys_of_one_row(scope, silent=True)


RULE = Rule(
    code="BP202",
    name="keys-from-one-row",
    summary="a collator that silently drops a key, or lets a column come out short",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
    formerly=("BP201",),
)

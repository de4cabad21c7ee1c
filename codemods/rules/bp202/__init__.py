"""BP202: a collator that takes its keys from one row, or appends only the keys that each row has."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples, first_row, other_collators, short_columns


def find(scope: Scope) -> Iterator[Hazard]:
    columns = list(short_columns.find(scope))
    yield from columns
    # Columns that are opened from the first row and then appended to are one fault, not two.
    covered = {node for hazard in columns for node in hazard.also}
    keys = [hazard for hazard in first_row.find(scope) if covered.isdisjoint(hazard.also)]
    yield from keys
    for hazard in other_collators.find(scope):
        if not any(scope.inside(hazard.node, loop) for each in keys for loop in each.also):
            yield hazard


RULE = Rule(
    code="BP202",
    name="keys-from-one-row",
    summary="a collator that takes its keys from one row, or appends only the keys that each row has",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

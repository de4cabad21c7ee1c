"""BP202: a collator that takes its keys from one row, or appends only the keys that each row has."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard, Rule
from . import examples, first_row, short_columns


def find(scope: Scope) -> Iterator[Hazard]:
    columns = list(short_columns.find(scope))
    yield from columns
    # Columns that are opened from the first row and then appended to are one fault, not two.
    covered = {node for hazard in columns for node in hazard.also}
    yield from (hazard for hazard in first_row.find(scope) if covered.isdisjoint(hazard.also))


RULE = Rule(
    code="BP202",
    name="keys-from-one-row",
    summary="a collator that takes its keys from one row, or appends only the keys that each row has",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

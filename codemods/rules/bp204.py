"""BP204: a field that a run computes, and that goes wrong if only some rows have it."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.scope import Scope
from ..findings import Hazard
from .bp201.hazards import hazards
from .bp202.hazards import short
from .rule import Example, Rule

EXPLANATION = """\
These are the faults of BP201 and BP202 in a field that the run computes, such as log-probs, masks or
advantages, or in a merge of whatever tensors the parts have. A run's settings mostly give these to all rows
or to none, so this rule is off unless you select it. Do so if one run mixes environments or agents.

The finding stays with BP201 or BP202 if:

- the code asks whether `any` row has the value, and so expects some to lack it;
- the batch is a `DataProto` or `TensorDict`, which meets other workers', or its producer is declared;
- a row adds many entries, so that no count of rows shows the shift.

`# noqa: BP201`, `# noqa: BP202` and their baseline entries cover this rule too.
"""

FAILING = (
    Example(
        "a column that skips rows",
        """
        def collate(rows):
            tokens = [row.tokens for row in rows]
            values = [row.value for row in rows if row.value is not None]
            return Batch(tokens=tokens, values=values)
        """,
        """
        def collate(rows):
            tokens = [row.tokens for row in rows]
            values = [row.value for row in rows]
            return Batch(tokens=tokens, values=values)
        """,
    ),
    Example(
        "a field that one row can take from all",
        """
        def collate(rows):
            batch = {"tokens": [row.tokens for row in rows]}
            if all(row.mask is not None for row in rows):
                batch["masks"] = [row.mask[:512] for row in rows]
            return batch
        """,
    ),
)

PASSING = (
    Example(
        "mixed rows are refused",
        """
        def collate(rows):
            assert all(row.value is None for row in rows) or all(row.value is not None for row in rows)
            values = [row.value for row in rows if row.value is not None]
            return Batch(tokens=[row.tokens for row in rows], values=values)
        """,
    ),
)


def find(scope: Scope) -> Iterator[Hazard]:
    yield from hazards(scope, "BP204")
    yield from short(scope, "BP204")


RULE = Rule(
    code="BP204",
    name="rows-assumed-alike",
    summary="a field that a run computes, and that goes wrong if only some rows have it",
    explanation=EXPLANATION,
    find=find,
    failing=FAILING,
    passing=PASSING,
    default=False,
    formerly=("BP201", "BP202"),
)

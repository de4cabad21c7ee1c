"""BP101: a write to `_ragged_idx`."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples
from .writes import TAG, writes


def find(scope: Scope) -> Iterator[Hazard]:
    if not scope.module.mentions(TAG):
        return
    from .fixes import fold, repack  # few files get this far

    for write in writes(scope):
        message = (
            f"writing `{TAG}` changes the tag but not the values, so a tensor that was built on another axis "
            "comes apart into wrong rows"
        )
        if fix := fold(scope, write):
            advice = (
                "pass the axis to the constructor as `jagged_dim`, with `max_seqlen` so that padding is whole"
            )
        else:
            fix = repack(scope, write)
            advice = (
                "replace the tensor by `ragged.repack(tensor, dim=...)`, which moves the values if it must"
            )
        yield Hazard(write.node, message, advice, fix)


RULE = Rule(
    code="BP101",
    name="ragged-idx-write",
    summary="a write to `_ragged_idx`",
    explanation=examples.EXPLANATION,
    find=find,
    failing=examples.FAILING,
    passing=examples.PASSING,
)

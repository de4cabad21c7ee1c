"""BP101: a write to `_ragged_idx`."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.scope import Scope
from ...findings import Hazard
from ..rule import Rule
from . import examples
from .fixes import fold, repack
from .writes import TAG, writes


def find(scope: Scope) -> Iterator[Hazard]:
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
            name = scope.module.code(write.tensor)
            advice = f"use `ragged.repack({name}, dim=..., row_shape=...)`, which moves the values too"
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

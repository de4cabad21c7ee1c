"""Schema: the contract of an argument whose container carries no annotations."""

from __future__ import annotations

import dataclasses

from ..batch.rules import Rules
from ..hints.records import SchemaHint


@dataclasses.dataclass(frozen=True, eq=False)
class Schema(SchemaHint):
    """Holds a TensorDict, DataProto or dict to the annotated class `cls`, and to what `fields` declares."""

    def __post_init__(self) -> None:
        Rules(self.cls, self.fields)  # a mistake in either is reported where it is written

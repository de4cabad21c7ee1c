"""Schema: the contract of an argument whose container carries no annotations."""

from __future__ import annotations

import dataclasses

from ..batch.rules import FieldMarkers, Rules


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """Holds a TensorDict, DataProto or dict to the annotated class `cls`, and to the markers in `fields`."""

    cls: type | None = None
    fields: FieldMarkers | None = None

    def __post_init__(self) -> None:
        Rules(self.cls, self.fields)  # a mistake in either is reported where it is written

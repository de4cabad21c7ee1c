"""One field across all shards. A single batch is the case of one shard."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ..errors import ContractError
from ..values import leading_size, show
from .traits import Outline, Traits, compare_traits

if TYPE_CHECKING:
    from ..batch.node import Node
    from ..batch.plan import Plan, Selection
    from ..hints.records import Declared
    from .fill import Fill
    from .marker import Marker

Pending = Callable[[], Any]
"""A value of the result, which can be read once the plan has run."""


@dataclasses.dataclass(slots=True)
class Field:
    """Where a column sits, and its value in each shard: None where the shard lacks it."""

    parent: Node
    key: Hashable
    path: str
    values: list[Any]
    fill: Fill | None = None
    declared: Declared | None = None


class Column:
    """A per-row field. The tree calls `counts`, `settle`, `check`, `compare`, then `join` or `take`."""

    per_row = True
    sets_row_count: ClassVar[bool] = False
    rows: Sequence[int]
    live: Sequence[int]
    """The shards whose values make up the result."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.path = field.path
        self.values = field.values

    def error(self, problem: str, shard: int | None, **details: Any) -> ContractError:
        return ContractError(problem, path=self.path, shard=shard, **details)

    @property
    def may_be_absent(self) -> bool:
        # A class that joins itself would never see the fill.
        return self.field.fill is not None and not self.field.parent.joins_itself

    def counts(self) -> list[int | None]:
        """The row count that each shard's value claims. An empty list claims none: it may mean absent."""
        counts = [leading_size(value) for value in self.values]
        for shard, (value, count) in enumerate(zip(self.values, counts, strict=True)):
            if count is None and value is not None:
                raise self.error(
                    "has no rows, but is declared or found per-row",
                    shard,
                    expected="a tensor, array or list with one entry per row",
                    found=show(value),
                    fix="emit one entry per row in every shard, or mark the field Shared()",
                )
        return [
            None if is_empty_list(value) else count for value, count in zip(self.values, counts, strict=True)
        ]

    def settle(self, rows: Sequence[int]) -> None:
        """Learn each shard's row count. Zero-row shards matter only if all are such, to keep the schema."""
        self.rows = rows
        if any(rows):
            values = enumerate(self.values)
            self.live = [
                s for s, value in values if rows[s] and value is not None and not is_empty_list(value)
            ]
        else:
            self.live = [shard for shard, value in enumerate(self.values) if value is not None][:1]

    def device_offsets(self) -> list[torch.Tensor]:
        """The integer tensors that `check` will read, so that one transfer can bring them all."""
        return []

    def check(self, shard: int) -> None:
        """Raise if one shard's value is unsound in itself."""

    def array(self, shard: int) -> tuple[Any, Sequence[Any]] | None:
        """The dtype and shape that an annotation is held against, or None if the value has none."""
        value = self.values[shard]
        shape = getattr(value, "shape", None)
        return None if shape is None else (value.dtype, shape)

    def traits(self, shard: int) -> Traits:
        """What must be the same in every shard."""
        raise NotImplementedError

    def compare(self) -> None:
        """Raise if the shards cannot be joined."""
        self.check_presence()
        compare_traits(self.path, ((shard, self.traits(shard)) for shard in self.live))
        if self.live and (lacking := self.lacking()):
            assert self.field.fill is not None
            for shard in lacking:
                self.values[shard] = self.filled(shard, self.field.fill)
            self.live = sorted([*self.live, *lacking])
            for shard in lacking:
                self.check(shard)

    def lacking(self) -> list[int]:
        if len(self.live) == len(self.rows):
            return []
        live = set(self.live)
        return [shard for shard, count in enumerate(self.rows) if count and shard not in live]

    def check_presence(self) -> None:
        if self.live and not self.may_be_absent and (lacking := self.lacking()):
            raise absence_error(self.path, self.live[0], self.values[self.live[0]], lacking[0], self.rows)

    def filled(self, shard: int, fill: Fill) -> Any:
        """The value for a shard that lacks the field."""
        return fill.like(self.values[self.live[0]], self.rows[shard], self.path, shard)

    def absent(self, rows: int) -> Any:
        """The result where no shard has the field."""
        if self.field.fill and self.field.fill.makes_cells(self.field.declared):
            return self.field.fill.cells(rows)
        return next((copy.copy(value) for value in self.values if is_empty_list(value)), None)

    def join(self, plan: Plan) -> Pending:
        """All live shards' rows, in order."""
        raise NotImplementedError

    def take(self, selection: Selection, plan: Plan) -> Pending:
        """Some rows of the one shard."""
        raise NotImplementedError

    def describe(self) -> tuple[Any, Marker | None]:
        """What stands for the one shard's value in a Signature, and the marker to read that with."""
        return Outline(show(self.values[0]), self.traits(0), self.per_row, self.may_be_absent), None


def is_empty_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not value


def absence_error(path: str, holder: int, value: Any, shard: int, rows: Sequence[int]) -> ContractError:
    return ContractError(
        f"absent in shard {shard}, which has {rows[shard]} rows, but present in shard {holder}",
        path=path,
        shard=shard,
        expected=value.text if isinstance(value, Outline) else show(value),
        found="a missing key, None or an empty list",
        fix="emit it in every shard (a per-row list may hold None), or opt in with Fill(value)",
    )

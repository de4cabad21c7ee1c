"""Outlined: a field of a Signature, which has the traits of its data but no rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from ..base.errors import ContractError
from ..markers import Marker
from .column import Column, Field, Shards
from .traits import Outline, Traits


def holds_no_rows(*args: Any, **kwargs: Any) -> NoReturn:
    raise ContractError("a Signature holds no rows: only check_shards accepts one", "argument")


class Outlined(Marker):
    pass


class OutlinedColumn(Column):
    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.is_counted = False

    def _outlines(self, at: Shards) -> list[Outline]:
        return [value for value in at.values[self.index] if isinstance(value, Outline)]

    def may_be_absent(self, at: Shards) -> bool:
        return all(outline.may_be_absent for outline in self._outlines(at))

    def settle(self, at: Shards) -> Sequence[int]:
        return super().settle(at) if self._outlines(at)[0].per_row else self.present(at)

    def traits(self, at: Shards, shard: int) -> Traits:
        value = at.values[self.index][shard]
        return value.traits if isinstance(value, Outline) else {"kind": "a shared value or row ids"}

    join = take = holds_no_rows

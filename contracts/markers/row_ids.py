"""RowIds: a string that names each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ContractError
from ..values import object_array, show
from .column import Column, Field, Pending
from .marker import Marker
from .rows import RowsColumn

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection


class RowIds(Marker):
    """Non-blank strings, one per row, none repeated in a batch or across its shards."""

    def column(self, field: Field) -> Column:
        return RowIdsColumn(field)


def are_row_ids(ids: Sequence[Any]) -> bool:
    try:
        return all(map(str.strip, ids)) and len(set(ids)) == len(ids)
    except TypeError:
        return False


class RowIdsColumn(RowsColumn):
    sets_row_count = True

    def ids(self, shard: int) -> Sequence[Any]:
        value = self.values[shard]
        if not isinstance(value, (list, tuple, np.ndarray)):
            raise self.error(
                "row ids must be strings", shard, expected="a list of strings", found=show(value)
            )
        ids: Sequence[Any] = value.tolist() if isinstance(value, np.ndarray) else value
        return ids

    def check(self, shard: int) -> None:
        if not are_row_ids(self.ids(shard)):
            self._find_fault([shard])

    def compare(self) -> None:
        super().compare()
        if len({row_id for shard in self.live for row_id in self.ids(shard)}) < sum(self.rows):
            self._find_fault(self.live)

    def _find_fault(self, shards: Sequence[int]) -> None:
        seen: dict[str, tuple[int, int]] = {}
        for shard in shards:
            for row, row_id in enumerate(self.ids(shard)):
                if not isinstance(row_id, str):
                    problem = "is not a string"
                elif not row_id.strip():
                    problem = "is blank"
                elif row_id in seen and not self.field.parent.rules.ids_may_repeat:
                    earlier_shard, earlier_row = seen[row_id]
                    problem = f"repeats row {earlier_row}"
                    problem += "" if earlier_shard == shard else f" of shard {earlier_shard}"
                else:
                    seen[row_id] = (shard, row)
                    continue
                raise ContractError(
                    f"row id {row_id!r} {problem}"
                    if isinstance(row_id, str)
                    else f"row id {show(row_id)} {problem}",
                    path=f"{self.path}[{row}]",
                    shard=shard,
                    expected="a non-blank string that no other row has",
                    found=show(row_id),
                )

    def take(self, selection: Selection, plan: Plan) -> Pending:
        if not selection.repeats:
            return super().take(selection, plan)
        value = self.values[0]
        ids = with_fresh_repeats(self.ids(0), selection.indices.tolist())
        if isinstance(value, np.ndarray):
            return lambda: object_array(ids) if value.dtype == object else np.array(ids)
        return lambda: type(value)(ids)

    def describe(self) -> tuple[Any, Marker | None]:
        value = self.values[0]
        return (value.copy() if isinstance(value, np.ndarray) else list(value)), RowIds()


def with_fresh_repeats(ids: Sequence[str], indices: Sequence[int]) -> list[str]:
    """The ids at `indices`. A repeat of `a` becomes `a#1`, `a#2`, ..., skipping any that `ids` holds."""
    taken = set(ids)
    repeats: dict[int, int] = {}
    result = []
    for index in indices:
        row_id = ids[index]
        if index in repeats:
            while row_id in taken:
                repeats[index] += 1
                row_id = f"{ids[index]}#{repeats[index]}"
            taken.add(row_id)
        else:
            repeats[index] = 0
        result.append(row_id)
    return result

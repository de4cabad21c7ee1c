"""RowIds: a string that names each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...triton_kernels.copies import Ints
from ..base.errors import ContractError, Sentence
from ..base.plan import Output, Plan
from ..base.selections import Picks, Selection
from ..markers import Marker, RowIds
from ..values import object_array, show
from .column import Column, Shards, Store
from .rows import RowsColumn
from .stores import CellStore


def are_row_ids(ids: Sequence[Any]) -> bool:
    try:
        return all(map(str.strip, ids)) and len(set(ids)) == len(ids)
    except TypeError:
        return False


class RowIdsColumn(RowsColumn):
    sets_row_count = is_checked = True

    def ids(self, at: Shards, shard: int) -> Sequence[Any]:
        value = at.values[self.index][shard]
        if not isinstance(value, (list, tuple, np.ndarray)):
            expected = "a list of strings"
            raise self.error("row ids must be strings", "ids", shard, expected=expected, found=show(value))
        ids: Sequence[Any] = value.tolist() if isinstance(value, np.ndarray) else value
        return ids

    def check(self, at: Shards, shard: int) -> None:
        if not are_row_ids(self.ids(at, shard)):
            self._find_fault(at, [shard])

    def compare(self, at: Shards) -> None:
        super().compare(at)
        live = at.live[self.index]
        if len(set().union(*(self.ids(at, shard) for shard in live))) < sum(at.rows):
            self._find_fault(at, live)

    def _find_fault(self, at: Shards, shards: Sequence[int]) -> None:
        seen: dict[str, tuple[int, int]] = {}
        for shard in shards:
            for row, row_id in enumerate(self.ids(at, shard)):
                earlier, earlier_row = shard, None
                if not isinstance(row_id, str):
                    fault = "is not a string"
                elif not row_id.strip():
                    fault = "is blank"
                elif row_id in seen and not at.rules.ids_may_repeat:
                    earlier, earlier_row = seen[row_id]
                    fault = "repeats row {row}" if earlier == shard else "repeats row {row} of {0}"
                else:
                    seen[row_id] = (shard, row)
                    continue
                facts = {"id": repr(row_id) if isinstance(row_id, str) else show(row_id), "row": earlier_row}
                raise ContractError(
                    Sentence("row id {id} " + fault, () if earlier == shard else (earlier,), facts),
                    "ids",
                    path=f"{self.path}[{row}]",
                    shard=shard,
                    row=row,
                    expected="a non-blank string that no other row has",
                    found=show(row_id),
                )

    def amends(self, at: Shards, selection: Selection, part: int) -> bool:
        return selection.repeats

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        if not selection.repeats:
            return super().take(at, selection, plan)
        value = at.values[self.index][0]
        ids = _with_fresh_repeats(self.ids(at, 0), selection.positions()[0].tolist())
        if isinstance(value, np.ndarray):
            return [object_array(ids) if value.dtype == object else np.array(ids, value.dtype.kind)]
        return [type(value)(ids)]

    def store(self, at: Shards, capacity: int) -> Store:
        return _IdStore(self, at, capacity)

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        value = at.values[self.index][0]
        return (value.copy() if isinstance(value, np.ndarray) else list(value)), RowIds()


class _IdStore(CellStore):
    kind = "ids"

    def __init__(self, column: Column, at: Shards, capacity: int) -> None:
        super().__init__(column, at, capacity)
        self.slots: dict[str, int] = {}

    def cut(self, at: Shards, column: Any, slots: Ints) -> Any:
        ids, overwritten, seen = column.ids(at, 0), set(slots.tolist()), set()
        for row, row_id in enumerate(ids):
            if row_id in seen or (row_id in self.slots and self.slots[row_id] not in overwritten):
                holder = "an earlier row of the batch" if row_id in seen else f"slot {self.slots[row_id]}"
                raise ContractError(
                    f"row id {row_id!r} repeats that of {holder}",
                    "ids",
                    path=f"{column.path}[{row}]",
                    row=row,
                    expected="an id that no other row in the buffer has",
                    found=row_id,
                    fix="put the step or the episode in the id",
                )
            seen.add(row_id)
        return object_array(ids)

    def put(self, slots: slice, rows: Any) -> None:
        positions = range(len(self.ring))[slots]
        for slot, row_id in zip(positions, self.ring[slots], strict=True):
            # A batch that wraps around the ring may already have brought this id back, in another slot.
            if self.slots.get(row_id) == slot:
                del self.slots[row_id]
        self.slots.update(zip(rows, positions, strict=True))
        super().put(slots, rows)

    def get(self, picks: Picks, plan: Plan) -> Output:
        slots, positions = np.unique(picks.indices, return_inverse=True)
        ids = _with_fresh_repeats(self.ring[slots].tolist(), positions.tolist())
        return [self.like_input(object_array(ids))]


def _with_fresh_repeats(ids: Sequence[str], indices: Sequence[int]) -> list[str]:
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

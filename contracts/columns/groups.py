"""Groups: a field of ids, whose groups stay whole when rows are taken."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints, upload
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..judging.groups import group_fault
from ..markers import Groups
from ..values import object_array, show
from .column import Shards
from .rows import RowsColumn

_LIFT = "for micro-batches, give this field Rows() in `fields`"


class GroupsColumn(RowsColumn):
    """In a batch that was judged only as a part of one, it is like any other column."""

    def rules(self) -> list[Groups]:
        return [rule for rule in self.field.rules if isinstance(rule, Groups)]

    def ids(self, at: Shards) -> Sequence[Hashable]:
        ids: Sequence[Hashable] = at.tallies.get((self.path, self.rules()[0]), {}).get(0, ())
        return ids

    def labels(self, at: Shards) -> Ints:
        """For each row, the number of its group."""
        if (labels := at.notes.get(self)) is None:
            numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
            labels = at.notes[self] = np.array(list(map(numbers.__getitem__, self.ids(at))), dtype=np.int64)
        return labels

    def joins(self, at: Shards) -> Ints:
        """For each row, whether a group has rows both before it and from it on."""
        labels = self.labels(at)
        rows = np.arange(len(labels))
        last = np.zeros(len(labels), dtype=np.int64)
        last[labels] = rows
        return np.concatenate([[0], np.maximum.accumulate(last[labels])[:-1] >= rows[1:]])

    def amends(self, at: Shards, selection: Selection, part: int) -> bool:
        return bool(self.ids(at))

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        if not self.ids(at):
            return super().take(at, selection, plan)
        taken = [self._whole_groups(at, positions) for positions in selection.positions()]
        if not selection.repeats:
            return super().take(at, selection, plan)
        return [self._like(at.values[self.index][0], self._fresh(at, taken[0]))]

    def _whole_groups(self, at: Shards, positions: Ints) -> list[tuple[Hashable, int]]:
        """Each taken row's id, and how often that row was taken before. Raises if a group comes apart."""
        ids, labels = self.ids(at), self.labels(at)
        times = np.bincount(positions, minlength=len(labels))
        most = np.zeros(len(labels), dtype=np.int64)
        np.maximum.at(most, labels, times)
        if (is_short := times < most[labels]).any():
            row = int(is_short.argmax())
            how = "taken less often than" if times[row] else "parted from"
            problem = f"row {row} would be {how} the rest of its group, {show(ids[row])}"
            raise self.error(problem, "ids", None, row=row, expected="whole groups", fix=_LIFT)
        counters: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        taken = [(ids[row], next(counters[row])) for row in positions.tolist()]
        if any(rule.adjacent for rule in self.rules()) and (fault := group_fault(taken, Groups())):
            row = int(positions[fault[0]])
            problem = f"row {row} would not be beside the rest of its group, {show(ids[row])}"
            fix = "declare Groups(adjacent=False), or " + _LIFT
            raise self.error(problem, "ids", None, row=row, expected=fault[2], fix=fix)
        return taken

    def _fresh(self, at: Shards, taken: list[tuple[Any, int]]) -> list[Any]:
        """A repeat of the group `a` becomes `a#1`, and that of a number one more than the greatest."""
        ids: Sequence[Any] = self.ids(at)
        used, fresh = set(ids), {}
        are_strings = all(isinstance(each, str) for each in used)
        if not (are_strings or all(type(each) in (int, float) for each in used)):
            problem = "a repeated group needs a fresh id, which can be made only for strings and numbers"
            raise self.error(problem, "ids", None, found=show(ids[0]), fix="give the groups a field of ids")
        numbers = None if are_strings else itertools.count(max(used) + 1)
        for each, repeat in dict.fromkeys(pair for pair in taken if pair[1]):
            names = numbers or (f"{each}#{n}" for n in itertools.count(repeat))
            fresh[each, repeat] = name = next(iter(names))
            while name in used and not numbers:
                fresh[each, repeat] = name = next(iter(names))
            if name in used:  # a float too large to count on from
                raise self._no_room(name)
            used.add(name)
        return [fresh.get(pair, pair[0]) for pair in taken]

    def _like(self, model: Any, ids: list[Any]) -> Any:
        if isinstance(model, (list, tuple)):
            return tuple(ids) if isinstance(model, tuple) else ids
        if isinstance(model, np.ndarray) and model.dtype.kind in "OU":
            return object_array(ids) if model.dtype == object else np.array(ids)
        array = np.array(ids)
        if array.dtype == object:
            raise self._no_room(max(ids))
        if isinstance(model, np.ndarray):
            result: Any = array.astype(model.dtype)
        else:
            result = torch.from_numpy(array).to(model.dtype)
        if result.tolist() != ids:
            raise self._no_room(max(ids))
        return result if isinstance(model, np.ndarray) else upload(array, model.device).to(model.dtype)

    def _no_room(self, fresh: float) -> Exception:
        problem = f"a repeated group needs a fresh id, but the field's dtype cannot hold {fresh}"
        return self.error(problem, "ids", None, fix="use int64 or string ids")

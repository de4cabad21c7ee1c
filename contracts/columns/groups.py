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
from ..markers import Groups
from ..values import object_array, show
from .column import Column, Shards

_LIFT = "for micro-batches, give this field Rows() in `fields`"


def with_groups(column: type[Column]) -> type[Column]:
    """The column that lies as `column` does, and keeps its groups whole."""
    return type(f"Grouped{column.__name__}", (GroupsColumn, column), {})


class GroupsColumn(Column):
    """Goes before a layout's column. In a batch that was judged only as a part of one, it does nothing."""

    def rules(self) -> list[Groups]:
        return [rule for rule in self.field.rules if isinstance(rule, Groups)]

    def ids(self, at: Shards) -> Sequence[Hashable]:
        # Of the rules on the options of a union, only that of the value's own has a tally.
        tallies = [at.tallies.get((self.path, rule), {}) for rule in self.rules()]
        return next((tally[0] for tally in tallies if 0 in tally), ())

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
        return bool(self.ids(at)) or super().amends(at, selection, part)

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        if not self.ids(at):
            return super().take(at, selection, plan)
        if selection.spans:
            is_joined = np.append(self.joins(at), 0)
            for start, stop in selection.spans:
                if start < stop and (is_joined[start] or is_joined[stop]):
                    self._require_whole(at, np.arange(start, stop))
            return super().take(at, selection, plan)
        [positions] = selection.positions()
        self._require_whole(at, positions)
        # For each taken row, how often it was taken before.
        order = np.argsort(positions, kind="stable")
        repeats = np.empty_like(order)
        repeats[order] = np.arange(len(order)) - np.searchsorted(positions[order], positions[order])
        if any(rule.adjacent and (self.path, rule) in at.tallies for rule in self.rules()):
            self._require_adjacent(at, positions, repeats)
        if not selection.repeats:
            return super().take(at, selection, plan)
        return [self._like(at.values[self.index][0], self._with_fresh_ids(at, positions, repeats))]

    def _require_whole(self, at: Shards, positions: Ints) -> None:
        labels = self.labels(at)
        times = np.bincount(positions, minlength=len(labels))
        most = np.zeros(len(labels), dtype=np.int64)
        np.maximum.at(most, labels, times)
        if (is_short := times < most[labels]).any():
            row = int(is_short.argmax())
            how = "taken less often than" if times[row] else "parted from"
            problem = f"row {row} would be {how} the rest of its group, {show(self.ids(at)[row])}"
            raise self.error(problem, "ids", None, row=row, expected="whole groups", fix=_LIFT)

    def _require_adjacent(self, at: Shards, positions: Ints, repeats: Ints) -> None:
        labels = self.labels(at)
        groups = labels[positions] + repeats * len(labels)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        if len(again := np.delete(starts, np.unique(groups[starts], return_index=True)[1])):
            row = int(positions[again[0]])
            problem = f"row {row} would not be beside the rest of its group, {show(self.ids(at)[row])}"
            fix = "declare Groups(adjacent=False), or " + _LIFT
            raise self.error(problem, "ids", None, row=row, expected="its rows side by side", fix=fix)

    def _with_fresh_ids(self, at: Shards, positions: Ints, repeats: Ints) -> list[Any]:
        """A repeat of the group `a` becomes `a#1`, and that of a number one more than the greatest."""
        ids: Sequence[Any] = self.ids(at)
        used, taken = set(ids), list(map(ids.__getitem__, positions.tolist()))
        are_strings = all(isinstance(each, str) for each in used)
        if not (are_strings or {int, float}.issuperset(map(type, used))):
            problem = "a repeated group needs a fresh id, which can be made only for strings and numbers"
            raise self.error(problem, "ids", None, found=show(ids[0]), fix="give the groups a field of ids")
        greatest = None if are_strings else max(used)
        fresh: dict[tuple[Any, int], Any] = {}
        suffixes: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
        for row in np.flatnonzero(repeats).tolist():
            if (key := (taken[row], int(repeats[row]))) not in fresh:
                if greatest is None:
                    names = (f"{taken[row]}#{n}" for n in suffixes[taken[row]])
                    fresh[key] = next(name for name in names if name not in used)
                else:
                    fresh[key] = greatest = greatest + 1
                if fresh[key] in used:  # a float too large to count on from
                    raise self._no_room(fresh[key])
                used.add(fresh[key])
            taken[row] = fresh[key]
        return taken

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

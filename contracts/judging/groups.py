"""Groups: rows with equal ids belong together."""

from __future__ import annotations

import collections
import enum
import itertools
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import ContractError
from ..base.offsets import host_ints
from ..markers import Groups
from ..values import MAX_DEPTH, show
from ..values.digests import digest
from .claim import Claim
from .numbers import as_tensor, cells_of

_PLAIN_IDS = {str, int, bytes, bool}


class GroupsClaim(Claim):
    """Its tally is the ids. Whether they form groups shows only in the merged batch."""

    def prepare(self) -> None:
        value, role = self.subject.value, self.subject.layout.role
        is_array = (
            isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0 and not getattr(value, "is_nested", 0)
        )
        if not (self.subject.has_rows and (is_array or cells_of(value) is not None)):
            problem = f"{self.rule!r} cannot apply: it needs an id for each row"
            raise self.error(
                problem, "type", expected="a list, an array or a dense tensor", found=show(value)
            )
        if is_array and role is not None and role.row_axis:
            value = (torch if isinstance(value, Tensor) else np).moveaxis(value, role.row_axis, 0)
        self.ids = value
        if isinstance(value, Tensor):
            ids = as_tensor(value)
            # Only integers travel with the verdict, so floats go as their bits.
            self.fetched = [ids.double().view(torch.int64) if ids.is_floating_point() else ids.long()]

    def tally(self, has_a_one: bool) -> list[Hashable]:
        ids = self.ids
        if self.fetched:
            whole = np.uint64 if ids.dtype is torch.uint64 else np.int64
            ids = host_ints(self.fetched[0]).view(np.float64 if ids.is_floating_point() else whole)
        ids = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if not _PLAIN_IDS.issuperset(map(type, ids)):
            ids = list(map(_hashable, ids))
            for row in (row for row, each in enumerate(ids) if each is None or each != each):
                raise self.error(
                    f"row {row} is {ids[row]}, which is no group's id", "ids", row=row, found=str(ids[row])
                )
        return ids  # type: ignore[no-any-return]


def _hashable(cell: Any, depth: int = 0) -> Hashable:
    """Stands for a cell, such as a prompt's tokens or messages, and is the same in any process."""
    if isinstance(cell, (Tensor, np.ndarray, np.generic)):
        cell = cell.tolist()
    if cell is None or isinstance(cell, (str, bytes, int, float)):
        return cell
    if isinstance(cell, (list, tuple)) and depth < MAX_DEPTH:
        return tuple(
            cell if _PLAIN_IDS.issuperset(map(type, cell)) else [_hashable(c, depth + 1) for c in cell]
        )
    return cell if isinstance(cell, (enum.Enum, uuid.UUID)) else digest(cell)


def require_groups(path: str, rule: Groups, shards: Mapping[int | None, Sequence[Hashable]]) -> None:
    """Judge the shards' ids, laid end to end."""
    ids = list(itertools.chain.from_iterable(shards.values()))
    if (fault := _first_fault(ids, rule)) is None:
        return
    row, problem, expected, found = fault
    for shard, own in shards.items():
        if row < len(own):
            fix = "for a micro-batch, which may hold part of a group, give this field Rows() in `fields`"
            raise ContractError(
                f"row {row} {problem}",
                "ids",
                path=path,
                shard=shard,
                row=row,
                expected=expected,
                found=found,
                fix=fix if isinstance(found, int) and found < (rule.size or 0) else None,
            )
        row -= len(own)


def _first_fault(ids: Sequence[Hashable], rule: Groups) -> tuple[int, str, object, object] | None:
    """The first row that breaks the rule, what is wrong with it, and what was expected and found."""
    sizes = collections.Counter(ids)
    is_apart = rule.adjacent and len(list(itertools.groupby(ids))) > len(sizes)
    if not is_apart and (rule.size is None or set(sizes.values()) <= {rule.size}):
        return None
    seen: collections.Counter[Hashable] = collections.Counter()
    for row, each in enumerate(ids):
        if rule.adjacent and seen[each] and ids[row - 1] != each:
            problem = f"has the id {show(each)}, but is apart from the earlier rows of that group"
            return row, problem, "each group's rows side by side", show(each)
        seen[each] += 1
        if rule.size and (sizes[each] < rule.size or seen[each] > rule.size):
            rows = f"{sizes[each]} rows" if sizes[each] > 1 else "1 row"
            problem = f"has the id {show(each)}, whose group has {rows}, but must have {rule.size}"
            return row, problem, rule.size, sizes[each]
    return None

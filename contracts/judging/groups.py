"""Groups: rows with equal ids belong together."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import uuid
from collections.abc import Hashable, Mapping, Sequence
from operator import countOf, iadd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import ContractError
from ..base.offsets import host_ints
from ..markers import Groups, Padded, Rows
from ..values import MAX_DEPTH, show
from ..values.digests import SNAPSHOT_ERRORS, digest, snapshot
from .claim import Claim
from .numbers import cells_of

_PLAIN_IDS = {str, int, bytes, bool}


class GroupsClaim(Claim):
    """Its tally is the ids. Whether they form groups shows only in the merged batch."""

    def prepare(self) -> None:
        value, role = self.subject.value, self.subject.layout.role
        is_array = isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
        if not (self.subject.has_rows and (type(value) is list or is_array or cells_of(value) is not None)):
            problem = f"{self.rule!r} cannot apply: it needs an id for each row"
            raise self.error(problem, "type", expected="a list, an array or a tensor", found=show(value))
        if isinstance(value, Tensor) or not (role is None or (isinstance(role, Rows) and not role.row_axis)):
            self.read()
            ids = self.grid.values.reshape(self.grid.shape)
            # Only integers travel with the verdict, so floats go as their bits.
            bits = ids.double().view(torch.int64) if ids.is_floating_point() else ids.long()
            self.fetched = [each for each in (bits, self.grid.starts, self.grid.stops) if each is not None]

    def _fetched_ids(self) -> list[Any]:
        dtype, role = self.grid.dtype, self.subject.layout.role
        bits, *cuts = map(host_ints, self.fetched)
        ids = bits.view(
            np.float64 if dtype.is_floating_point else np.uint64 if dtype is torch.uint64 else np.int64
        )
        if cuts:
            return [ids[0, start:stop] for start, stop in zip(*cuts, strict=True)]
        if not isinstance(role, Padded):
            return (ids[:, 0] if self.grid.axis is None else ids).tolist()  # type: ignore[no-any-return]
        # Shards differ in width, so the padding is no part of an id.
        padding = torch.tensor(role.value, dtype=dtype, device="cpu").item()
        is_padding: Any = np.isnan(ids) if padding != padding else ids == padding
        step = 1 if role.side == "left" else -1
        widths = is_padding.all(tuple(range(2, ids.ndim)))[:, ::step].cumprod(1).sum(1)
        return [row[::step][width:][::step] for row, width in zip(ids, widths, strict=True)]

    def tally(self, has_a_one: bool) -> list[Hashable]:
        ids = self._fetched_ids() if self.fetched else self.subject.value
        ids = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if countOf(map(type, ids), str) < len(ids) and not _PLAIN_IDS.issuperset(map(type, ids)):
            ids = list(map(self._id_of, ids, itertools.count()))
        return ids

    def _id_of(self, cell: Any, row: int) -> Hashable:
        try:
            found = _hashable(cell)
        except SNAPSHOT_ERRORS as cause:
            problem = f"row {row} cannot be compared with other ids: {cause!r}"
            raise self.error(problem, "ids", row=row, found=show(cell), fix="use a key for it") from cause
        if found is None or found != found:
            raise self.error(
                f"row {row} is {found}, which is no group's id", "ids", row=row, found=str(found)
            )
        return found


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
    if type(cell) is dict and depth < MAX_DEPTH and _PLAIN_IDS.issuperset(map(type, cell)):
        return frozenset([(key, _hashable(item, depth + 1)) for key, item in cell.items()])
    return cell if isinstance(cell, (enum.Enum, uuid.UUID)) else digest(snapshot(cell))


def require_groups(path: str, rule: Groups, shards: Mapping[int | None, Sequence[Hashable]]) -> None:
    """Judge the shards' ids, laid end to end."""
    ids: list[Hashable] = functools.reduce(iadd, shards.values(), [])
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
    if rule.adjacent and rule.size and rule.size <= len(ids):  # every `size`-th id must start a group
        firsts = ids[:: rule.size]
        if len(set(firsts)) == len(firsts) and all(
            ids[n :: rule.size] == firsts for n in range(1, rule.size)
        ):
            return None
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

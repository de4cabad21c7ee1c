"""The batch operations. Each returns the right batch, in the container that came in, or raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..containers.tuples import Unfused
from ..eager import eager
from ..errors import ContractError
from ..rows import Indices, Parts, part_sizes, row_indices, whole_number
from ..values import show
from .assemble import join, take
from .node import Node, is_bare
from .plain import concat_plain
from .plan import Selection
from .rules import FieldMarkers, Rules
from .tree import as_shard_list, parse, parse_one

Batch = TypeVar("Batch")


@eager
def concat(
    shards: Iterable[Batch], *, schema: type | None = None, fields: FieldMarkers | None = None
) -> Batch:
    """Join shards row-wise, after checking that they agree."""
    shards = as_shard_list(shards)
    merged: Batch | None = concat_plain(shards) if schema is None and fields is None else None
    return _concat(shards, Rules(schema, fields)) if merged is None else merged


@eager
def split(
    batch: Batch, parts: Parts, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> list[Batch]:
    """Cut a batch into `parts`: a count (sizes then differ by at most 1), or a list of sizes."""
    one = _One(batch, Rules(schema, fields))
    return one.cut(part_sizes(parts, one.rows))


@eager
def select(
    batch: Batch, indices: Indices, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> Batch:
    """The rows at `indices`, a slice or a bool mask. A repeated row gets a fresh id."""
    one = _One(batch, Rules(schema, fields))
    is_range = isinstance(indices, slice) and indices.step in (None, 1)
    result: Batch = one.take([Selection(row_indices(indices, one.rows), is_range)])[0]
    return result


@eager
def pad_to_multiple(
    batch: Batch, n: int, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> tuple[Batch, torch.Tensor]:
    """Repeat the first rows, under fresh ids, up to a multiple of `n`. Also returns which are real."""
    n = _positive("n", n)
    one = _One(batch, Rules(schema, fields))
    positions = np.arange(one.rows + -one.rows % n)
    selection = Selection(positions % max(one.rows, 1), is_range=len(positions) == one.rows)
    return one.take([selection])[0], torch.from_numpy(positions < one.rows)


@eager
def unfuse(
    batch: Batch, copies: int = 2, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> tuple[Batch, ...]:
    """Turn `[cond; uncond]` into `(cond, uncond)`, a tuple whose items move together in a batch."""
    copies = _positive("copies", copies)
    one = _One(batch, Rules(schema, fields, ids_may_repeat=True))
    if one.rows % copies:
        problem = f"{one.rows} rows are not {copies} copies of a batch"
        raise ContractError(problem, expected=f"a multiple of {copies}", found=one.rows)
    parts = one.cut([one.rows // copies] * copies)
    for part in parts:
        _One(part, Rules(schema, fields))  # ids may repeat between the copies, but not inside one
    return Unfused(parts)


@eager
def fuse(parts: Iterable[Batch], *, schema: type | None = None, fields: FieldMarkers | None = None) -> Batch:
    """Undo `unfuse`: join parts that have the same number of rows."""
    parts = as_shard_list(parts)
    rows = [_One(part, Rules(schema, fields), shard).rows for shard, part in enumerate(parts)]
    for shard, count in enumerate(rows):
        if count != rows[0]:
            problem = f"part {shard} has {count} rows, but part 0 has {rows[0]}"
            raise ContractError(problem, shard=shard, expected=rows[0], found=count)
    fused: Batch = _concat(parts, Rules(schema, fields, ids_may_repeat=True))
    return fused


def _concat(shards: Sequence[Batch], rules: Rules) -> Batch:
    result = join(parse(shards, rules))
    merged: Batch = result[""] if is_bare(shards[0]) else result
    return merged


class _One:
    """A single checked batch to take rows from."""

    def __init__(self, batch: Any, rules: Rules, shard: int | None = None) -> None:
        self.is_bare = is_bare(batch)
        self.root: Node = parse_one(batch, rules, shard)
        self.rows = self.root.rows[0]

    def take(self, selections: Sequence[Selection]) -> list[Any]:
        results = take(self.root, selections)
        return [result[""] for result in results] if self.is_bare else results

    def cut(self, sizes: Sequence[int]) -> list[Any]:
        ranges = np.split(np.arange(self.rows), np.cumsum(sizes[:-1], dtype=np.int64))
        return self.take(
            [Selection(rows, True, keeps_totals=index == 0) for index, rows in enumerate(ranges)]
        )


def _positive(name: str, value: int) -> int:
    try:
        if (number := whole_number(value)) >= 1:
            return number
    except TypeError:
        pass
    raise ContractError(
        f"{name} must be a whole number of 1 or more", expected="1 or more", found=show(value)
    )

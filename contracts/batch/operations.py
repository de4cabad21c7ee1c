"""The batch operations. Each returns the right batch, in the container that came in, or raises."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch

from ..base.eager import eager
from ..base.errors import ContractError
from ..base.rows import Indices, Parts, part_sizes, row_indices, whole_number
from ..base.selections import Picks, Ranges, Selection
from ..containers.tuples import Unfused
from ..values import show
from .assemble import take
from .claims import judge_additions
from .cuts import padding_rows, sizes_between_groups
from .node import Node, open_root
from .rules import FieldMarkers, Rules
from .tree import Judge, as_shard_list, check_and_join, parse_one

Batch = TypeVar("Batch")


@eager
def concat(
    shards: Iterable[Batch], *, schema: type | None = None, fields: FieldMarkers | None = None
) -> Batch:
    """Join shards row-wise, after checking that they agree."""
    return _concat(as_shard_list(shards), Rules(schema, fields))


@eager
def split(
    batch: Batch,
    parts: Parts,
    *,
    copy: bool = True,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
) -> list[Batch]:
    """Cut a batch into `parts`: a count (sizes then differ by at most 1), or a list of sizes.

    With `copy=False`, the parts' tensors and arrays are views of the batch's. A batch with Groups is cut
    between them, as evenly as they allow.
    """
    root = _parse_to_take(batch, Rules(schema, fields))
    sizes = part_sizes(parts, root.rows[0])
    if root.tallies and not np.ndim(parts):
        sizes = sizes_between_groups(root, len(sizes))
    return _take(batch, root, Ranges(sizes, copy=copy))


@eager
def select(
    batch: Batch, indices: Indices, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> Batch:
    """The rows at `indices`, a slice or a bool mask. A repeated row or group gets a fresh id."""
    root = _parse_to_take(batch, Rules(schema, fields))
    chosen = row_indices(indices, root.rows[0])
    if isinstance(indices, slice) and indices.step in (None, 1):
        return _take(batch, root, Ranges([len(chosen)], int(chosen[:1].sum())))[0]
    return _take(batch, root, Picks(chosen, root.rows[0]))[0]


@eager
def pad_to_multiple(
    batch: Batch, n: int, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> tuple[Batch, torch.Tensor]:
    """Repeat rows, or whole groups, under fresh ids up to a multiple of `n`. Also returns which are real."""
    n = _positive("n", n)
    root = _parse_to_take(batch, Rules(schema, fields))
    rows = root.rows[0]
    positions = np.concatenate([np.arange(rows), padding_rows(root, n)])
    selection = Picks(positions, rows) if rows % n else Ranges([rows])
    return _take(batch, root, selection)[0], torch.from_numpy(np.arange(len(positions)) < rows)


@eager
def unfuse(
    batch: Batch, copies: int = 2, *, schema: type | None = None, fields: FieldMarkers | None = None
) -> tuple[Batch, ...]:
    """Turn `[cond; uncond]` into `(cond, uncond)`, a tuple whose items move together in a batch."""
    copies = _positive("copies", copies)
    root = _parse_to_take(batch, Rules(schema, fields, ids_may_repeat=True), "part")
    if (rows := root.rows[0]) % copies:
        problem = f"{rows} rows are not {copies} copies of a batch"
        raise ContractError(problem, "rows", expected=f"a multiple of {copies}", found=rows)
    parts = _take(batch, root, Ranges([rows // copies] * copies))
    for part in parts:
        parse_one(part, Rules(schema, fields))  # ids may repeat between the copies, but not inside one
    return Unfused(parts)


@eager
def fuse(parts: Iterable[Batch], *, schema: type | None = None, fields: FieldMarkers | None = None) -> Batch:
    """Undo `unfuse`: join parts that have the same number of rows."""
    parts = as_shard_list(parts)
    rows = [parse_one(part, Rules(schema, fields), shard).rows[0] for shard, part in enumerate(parts)]
    for shard, count in enumerate(rows):
        if count != rows[0]:
            problem = f"part {shard} has {count} rows, but part 0 has {rows[0]}"
            raise ContractError(problem, "rows", shard=shard, expected=rows[0], found=count)
    return _concat(parts, Rules(schema, fields, ids_may_repeat=True), "nothing")


def _concat(shards: list[Batch], rules: Rules, judge: Judge = "batch") -> Batch:
    root = open_root(shards, rules)
    result = check_and_join(root, judge=judge)
    if root.has_rules():
        judge_additions(root, result, is_whole=judge == "batch")
    merged: Batch = result if root.batches is shards else result[""]
    return merged


def _parse_to_take(batch: object, rules: Rules, judge: Judge = "batch") -> Node:
    rules.takes_rows = True
    return parse_one(batch, rules, judge=judge)


def _take(batch: Batch, root: Node, selection: Selection) -> list[Batch]:
    parts = take(root, selection)
    return parts if root.first is batch else [part[""] for part in parts]


def _positive(name: str, value: int) -> int:
    try:
        if (number := whole_number(value)) >= 1:
            return number
    except TypeError:
        pass
    raise ContractError(
        f"{name} must be a whole number of 1 or more", "argument", expected="1 or more", found=show(value)
    )

"""Repeat each row of a batch, as a trainer does with its prompts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from ..base.eager import eager
from ..base.errors import ContractError, faults_of
from ..columns.repeats import Repeats, UncopyableError
from ..judging.docket import Tallies
from ..judging.groups import require_groups
from ..markers import Groups
from ..values import show
from .assemble import take
from .node import Node
from .operations import _positive
from .rules import FieldMarkers, Rules
from .tree import parse_one, require_whole

Batch = TypeVar("Batch")


@eager
def repeat(
    batch: Batch,
    n: int,
    *,
    interleave: bool = True,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
) -> Batch:
    """Each row `n` times: `aabb`, or `abab` without `interleave`. No two rows share a mutable cell.

    Row ids stay unique, since the repeats of `a` become `a#1`, `a#2` and so on. The ids of Groups are kept,
    so that the repeats form the groups. Groups that have their size already are repeated under fresh ids.
    """
    n = _positive("n", n)
    rules = Rules(schema, fields)
    rules.takes_rows = True
    root = parse_one(batch, rules, judge="part")
    forming = _set_aside_forming_groups(root, root.own_tallies) if root.own_tallies else {}
    rows = root.rows[0]
    positions = np.arange(rows)[None].repeat(n, axis=1 if interleave else 0).ravel()
    try:
        [result] = take(root, Repeats(positions, rows, n))
    except UncopyableError as error:
        raise _uncopyable(root, error) from error.__cause__
    for (path, rule), ids in forming.items():
        _require_groups(path, rule, list(map(ids.__getitem__, positions.tolist())), n, interleave)
    repeated: Batch = result if root.first is batch else result[""]
    return repeated


def _set_aside_forming_groups(root: Node, tallies: Tallies) -> dict[tuple[str, Groups], Sequence[Hashable]]:
    """The ids whose groups the repeats must make. All else is judged as it is for `select`."""
    grouped = {(path, rule): ids[0] for (path, rule), ids in tallies.items() if isinstance(rule, Groups)}
    formed = {path for (path, rule), ids in grouped.items() if set(Counter(ids).values()) == {rule.size}}
    forming = {(path, rule): ids for (path, rule), ids in grouped.items() if path not in formed}
    try:
        require_whole(root, {key: tally for key, tally in tallies.items() if key not in forming})
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = None
        raise
    return forming


def _require_groups(path: str, rule: Groups, ids: list[Hashable], n: int, interleave: bool) -> None:
    try:
        require_groups(path, rule, {None: ids})
    except ContractError as error:
        error.problem = f"in the result, {error.problem}"
        if isinstance(error.found, int):
            error.fix = f"all repeats of an id form one group: check n={n}, and that no two rows share an id"
        else:
            error.fix = f"{'sort by id first' if interleave else 'interleave'}, or use Groups(adjacent=False)"
        raise


def _uncopyable(root: Node, error: UncopyableError) -> ContractError:
    [cell] = error.args
    holders = (
        column.path
        for at, column in root.live_columns()
        if isinstance(cells := at.values[column.index][0], (list, tuple, np.ndarray))
        and any(each is cell for each in getattr(cells, "flat", cells))
    )
    problem = f"holds a cell that can't be copied: {error.__cause__}"
    fix = "store a key for it, or repeat the rows with select, which shares their cells"
    return ContractError(problem, "value", path=next(holders, ""), found=show(cell), fix=fix)

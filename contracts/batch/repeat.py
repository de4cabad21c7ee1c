"""Repeat each row of a batch, as a trainer does with its prompts."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from ..base.eager import eager
from ..base.errors import ContractError
from ..columns.repeats import Repeats, UncopyableError
from ..values import show
from .assemble import take
from .node import Node
from .operations import _positive
from .rules import FieldMarkers, Rules
from .tree import parse_one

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

    Row ids stay unique, since the repeats of `a` become `a#1`, `a#2` and so on.
    """
    n = _positive("n", n)
    rules = Rules(schema, fields)
    rules.takes_rows = True
    root = parse_one(batch, rules)
    rows = root.rows[0]
    positions = np.arange(rows * n)
    try:
        [result] = take(root, Repeats(positions // n if interleave else positions % (rows or 1), rows, n))
    except UncopyableError as error:
        raise _uncopyable(root, error) from error.__cause__
    repeated: Batch = result if root.first is batch else result[""]
    return repeated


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

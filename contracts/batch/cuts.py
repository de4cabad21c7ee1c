"""Where a batch that has groups may be cut, and which of those cuts are the most even."""

from __future__ import annotations

import bisect
import math

import numpy as np

from ...triton_kernels.copies import Ints
from ..base.errors import ContractError
from ..base.rows import part_sizes
from ..columns.groups import GroupsColumn
from .node import Node


def _grouped(root: Node) -> list[tuple[Node, GroupsColumn]]:
    columns = root.live_columns() if root.tallies and root.rows[0] else ()
    return [(at, c) for at, c in columns if isinstance(c, GroupsColumn) and len(c.ids(at)) == root.rows[0]]


def _edges(grouped: list[tuple[Node, GroupsColumn]], rows: int) -> Ints:
    """0, each row before which a cut parts no group, and the row count."""
    return np.append(np.flatnonzero(sum(column.joins(at) for at, column in grouped) == 0), rows)


def sizes_between_groups(root: Node, parts: int) -> list[int]:
    """The largest part is as small as it can be, and then the smallest as large."""
    rows = root.rows[0]
    if not (grouped := _grouped(root)):
        return part_sizes(parts, rows)
    edges = _edges(grouped, rows)
    blocks = np.diff(edges)
    at, coarsest = min(grouped, key=lambda pair: pair[1].labels(pair[0]).max())
    if len(blocks) < min(parts, coarsest.labels(at).max() + 1):
        raise ContractError(
            f"its groups are interleaved, so {parts} runs of rows cannot keep them whole",
            "ids",
            path=coarsest.path,
            fix="first sort the rows by group, with select",
        )
    if len(blocks) <= parts:
        return [*blocks.tolist(), *[0] * (parts - len(blocks))]
    mean, largest = rows // parts, int(blocks.max())
    if largest == blocks.min():
        return [size * largest for size in part_sizes(parts, len(blocks))]
    mosts = range(max(mean, largest), mean + largest + 2)
    most = mosts[bisect.bisect(mosts, False, key=lambda most: bool(_starts(edges, parts, 1, most)))]
    leasts = range(mean, 0, -1)
    least = leasts[bisect.bisect(leasts, False, key=lambda least: bool(_starts(edges, parts, least, most)))]
    cuts = [0]
    for left, options in zip(range(parts, 0, -1), _starts(edges, parts, least, most)[1:], strict=True):
        fitting = options[(options >= cuts[-1] + least) & (options <= cuts[-1] + most)][::-1]
        cuts.append(int(fitting[np.abs(fitting - cuts[-1] - (rows - cuts[-1]) / left).argmin()]))
    return np.diff(cuts).tolist()


def _starts(edges: Ints, parts: int, least: int, most: int) -> list[Ints]:
    """For each part and for the end, the edges from which parts of these sizes reach the end. Or nothing."""
    found = [edges[-1:]]
    for before in reversed(range(parts)):
        later = found[-1]
        low, high = max(later[0] - most, before * least), min(later[-1] - least, before * most)
        near = edges[np.searchsorted(edges, low) : np.searchsorted(edges, high, "right")]
        found.append(
            near[np.searchsorted(later, near + most, "right") > np.searchsorted(later, near + least)]
        )
        if not len(found[-1]):
            return []
    return found[::-1]


def padding_rows(root: Node, n: int) -> Ints:
    """The rows to repeat so that `n` divides the count: the first ones, or as few whole groups as will do."""
    rows = root.rows[0]
    if not rows % n or not (grouped := _grouped(root)):
        return np.arange(-rows % n) % (rows or 1)
    at, column = grouped[0]
    if len(grouped) == 1:
        order = np.argsort(column.labels(at), kind="stable")
        edges = np.concatenate([[0], np.bincount(column.labels(at)).cumsum()])
    else:
        order, edges = np.arange(rows), _edges(grouped, rows)
    sizes = np.diff(edges).tolist()
    # The groups of each size are used in turn, so that no one of them weighs more than it must.
    by_size = {
        size: [index for index, each in enumerate(sizes) if each == size] for size in dict.fromkeys(sizes)
    }
    step = math.lcm(math.gcd(*by_size), n)
    last: dict[int, int] = {0: 0}  # for each reachable count of rows, the size of its last group
    count = 0
    while not (count in last and (rows + count) % step == 0):
        if count in last:
            last.update({count + size: size for size in by_size if count + size not in last})
        count += 1
    chosen: list[int] = []
    while count:
        turns = by_size[last[count]]
        chosen.append(turns[len(chosen) % len(turns)])
        count -= last[count]
    return np.concatenate([order[edges[index] : edges[index + 1]] for index in chosen])

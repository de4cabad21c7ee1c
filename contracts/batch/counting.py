"""Find each shard's row count, and hold every per-row field to it."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import ContractError
from ..markers.column import Column
from ..markers.offsets import OffsetsColumn
from ..values import show
from .node import Node

_LISTED = 12


class _Claim(NamedTuple):
    """What one container or column says each shard's row count is. The highest `rank` is believed."""

    source: Node | Column
    counts: Sequence[int | None]
    rank: int


def count_rows(root: Node) -> None:
    """Settle the rows of `root` and everything below it. Tracks are counted each by itself."""
    nodes = list(_same_rows(root))
    columns = [child for node in nodes for child in node.children.values() if isinstance(child, Column)]
    tracks = [track for node in nodes if node.holds_tracks for track in _tracks(node)]
    for track in tracks:
        count_rows(track)
    claims = [
        _Claim(column, column.counts(), int(column.sets_row_count)) for column in columns if column.per_row
    ]
    for node in nodes:
        counts = [opened.rows for opened in node.opened]
        # A nested container with nothing in it counts as absent.
        claims.append(
            _Claim(node, counts, 2) if node is root else _Claim(node, [n or None for n in counts], 0)
        )
    known = [claim.counts for claim in claims if None not in claim.counts]
    if known and all(
        claim.counts == known[0] or not any(n is not None for n in claim.counts) for claim in claims
    ):
        rows = [count or 0 for count in known[0]]
    else:
        rows = [_agreed_count(claims, shard, tracks) for shard in range(len(root.batches))]
    for node in nodes:
        node.rows = rows
    for column in columns:
        column.settle(rows)


def _same_rows(node: Node) -> Iterator[Node]:
    yield node
    if not node.holds_tracks:
        for child in node.children.values():
            if isinstance(child, Node):
                yield from _same_rows(child)


def _tracks(node: Node) -> Iterator[Node]:
    for child in node.children.values():
        if isinstance(child, Node):
            yield child
        elif present := [shard for shard, value in enumerate(child.values) if value is not None]:
            raise child.error("a track must be a batch", present[0], found=show(child.values[present[0]]))


def _agreed_count(claims: list[_Claim], shard: int, tracks: list[Node]) -> int:
    votes = [(claim, count) for claim in claims if (count := claim.counts[shard]) is not None]
    if not votes:
        return max((track.rows[shard] for track in tracks), default=0)
    tally = collections.Counter(count for _, count in votes)
    if len(tally) == 1:
        return votes[0][1]

    def credibility(vote: tuple[_Claim, int]) -> tuple[int, int, bool]:
        claim, count = vote
        return claim.rank, tally[count], count > 0 and 2 * count in tally

    believed, rows = max(votes, key=credibility)
    odd, count = next(vote for vote in votes if vote[1] != rows)
    if believed.rank:
        reason = f"the batch has {rows}" + (
            f", going by {believed.source.path}" if believed.rank == 1 else ""
        )
    else:
        listing = [f"{claim.source.path} has {count}" for claim, count in votes]
        reason = "the per-row fields must agree: " + ", ".join(listing[:_LISTED])
        reason += f", and {len(listing) - _LISTED} more" if len(listing) > _LISTED else ""
    if isinstance(odd.source, OffsetsColumn):
        fix = "offsets have one entry more than there are rows"
    elif count == 2 * rows:
        fix = "if this is [cond; uncond], store unfuse(value); if it is not per-row, mark it Shared()"
    else:
        fix = "if it is not per-row, mark it Shared(), or Packed(...) if its rows lie end to end"
    problem = f"has {count} rows, but {reason}"
    raise ContractError(problem, path=odd.source.path, shard=shard, expected=rows, found=count, fix=fix)

"""Find each shard's row count, and hold every per-row field to it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import ContractError
from ..columns.column import Column
from ..columns.offsets import OffsetsColumn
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
    nodes, tracks, counts = [root], [], []
    for node in nodes:
        if node.recipe.holds_tracks:
            tracks += _counted_tracks(node)
        elif node.nested:
            nodes += node.nested.values()
    for node in nodes:
        counts += node.recipe.block.counts(node)
        for column in node.recipe.counted:
            counts.append(column.counts(node))
        if node.claimed_rows.count(None) < len(node.claimed_rows):
            counts.append(node.claimed_rows)
    is_plain = counts and counts.count(counts[0]) == len(counts) and all(counts[0])
    rows = counts[0] if is_plain else _weigh_claims(nodes, tracks)
    for node in nodes:
        node.rows, node.live = rows, [range(len(rows))] * len(node.values)
        for column in node.recipe.with_gaps if is_plain else node.recipe.columns:
            node.live[column.index] = column.settle(node)


def _weigh_claims(nodes: list[Node], tracks: list[Node]) -> list[int]:
    """Each shard's row count, where fields are absent, empty or at odds."""
    root, *below = nodes
    columns = [(node, column) for node in nodes for column in node.recipe.columns if column.is_counted]
    claims = [_Claim(column, column.counts(node), int(column.sets_row_count)) for node, column in columns]
    claims.append(_Claim(root, root.claimed_rows, 2))
    # A nested container with nothing in it counts as absent.
    claims += [_Claim(node, [count or None for count in node.claimed_rows], 0) for node in below]
    return [_agreed_count(claims, shard, tracks) for shard in range(len(root.batches))]


def _counted_tracks(node: Node) -> list[Node]:
    for column in node.recipe.columns:
        for shard in column.present(node):
            found = show(node.values[column.index][shard])
            raise column.error("a track must be a batch", "container", shard, found=found)
    for track in node.nested.values():
        count_rows(track)
    return list(node.nested.values())


def _agreed_count(claims: list[_Claim], shard: int, tracks: list[Node]) -> int:
    votes = [(claim, count) for claim in claims if (count := claim.counts[shard]) is not None]
    distinct = {count for _, count in votes}
    if len(distinct) < 2:
        return max(distinct or (track.rows[shard] for track in tracks), default=0)
    tally = collections.Counter(count for _, count in votes)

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
    raise ContractError(
        problem, "rows", path=odd.source.path, shard=shard, expected=rows, found=count, fix=fix
    )

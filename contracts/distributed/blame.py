"""Turn an error about a list of shards into one that names the rank at fault."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ..errors import ContractError
from .call import Blamed

# Quoted text, such as a row id, is matched only to be passed over.
_SHARDS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\bshards? (\d+)(?: and (\d+))?""")


def majority_first(kinds: Mapping[int, Hashable]) -> dict[int, int]:
    """For each rank, how many are of its kind. The commonest come first, and set what is expected."""
    tally = collections.Counter(kinds.values())
    return {rank: tally[kinds[rank]] for rank in sorted(kinds, key=lambda rank: -tally[kinds[rank]])}


def blame_the_odd_rank(
    check: Callable[[list[Any]], object], shards: Mapping[int, Any], kinds: Mapping[int, Hashable]
) -> None:
    """Run `check` on the ranks' shards. Of two that disagree, the one with less company is at fault."""
    company = majority_first(kinds)
    try:
        check([shards[rank] for rank in company])
    except ContractError as error:
        named = name_ranks(error, list(company))
        odd = min(named, key=company.__getitem__, default=None)
        if odd is not None and error.shard is not None and company[odd] < company[error.shard]:
            # Only this rank has the field, so it is not the others that lack it.
            error.shard, error.expected, error.found = odd, error.found, error.expected
        raise Blamed(error) from None


def name_ranks(error: ContractError, ranks: Sequence[int]) -> list[int]:
    """Replace each position in a list of shards by that shard's rank. Returns the ranks in the message."""
    named: list[int] = []

    def rename(match: re.Match[str]) -> str:
        positions = [int(position) for position in match.groups() if position]
        if not positions or max(positions) >= len(ranks):
            return match[0]
        mentioned = [ranks[position] for position in positions]
        named.extend(mentioned)
        return ("ranks " if len(mentioned) > 1 else "rank ") + " and ".join(map(str, mentioned))

    error.problem = _SHARDS.sub(rename, error.problem)
    if error.shard is not None and 0 <= error.shard < len(ranks):
        error.shard = ranks[error.shard]
        if error.shard not in named:
            error.problem = f"on rank {error.shard}, {error.problem}"
    return named

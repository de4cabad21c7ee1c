"""Turn an error about a list of shards into one that names the rank at fault."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..base.errors import ContractError


class Blamed(Exception):
    """Carries an error that one rank found in another's batch, and that names the rank at fault already."""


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
        named = error._name_ranks(list(company))
        odd = min(named, key=company.__getitem__, default=None)
        if odd is not None and error.shard is not None and company[odd] < company[error.shard]:
            # Only this rank has the field, so it is not the others that lack it.
            error.shard, error.expected, error.found = odd, error.found, error.expected
        raise Blamed(error) from None

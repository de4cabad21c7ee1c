"""Shared: the same in every shard."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..digests import snapshot
from ..equality import TooDeepError, first_difference
from ..errors import ContractError
from ..values import MAX_DEPTH, show
from .column import Column, Field, Pending, is_empty_list
from .marker import Marker

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection


class Shared(Marker):
    """The same in every shard, compared by structure and value."""

    per_row = False

    def column(self, field: Field) -> Column:
        return SharedColumn(field)

    def reaches_into_mappings(self) -> bool:
        return False


class SharedColumn(Column):
    per_row = False

    def counts(self) -> list[int | None]:
        return [None] * len(self.values)

    def settle(self, rows: Sequence[int]) -> None:
        self.rows = rows
        present = [shard for shard, value in enumerate(self.values) if value is not None]
        # A zero-row shard may lack the value, but may not contradict it.
        self.live = [
            shard for shard in present if rows[shard] or not is_empty_list(self.values[shard])
        ] or present

    def compare(self) -> None:
        if not self.live:
            return
        first = next((shard for shard in self.live if self.rows[shard]), self.live[0])
        for shard in sorted([*self.live, *self.lacking()]):
            require_same(self.path, self.values[first], self.values[shard], first, shard)

    def absent(self, rows: int) -> None:
        return None

    def join(self, plan: Plan) -> Pending:
        return lambda: self.values[self.live[0]]

    def take(self, selection: Selection, plan: Plan) -> Pending:
        return self.join(plan)

    def describe(self) -> tuple[Any, Marker | None]:
        try:
            return snapshot(self.values[0]), Shared()
        except TooDeepError:
            raise self.error(f"nests more than {MAX_DEPTH} levels deep", None) from None
        except (pickle.PickleError, TypeError, AttributeError) as cause:
            problem = f"{show(self.values[0])} cannot be compared across processes: {cause}"
            raise self.error(problem, None, fix="leave it out of the batch") from cause


def require_same(path: str, expected: Any, found: Any, first: int, shard: int) -> None:
    try:
        difference = first_difference(expected, found)
    except TooDeepError:
        raise ContractError(f"nests more than {MAX_DEPTH} levels deep", path=path, shard=shard) from None
    if difference:
        raise ContractError(
            f"{difference.left!r} != {difference.right!r} (shared, but shards {first} and {shard} differ)",
            path=path + difference.path,
            shard=shard,
            expected=difference.left,
            found=difference.right,
            fix="if it may vary, make it per-row or mark it Reduced(how)",
        )

"""Shared: the same in every shard. Derived: shared, unless constructing the batch works it out."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from ..base.errors import ContractError, Sentence
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers import derived
from ..containers.kinds import ATOM
from ..markers import Marker, Shared
from ..values import MAX_DEPTH, show
from ..values.digests import snapshot
from ..values.equality import TooDeepError, first_difference, plainly_equal
from .column import Column, Field, Shards, is_empty_list


class SharedColumn(Column):
    per_row = False

    def settle(self, at: Shards) -> Sequence[int]:
        # A zero-row shard may lack the value, but may not contradict it.
        present, values = self.present(at), at.values[self.index]
        return [shard for shard in present if at.rows[shard] or not is_empty_list(values[shard])] or present

    def compare(self, at: Shards) -> None:
        values, live = at.values[self.index], at.live[self.index]
        if (
            (self.kind is ATOM and values.count(values[0]) == len(values))
            or not live
            or plainly_equal(values)
        ):
            return
        first = next((shard for shard in live if at.rows[shard]), live[0])
        for shard in sorted([*live, *self.lacking(at)]):
            try:
                difference = first_difference(values[first], values[shard])
            except TooDeepError:
                raise self.error(f"nests more than {MAX_DEPTH} levels deep", "container", shard) from None
            if difference:
                facts = {"left": repr(difference.left), "right": repr(difference.right)}
                raise ContractError(
                    Sentence("{left} != {right} (shared, but {both} differ)", (first, shard), facts),
                    "shared",
                    path=self.path + difference.path,
                    shard=shard,
                    expected=difference.left,
                    found=difference.right,
                    fix="if it may vary, make it per-row or mark it Reduced(how)",
                )

    def join(self, at: Shards, plan: Plan) -> Output:
        return [at.values[self.index][at.live[self.index][0]]]

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        return [at.values[self.index][0]] * len(selection.sizes)

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        value = at.values[self.index][0]
        try:
            return snapshot(value), Shared()
        except TooDeepError:
            raise self.error(f"nests more than {MAX_DEPTH} levels deep", "container", None) from None
        except (pickle.PickleError, TypeError, AttributeError) as cause:
            problem = f"{show(value)} cannot be compared across processes: {cause}"
            raise self.error(problem, "shared", None, fix="leave it out of the batch") from cause


class DerivedColumn(SharedColumn):
    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self.has_gaps = True

    def settle(self, at: Shards) -> Sequence[int]:
        # None, too, may be what was derived.
        present = [shard for shard, batch in enumerate(at.batches) if batch is not None]
        return [shard for shard in present if at.rows[shard]] or present

    def is_derived(self, at: Shards) -> bool:
        """Decided only when an operation needs it, so that a mere check constructs nothing."""
        if self not in at.notes:
            at.notes[self] = all(
                self._reproduces(at, shard) for shard in at.live[self.index] if at.rows[shard]
            )
        return bool(at.notes[self])

    def _reproduces(self, at: Shards, shard: int) -> bool:
        batch, name = at.batches[shard], str(self.field.key)
        if not derived.may_be_derived(batch, name):
            return derived.may_be_cache(type(batch), name)  # only a cache may be missing
        if (DerivedColumn, shard) not in at.notes:
            at.notes[DerivedColumn, shard] = derived.constructed_again(batch, self.path)
        return derived.reproduces(batch, at.notes[DerivedColumn, shard], name, self.path)

    def compare(self, at: Shards) -> None:
        if not self.is_derived(at):
            super().compare(at)

    def join(self, at: Shards, plan: Plan) -> Output:
        return [derived.RECOMPUTE] if self.is_derived(at) else super().join(at, plan)

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        if self.is_derived(at):
            return [derived.RECOMPUTE] * len(selection.sizes)
        return super().take(at, selection, plan)

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        return (None, Shared()) if self.is_derived(at) else super().describe(at)


class TracksColumn(SharedColumn):
    """The recipe opens whatever is a mapping or a list, so only other values get here."""

    is_checked = True

    def check(self, at: Shards, shard: int) -> None:
        found = show(at.values[self.index][shard])
        raise self.error("Tracks() needs a mapping or list of batches", "container", shard, found=found)

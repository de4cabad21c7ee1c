"""An object that nothing marks and no container opens. It is shared, unless it may hold rows."""

from __future__ import annotations

import array
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers import container_for, derived
from ..markers import Marker, Shared
from ..values import leading_size, show
from .column import Field, Shards
from .shared import SharedColumn

# A search ends after this many objects, and looks at this many items of a collection.
_MAX_OBJECTS, _MAX_ITEMS = 2000, 64
_ATOMS = {type(None), bool, int, float, str, bytes}


class UndeclaredColumn(SharedColumn):
    """A mere check moves no row, and so lets it pass."""

    def _refuse_rows(self, at: Shards) -> None:
        if hasattr(self.field.marker, "may_be_stale"):
            problem = "may have been worked out from the rows, and cannot be worked out again"
            raise self.error(problem, "declaration", None, fix="make it a property, or give it a marker")
        for shard, value in enumerate(at.values[self.index]):
            if (found := _array_inside(value)) is not None:
                way = (
                    "mark it Rows()"
                    if container_for(type(value))
                    else "use a list, or register(cls, adapter)"
                )
                way = "mark it Rows(dim=...) with that axis" if self.field.kinds[0].has_rows else way
                raise self.error(
                    f"{type(value).__name__} may hold rows, but nothing says whether it does",
                    "declaration",
                    shard if len(at.rows) > 1 else None,
                    found=show(found),
                    fix=f"if it is the same for all rows, mark it Shared(); if it is per-row, {way}",
                )

    def compare(self, at: Shards) -> None:
        self._refuse_rows(at)
        super().compare(at)

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        self._refuse_rows(at)
        return super().take(at, selection, plan)

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        self._refuse_rows(at)
        return super().describe(at)


class DerivedColumn(UndeclaredColumn):
    """An attribute that constructing the batch may work out."""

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


def _array_inside(root: Any) -> Any:
    """The first array, of any library or lazy. What can be called, as a model can, has no rows."""
    if isinstance(root, (range, array.array)):
        return root
    queue, seen = [root], {id(root)}
    for value in itertools.islice(queue, _MAX_OBJECTS):
        if callable(value) or hasattr(type(value), "_pass_through") or type(value).__name__ == "module":
            continue
        if isinstance(value, (list, tuple, set, frozenset, Mapping)) or hasattr(type(value), "popleft"):
            parts = list(
                itertools.islice(value.values() if isinstance(value, Mapping) else value, _MAX_ITEMS)
            )
        elif leading_size(value) is not None or (
            hasattr(type(value), "__array__") and getattr(value, "ndim", None)
        ):
            return value
        else:
            slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
            parts = [
                *getattr(value, "__dict__", {}).values(),
                *(getattr(value, name, None) for name in slots if name[:2] != "__"),
            ]
        fresh = {id(part): part for part in parts if type(part) not in _ATOMS and id(part) not in seen}
        seen.update(fresh)
        queue += fresh.values()
    return None

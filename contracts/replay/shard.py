"""One rank's share of the priorities of a sharded buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...triton_kernels import sum_tree
from ...triton_kernels.sum_tree import Longs, Vector
from . import arguments
from .arguments import Reals
from .priorities import MAX_SIZE, Priorities
from .slots import Slots


class Shard(Priorities):
    """Its tree has a leaf for each of its slots, in their order. Counters and states go by ring position."""

    _may_have_gaps = True

    def __init__(self, capacity: int, index: int, count: int, **options: Any) -> None:
        capacity = arguments.integer("capacity", capacity, 1, MAX_SIZE)
        self.index, self.count, self.slots = index, count, Slots.in_order(capacity, count)
        self._first_slot = index * capacity
        # The largest mass on any other rank, when they last met.
        self.largest_elsewhere = 0
        super().__init__(capacity, **options)

    @property
    def _whole_capacity(self) -> int:
        return self.slots.total

    def _leaves_at(self, positions: Vector) -> Longs:
        return self.slots.at(self.index, sum_tree.on_host(positions)) - self._first_slot

    def _fill(self, count: int, priorities: Reals | None, store: Callable[[], object] | None) -> Longs:
        return super()._fill(count, priorities, store) + self._first_slot

    def _largest_mass(self) -> int:
        return max(self.largest_own_mass(), self.largest_elsewhere)

    def largest_own_mass(self) -> int:
        return super()._largest_mass() if self._default_priority == "largest_stored" else 0

    def largest_own_priority(self) -> int:
        """As its bits, which are ordered as priorities are."""
        return sum_tree.float_bits(self._largest_priority)

    def hear(self, priority_bits: Longs, masses: Longs | None) -> None:
        """Take note of each rank's largest priority and mass, which the default priority depends on."""
        self._largest_priority = max(self._largest_priority, sum_tree.bits_float(int(priority_bits.max())))
        if masses is not None:
            self.largest_elsewhere = int(np.delete(masses, self.index).max(initial=0))

    def owners(self, points: Longs) -> tuple[Longs, Longs]:
        """The slot that owns each point of this shard's total, and its mass."""
        leaves, masses = sum_tree.owners(self._tree, points)
        return leaves + self._first_slot, masses

    def write(self, slots: Longs, priority_bits: Longs) -> None:
        """Set priorities that have been checked."""
        self._write(slots - self._first_slot, priority_bits.copy(), None, self._added)

    def _own_counters(self) -> dict[str, Any]:
        return super()._own_counters() | {"largest_elsewhere": self.largest_elsewhere}

    def _take_counters(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        super()._take_counters(shared, own)
        self.largest_elsewhere = own.get("largest_elsewhere", 0)

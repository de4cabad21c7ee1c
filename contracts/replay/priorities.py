"""What a sampler and one rank's shard of a sampler have in common: settings, counters and a tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
import torch

from ...triton_kernels import sum_tree
from ...triton_kernels.backend import capturing
from ...triton_kernels.sum_tree import Longs, Vector, Written
from ..base.errors import ContractError
from . import arguments
from .arguments import Reals
from .journal import Journal

DefaultPriority = Literal["largest_seen", "largest_stored"]

# Dumps hold indices as u32, and the product of two positions in a batch has to fit an int64.
MAX_SIZE = 1 << 31
_MAX_ALPHA = 16
_FLOAT32 = np.finfo(np.float32)


class Priorities:
    """Every write goes through `_journal`, so each public method starts with `_journal.finish()`."""

    # For a sampler that release 0.1 pickled.
    _default_priority = "largest_seen"

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        seed: int = 0,
        max_priority: float = 1e6,
        device: torch.device | str | int = "cpu",
        default_priority: DefaultPriority = "largest_seen",
    ) -> None:
        self._capacity = arguments.integer("capacity", capacity, 1, MAX_SIZE)
        self._alpha = arguments.real("alpha", alpha, 0, _MAX_ALPHA)
        self._seed = arguments.integer("seed", seed, 0, (1 << 64) - 1)
        self._max_priority = arguments.real(
            "max_priority", max_priority, float(_FLOAT32.tiny), float(_FLOAT32.max)
        )
        self._default_priority = arguments.one_of(
            "default_priority", default_priority, *get_args(DefaultPriority)
        )
        # A float32 tensor clamped to max_priority may have been rounded up.
        self._limit = max(self._max_priority, float(np.float32(self._max_priority)))
        self._tree, self._journal = self._new_tree(torch.device(device)), Journal()
        self._draws = self._added = self._stale_updates = 0
        self._largest_priority = 0.0
        self._last_indices: Vector = np.empty(0, np.int64)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        return self._tree.device

    @property
    def stale_updates(self) -> int:
        """How many entries `update` has skipped because their slot had been overwritten."""
        self._journal.finish()
        return self._stale_updates

    def __len__(self) -> int:
        self._journal.finish()
        return min(self._added, self._capacity)

    def _describe(self, owner: object) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"<{type(owner).__name__} of {len(self)} rows: {settings}, device={self.device}>"

    def _settings(self) -> dict[str, Any]:
        """Those that decide the masses. A state loads only under the same."""
        return {"capacity": self._capacity, "alpha": self._alpha, "max_priority": self._max_priority}

    def _new_tree(self, device: torch.device) -> sum_tree.SumTree:
        return sum_tree.SumTree(
            self._capacity, self._alpha, self._limit, device, self._settings()["capacity"]
        )

    def _next_slots(self, count: int) -> Longs:
        """The slots of the next rows to be added."""
        start = self._added % self._capacity
        slots = np.arange(start, start + count, dtype=np.int64)
        return slots if start + count <= self._capacity else slots % self._capacity

    def _largest_mass(self) -> int:
        return sum_tree.largest_mass(self._tree)

    def _fill(self, slots: Longs, priorities: Reals | None, store: Callable[[], object] | None) -> None:
        """Give the next slots their priorities and call `store`, perhaps twice, or do neither."""
        count, mass = len(slots), 0
        if priorities is not None:
            given = arguments.priorities(priorities, self._tree.device, count)
        else:
            given = np.empty(count, np.int64)
            is_seen = self._default_priority == "largest_seen"
            mass = 0 if is_seen else self._largest_mass()
            default = 0.0 if mass else (is_seen and self._largest_priority) or min(1.0, self._max_priority)
            given.fill(sum_tree.float_bits(default))
        self._write(slots, given, None, self._added + count, mass, store)

    def _write(
        self,
        slots: Vector,
        priorities: Vector,
        stamps: Vector | None,
        added: int,
        mass: int = 0,
        then: Callable[[], object] | None = None,
    ) -> None:
        """Write to the tree as that of a ring that has taken `added` rows, and call `then` unless refused."""
        if not len(slots):
            return
        tree, stale, largest = self._tree, self._stale_updates, self._largest_priority

        def change() -> Written | None:
            if written := sum_tree.write(tree, slots, priorities, stamps, added=added, mass=mass):
                self._added, self._stale_updates = added, stale + written.stale
                self._largest_priority = max(largest, sum_tree.bits_float(written.largest))
                if then:
                    then()
            return written

        def redo() -> None:
            tree.rebuild()
            change()

        if self._journal.apply(change, redo) is None:
            arguments.refuse_entries(
                slots, priorities, stamps, capacity=self._capacity, added=added, limit=self._limit
            )

    def _require_mass(self, total: int, rows: int) -> None:
        if capturing(self._tree.device):
            raise RuntimeError("a CUDA graph would replay this same draw: sample outside the capture")
        if not total:
            raise ContractError(
                "there is nothing to sample",
                "rows",
                expected="a slot with a positive priority",
                found=f"{rows} rows, all of priority 0" if rows else "no rows",
                fix="add rows, or update some with a positive priority",
            )

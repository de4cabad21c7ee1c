"""What a sampler and one rank's shard of a sampler have in common: settings, counters and a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from typing_extensions import Self

from ...triton_kernels import sum_tree
from ...triton_kernels.backend import capturing
from ...triton_kernels.sum_tree import Longs, Vector, Written
from ..base.errors import ContractError
from . import arguments, checkpoint
from .arguments import Reals
from .dump import write_step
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
    # Whether an unfilled leaf may come before a filled one.
    _may_have_gaps = False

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

    @property
    def _whole_capacity(self) -> int:
        return self._capacity

    def _new_tree(self, device: torch.device) -> sum_tree.SumTree:
        return sum_tree.SumTree(self._capacity, self._alpha, self._limit, device, self._whole_capacity)

    def _leaves_at(self, positions: Any) -> Any:
        """The leaf of the tree for each position in the ring."""
        return positions

    def _largest_mass(self) -> int:
        return sum_tree.largest_mass(self._tree)

    def _fill(self, count: int, priorities: Reals | None, store: Callable[[], object] | None) -> Longs:
        """Give the next slots their priorities and call `store`, perhaps twice, or do neither."""
        start, mass = self._added % self._capacity, 0
        positions = np.arange(start, start + count, dtype=np.int64)
        slots: Longs = self._leaves_at(
            positions if start + count <= self._capacity else positions % self._capacity
        )
        if priorities is not None:
            given = arguments.priorities(priorities, self._tree.device, count)
        else:
            given = np.empty(count, np.int64)
            is_seen = self._default_priority == "largest_seen"
            mass = 0 if is_seen else self._largest_mass()
            default = 0.0 if mass else (is_seen and self._largest_priority) or min(1.0, self._max_priority)
            given.fill(sum_tree.float_bits(default))
        self._write(slots, given, None, self._added + count, mass, store)
        return slots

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
        filled = max(added, self._capacity) if self._may_have_gaps else added

        def change() -> Written | None:
            if written := sum_tree.write(tree, slots, priorities, stamps, added=filled, mass=mass):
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
                slots, priorities, stamps, capacity=self._capacity, added=filled, limit=self._limit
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

    def _masses(self, start: int, stop: int) -> Longs:
        """A copy of those at a range of positions in the ring."""
        return self._tree.get_leaves(self._leaves_at(np.arange(start, stop)))

    def _set_masses(self, start: int, masses: Longs) -> None:
        self._tree.set_leaves(self._leaves_at(np.arange(start, start + len(masses))), masses)

    def _emptied(self, journal: Journal) -> Self:
        """Another with the same settings and generator, and no rows."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _tree=self._new_tree(self.device), _journal=journal)
        other._added, other._last_indices = 0, np.empty(0, np.int64)
        return other

    def _shared_counters(self) -> dict[str, Any]:
        """What is the same in all shards of a buffer."""
        counters = {"seed": self._seed, "draws": self._draws, "stale_updates": self._stale_updates}
        return {"settings": self._settings(), **counters}

    def _own_counters(self) -> dict[str, Any]:
        last = sum_tree.on_host(self._last_indices).tolist()
        return {"added": self._added, "largest_priority": self._largest_priority, "last_indices": last}

    def _take_counters(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        self._seed, self._draws, self._stale_updates = (
            shared["seed"],
            shared["draws"],
            shared["stale_updates"],
        )
        self._added, self._largest_priority = own["added"], own["largest_priority"]
        self._last_indices = np.asarray(own["last_indices"], np.int64)

    def _state(self) -> dict[str, Any]:
        self._journal.finish()
        state = checkpoint.SamplerState(
            **self._settings(),
            seed=self._seed,
            draws=self._draws,
            added=self._added,
            stale_updates=self._stale_updates,
            largest_priority=self._largest_priority,
            masses=torch.from_numpy(self._masses(0, len(self))),
            last_indices=checkpoint.host_copy(self._last_indices),
        )
        return checkpoint.pack(state)

    def _take_state(self, state: Mapping[str, Any]) -> None:
        """Fill a sampler that is empty, and that nobody uses yet."""
        max_mass = 1 << self._tree.mass_bits
        loaded = checkpoint.unpack(state, self._settings(), limit=self._limit, max_mass=max_mass)
        self._set_masses(0, loaded.masses.numpy())
        self._tree.rebuild()
        counters = loaded._asdict() | {"last_indices": loaded.last_indices.numpy()}
        Priorities._take_counters(self, counters, counters)

    def _dump(self, folder: Path, step: int) -> None:
        step = arguments.integer("step", step, 0, (1 << 63) - 1)
        self._journal.finish()
        drawn = self._leaves_at(self._last_indices)
        write_step(folder, step, self._tree, self._settings(), self._seed, self._draws, drawn)

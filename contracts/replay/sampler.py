"""Which slots of a ring to replay. What the slots hold is the caller's business."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...triton_kernels import sum_tree
from ..base.eager import eager
from . import arguments, checkpoint
from .arguments import Integers, Reals
from .dump import write_step
from .journal import Journal
from .priorities import MAX_SIZE, Priorities


class Draw(NamedTuple):
    """One sample, in rising order of slot unless it was shuffled, on the sampler's device."""

    indices: Tensor
    """The slots, as int64. A slot may come up more than once."""
    weights: Tensor
    """Importance weights as float32, scaled so that the largest in the batch is 1."""
    stamps: Tensor
    """How many rows had been added before each row. Pass these to `update`."""


class PrioritizedSampler(Priorities):
    """Draws slot `i` in proportion to `priority[i] ** alpha` (Schaul et al., 2016).

    The same seed and calls give the same indices and weights on every device and backend. A call that
    raises `ContractError` has changed nothing, and one that is interrupted has done all or nothing.
    Threads that share a sampler need a lock.
    """

    def __repr__(self) -> str:
        return self._describe(self)

    @eager
    def add(self, n: int, priorities: Reals | None = None) -> Tensor:
        """Take the next `n` slots of the ring, and return their indices.

        Without `priorities`, each gets the largest seen so far or the largest stored now, as
        `default_priority` says, or 1 if that is not positive.
        """
        self._journal.finish()
        slots = self._next_slots(arguments.integer("n", n, 0, self._capacity))
        self._fill(slots, priorities, None)
        return self._tree.on_device(slots)

    @eager
    def sample(self, batch_size: int, *, beta: float = 0.4, shuffle: bool = False) -> Draw:
        """Draw one slot from each of `batch_size` equal strata of the total mass.

        With `shuffle`, the same entries come in a random order, so that any part of them is a fair sample.
        """
        batch_size = arguments.integer("batch_size", batch_size, 1, MAX_SIZE)
        beta, shuffle = arguments.real("beta", beta, 0, 1), arguments.one_of("shuffle", shuffle, False, True)
        self._journal.finish()
        tree, added, draw = self._tree, self._added, self._draws
        self._require_mass(tree.total, min(added, self._capacity))
        indices, weights, stamps, kept = sum_tree.sample(
            tree, batch_size, beta, added=added, seed=self._seed, draw=draw, shuffle=shuffle
        )
        self._draws, self._last_indices = draw + 1, kept
        return Draw(indices, weights, stamps)

    @eager
    def update(self, indices: Integers, priorities: Reals, *, stamps: Integers | None = None) -> None:
        """Set raw priorities, before alpha. Of several for one slot, the last wins.

        With the `stamps` of the draw, slots that `add` has overwritten since are skipped and counted.
        """
        self._journal.finish()
        device = self._tree.device
        slots = arguments.integers("indices", indices, device)
        values = arguments.priorities(priorities, device, count := len(slots))
        given = None if stamps is None else arguments.integers("stamps", stamps, device, count)
        self._write(slots, values, given, self._added)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state, generator included, in plain values and CPU tensors."""
        self._journal.finish()
        state = checkpoint.SamplerState(
            **self._settings(),
            seed=self._seed,
            draws=self._draws,
            added=self._added,
            stale_updates=self._stale_updates,
            largest_priority=self._largest_priority,
            masses=checkpoint.host_copy(self._tree.leaves[: len(self)]),
            last_indices=checkpoint.host_copy(self._last_indices),
        )
        return checkpoint.pack(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state saved with the same capacity, alpha and max_priority. It brings its seed."""
        vars(self).update(self._loaded(state, self.device))  # one step, which nothing can interrupt

    def _loaded(self, state: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """The attributes that a state replaces."""
        tree = self._new_tree(device)
        loaded = checkpoint.unpack(state, self._settings(), limit=self._limit, max_mass=1 << tree.mass_bits)
        tree.set_leaves(0, loaded.masses.numpy())
        tree.rebuild()
        return {
            "_tree": tree,
            "_journal": Journal(),
            "_seed": loaded.seed,
            "_draws": loaded.draws,
            "_added": loaded.added,
            "_stale_updates": loaded.stale_updates,
            "_largest_priority": loaded.largest_priority,
            "_last_indices": loaded.last_indices.numpy(),
        }

    # The tree's tensors and arrays share memory, which a copy of its attributes would not.
    def __getstate__(self) -> dict[str, Any]:
        state = PrioritizedSampler.state_dict(self)
        attributes = {name: value for name, value in vars(self).items() if name not in ("_tree", "_journal")}
        return {"attributes": attributes, "device": self.device, "state": state}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        vars(self).update(self._loaded(pickled["state"], pickled["device"]))

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write the generator, the last draw and the tree, for `batchpact compare-per`."""
        step = arguments.integer("step", step, 0, (1 << 63) - 1)
        self._journal.finish()
        write_step(
            Path(folder), step, self._tree, self._settings(), self._seed, self._draws, self._last_indices
        )

"""Which slots of a ring to replay. What the slots hold is the caller's business."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...triton_kernels import sum_tree
from ..base.eager import eager
from . import arguments
from .arguments import Integers, Reals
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
        return self._tree.on_device(
            self._fill(arguments.integer("n", n, 0, self._capacity), priorities, None)
        )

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
        return self._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state saved with the same capacity, alpha and max_priority. It brings its seed."""
        loaded = self._emptied(Journal())
        loaded._take_state(state)
        vars(self).update(vars(loaded))  # nothing can interrupt one step

    # The tree's tensors and arrays share memory, which a copy of its attributes would not.
    def __getstate__(self) -> dict[str, Any]:
        state = self._state()
        attributes = {name: value for name, value in vars(self).items() if name not in ("_tree", "_journal")}
        return {"attributes": attributes, "device": self.device, "state": state}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._tree, self._journal = self._new_tree(pickled["device"]), Journal()
        self._take_state(pickled["state"])

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write the generator, the last draw and the tree, for `batchpact compare-per`."""
        self._dump(Path(folder), step)

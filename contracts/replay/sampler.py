"""Which slots of a ring to replay. What the slots hold is the caller's business."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels import sum_tree
from ...triton_kernels.backend import capturing
from ..base.eager import eager
from ..base.errors import ContractError
from . import arguments, checkpoint
from .arguments import Integers, Reals
from .dump import write_step

# Dumps hold indices as u32, and the product of two positions in a batch has to fit an int64.
_MAX_SIZE = 1 << 31
_MAX_ALPHA = 16
_FLOAT32 = np.finfo(np.float32)


class Draw(NamedTuple):
    """One sample, in rising order of slot, on the sampler's device."""

    indices: Tensor
    """The slots, as int64. A slot may come up more than once."""
    weights: Tensor
    """Importance weights as float32, scaled so that the largest in the batch is 1."""
    stamps: Tensor
    """How many rows had been added before each row. Pass these to `update`."""


class PrioritizedSampler:
    """Draws slot `i` in proportion to `priority[i] ** alpha` (Schaul et al., 2016).

    The same seed and calls give the same indices and weights on every device and backend. A call that
    raises `ContractError` has changed nothing. Threads that share a sampler need a lock.
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        seed: int = 0,
        max_priority: float = 1e6,
        device: torch.device | str | int = "cpu",
    ) -> None:
        self._capacity = arguments.integer("capacity", capacity, 1, _MAX_SIZE)
        self._alpha = arguments.real("alpha", alpha, 0, _MAX_ALPHA)
        self._seed = arguments.integer("seed", seed, 0, (1 << 64) - 1)
        self._max_priority = arguments.real(
            "max_priority", max_priority, float(_FLOAT32.tiny), float(_FLOAT32.max)
        )
        # A float32 tensor clamped to max_priority may have been rounded up.
        self._limit = max(self._max_priority, float(np.float32(self._max_priority)))
        self._tree = sum_tree.SumTree(self._capacity, self._alpha, self._limit, torch.device(device))
        self._draws = self._added = self._stale_updates = 0
        self._largest_priority = 0.0
        self._last_indices = torch.empty(0, dtype=torch.int64, device="cpu")

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        return self._tree.device

    @property
    def stale_updates(self) -> int:
        """How many entries `update` has skipped because their slot had been overwritten."""
        return self._stale_updates

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"<{type(self).__name__} of {len(self)} rows: {settings}, device={self.device}>"

    @eager
    def add(self, n: int, priorities: Reals | None = None) -> Tensor:
        """Take the next `n` slots of the ring, and return their indices.

        Without `priorities`, each gets the largest priority seen so far, or 1 before any positive one.
        """
        n = arguments.integer("n", n, 0, self._capacity)
        if priorities is None:
            priorities = np.full(n, self._largest_priority or min(1.0, self._max_priority))
        bits = arguments.priority_bits(priorities, self.device, n)
        slots = arguments.integers("n", np.arange(self._added, self._added + n) % self._capacity, self.device)
        self._write(slots, bits, None, self._added + n)
        return slots

    @eager
    def sample(self, batch_size: int, *, beta: float = 0.4) -> Draw:
        """Draw one slot from each of `batch_size` equal strata of the total mass."""
        batch_size = arguments.integer("batch_size", batch_size, 1, _MAX_SIZE)
        beta = arguments.real("beta", beta, 0, 1)
        if capturing(self._tree.device):
            raise RuntimeError("a CUDA graph would replay this same draw: sample outside the capture")
        if not self._tree.total:
            raise ContractError(
                "there is nothing to sample",
                "rows",
                expected="a slot with a positive priority",
                found=f"{len(self)} rows, all of priority 0" if self._added else "no rows",
                fix="add rows, or update some with a positive priority",
            )
        indices, weights, stamps = sum_tree.sample(
            self._tree, batch_size, beta, added=self._added, seed=self._seed, draw=self._draws
        )
        self._draws += 1
        self._last_indices = _copy(indices)
        return Draw(indices, weights, stamps)

    @eager
    def update(self, indices: Integers, priorities: Reals, *, stamps: Integers | None = None) -> None:
        """Set raw priorities, before alpha. Of several for one slot, the last wins.

        With the `stamps` of the draw, slots that `add` has overwritten since are skipped and counted.
        """
        device = self._tree.device
        slots = arguments.integers("indices", indices, device)
        count = slots.numel()
        bits = arguments.priority_bits(priorities, device, count)
        given = None if stamps is None else arguments.integers("stamps", stamps, device, count)
        self._write(slots, bits, given, self._added)

    def _write(self, slots: Tensor, bits: Tensor, stamps: Tensor | None, added: int) -> None:
        if not slots.numel():
            return
        written = sum_tree.write(self._tree, slots, bits, stamps, added=added)
        if written is None:
            arguments.refuse_entries(
                slots, bits, stamps, capacity=self._capacity, added=added, limit=self._limit
            )
        self._added = added
        self._stale_updates += written.stale
        self._largest_priority = max(self._largest_priority, sum_tree.bits_float(written.largest))

    def _settings(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "alpha": self._alpha, "max_priority": self._max_priority}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state, generator included, in plain values and CPU tensors."""
        state = checkpoint.SamplerState(
            **self._settings(),
            seed=self._seed,
            draws=self._draws,
            added=self._added,
            stale_updates=self._stale_updates,
            largest_priority=self._largest_priority,
            masses=_copy(self._tree.leaves[: len(self)]).cpu(),
            last_indices=_copy(self._last_indices).cpu(),
        )
        return checkpoint.pack(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state saved with the same capacity, alpha and max_priority. It brings its seed."""
        loaded = checkpoint.unpack(
            state, self._settings(), limit=self._limit, max_mass=1 << self._tree.mass_bits
        )
        self._tree = sum_tree.SumTree(
            self._capacity, self._alpha, self._limit, self.device, loaded.masses.numpy()
        )
        self._seed, self._draws, self._added = loaded.seed, loaded.draws, loaded.added
        self._stale_updates, self._largest_priority = loaded.stale_updates, loaded.largest_priority
        self._last_indices = loaded.last_indices

    # The tree's tensors and arrays share memory, which a copy of its attributes would not.
    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name != "_tree"}
        return {"attributes": attributes, "device": self.device, "state": PrioritizedSampler.state_dict(self)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._tree = sum_tree.SumTree(self._capacity, self._alpha, self._limit, pickled["device"])
        PrioritizedSampler.load_state_dict(self, pickled["state"])

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write the generator, the last draw and the tree, for `batchpact compare-per`."""
        step = arguments.integer("step", step, 0, (1 << 63) - 1)
        write_step(
            Path(folder), step, self._tree, self._settings(), self._seed, self._draws, self._last_indices
        )


def _copy(tensor: Tensor) -> Tensor:
    """torch copies a large tensor in its thread pool, which hangs in a forked process."""
    return torch.from_numpy(tensor.numpy().copy()) if tensor.is_cpu else tensor.clone()

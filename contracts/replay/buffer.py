"""A prioritized sampler together with the rows that it draws."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...triton_kernels.sum_tree import on_host
from ..base.eager import eager
from ..base.errors import ContractError
from ..batch.rules import FieldMarkers, Rules
from . import folder as on_disk
from . import plain, streaming
from .arguments import Integers, Reals
from .journal import Journal
from .priorities import DefaultPriority
from .ring import Batch, Ring
from .sampler import Draw, PrioritizedSampler
from .slots import Piece
from .storage import Storage


class PrioritizedBuffer(Ring[Batch, PrioritizedSampler]):
    """A ring of rows, drawn as `PrioritizedSampler` draws them, in the container that they were added in.

    The first batch fixes the contract. Rows are copied on the way in and out, and stay on their own device:
    `device` is where the priorities and draws live. A call that raises `ContractError` has changed nothing,
    and one that is interrupted has done all or nothing.
    """

    def __init__(
        self,
        capacity: int,
        *,
        schema: type | None = None,
        fields: FieldMarkers | None = None,
        alpha: float = 0.6,
        seed: int = 0,
        max_priority: float = 1e6,
        device: torch.device | str | int = "cpu",
        default_priority: DefaultPriority = "largest_seen",
    ) -> None:
        self._sampler = PrioritizedSampler(
            capacity,
            alpha=alpha,
            seed=seed,
            max_priority=max_priority,
            device=device,
            default_priority=default_priority,
        )
        # The storage checks ids itself, against every row that it holds.
        self._rules = Rules(schema, fields, ids_may_repeat=True)

    @eager
    def sample(self, n: int, *, beta: float = 0.4, shuffle: bool = False) -> tuple[Batch, Draw]:
        """Draw `n` rows. A repeated row gets a fresh id, and Reduced fields are None."""
        sampler = self._settled()
        draw = sampler.sample(n, beta=beta, shuffle=shuffle)
        assert self._storage is not None  # the sampler has mass
        return self._storage.read(on_host(sampler._last_indices)), draw

    def update(self, indices: Integers, priorities: Reals, *, stamps: Integers | None = None) -> None:
        """Set priorities. See `PrioritizedSampler.update`."""
        self._settled().update(indices, priorities, stamps=stamps)

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write the sampler's files for `batchpact compare-per`."""
        self._settled().dump(folder, step)

    @eager
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint, a part at a time. The folder's last one stays whole until this one is."""
        sampler, path = self._settled(), Path(folder)
        with on_disk.saving(path) as parts:
            entry = streaming.write_shard(parts, 0, sampler, self._storage)
            contents = {**sampler._shared_counters(), "runs": self._runs(), "shards": [entry]}
            on_disk.commit(parts, contents)

    @eager
    def load(self, folder: str | os.PathLike[str], *, weights_only: bool = True) -> None:
        """Continue from what `save` wrote. A damaged checkpoint is refused before anything changes.

        `weights_only=False` lets pickle load objects that have no plain form, such as PIL images.
        """
        saved = streaming.Saved(Path(folder), self._settled(), self._rules, weights_only=weights_only)
        if len(saved.shards) > 1 or saved.manifest["runs"] != self._runs():
            fix = "load it with a ShardedBuffer, of one rank if you like"
            raise ContractError("is the checkpoint of a sharded buffer", "state", path=str(folder), fix=fix)
        pieces = [Piece(0, 0, min(saved.shards[0]["added"], self.capacity))]
        if self._storage is not None:
            saved.rehearse(pieces)

        def fill(sampler: PrioritizedSampler) -> tuple[Storage | None, Rules]:
            sampler._take_counters(saved.manifest, saved.shards[0])
            return saved.restore(pieces, sampler)

        self._refill(fill)

    def _runs(self) -> list[list[int]]:
        """This ring, as a sharded buffer would describe it."""
        return [[0, self.capacity, 0]]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the sampler's state and of every row, on the CPU.

        It loads with `weights_only=True` unless a cell or shared value is an opaque object, such as an image.
        """
        return self._state(plain.Encoder(self.device))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the state of a buffer with the same settings, schema and fields."""
        classes = [self._rules.schema] if self._rules.schema else []
        self._load_state(state, classes, self._sampler._emptied(Journal()))

    # The storage holds parsed batches, which don't pickle. The classes go along so that pickle imports them.
    def __getstate__(self) -> dict[str, Any]:
        state = self._state(encoder := plain.Encoder(self.device))
        return {"attributes": {**vars(self), "_storage": None}, "state": state, "classes": encoder.classes}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._load_state(pickled["state"], pickled["classes"], self._sampler._emptied(Journal()))

"""A prioritized sampler together with the rows that it draws."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..base.eager import eager
from ..batch.rules import FieldMarkers, Rules
from . import checkpoint, declarations, plain
from .arguments import Integers, Reals
from .sampler import Draw, PrioritizedSampler
from .storage import Addition, Storage

Batch = TypeVar("Batch")

_FORMAT = "batchpact.PrioritizedBuffer"
# What each version of the state holds. Version 1 does not say what its markers' arguments were.
_VERSIONS = [("sampler", "kinds", "batches"), ("sampler", "kinds", "batches", "markers")]


class PrioritizedBuffer(Generic[Batch]):
    """A ring of rows, drawn as `PrioritizedSampler` draws them, in the container that they were added in.

    The first batch fixes the contract. Rows are copied on the way in and out, and stay on their own device:
    `device` is where the priorities and draws live. A call that raises `ContractError` has changed nothing.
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
    ) -> None:
        self._sampler = PrioritizedSampler(
            capacity, alpha=alpha, seed=seed, max_priority=max_priority, device=device
        )
        # The storage checks ids itself, against every row that it holds.
        self._rules = Rules(schema, fields, ids_may_repeat=True)
        self._storage: Storage | None = None

    @property
    def capacity(self) -> int:
        return self._sampler.capacity

    @property
    def device(self) -> torch.device:
        return self._sampler.device

    @property
    def stale_updates(self) -> int:
        """How many entries `update` has skipped because their slot had been overwritten."""
        return self._sampler.stale_updates

    def __len__(self) -> int:
        return len(self._sampler)

    def __repr__(self) -> str:
        return repr(self._sampler).replace(type(self._sampler).__name__, type(self).__name__)

    @eager
    def add(self, batch: Batch, priorities: Reals | None = None) -> Tensor:
        """Store a batch over the oldest rows, and return its slots. See `PrioritizedSampler.add`."""
        start = self._sampler._added % self.capacity
        addition = Addition(self._storage, batch, start, capacity=self.capacity, rules=self._rules)
        indices = self._sampler.add(addition.rows, priorities)
        self._storage = addition.commit()
        return indices

    @eager
    def sample(self, n: int, *, beta: float = 0.4) -> tuple[Batch, Draw]:
        """Draw `n` rows. A repeated row gets a fresh id, and Reduced fields are None."""
        draw = self._sampler.sample(n, beta=beta)
        assert self._storage is not None  # the sampler has mass
        return self._storage.read(draw.indices.numpy(force=True)), draw

    def update(self, indices: Integers, priorities: Reals, *, stamps: Integers | None = None) -> None:
        """Set priorities. See `PrioritizedSampler.update`."""
        self._sampler.update(indices, priorities, stamps=stamps)

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write the sampler's files for `batchpact compare-per`."""
        self._sampler.dump(folder, step)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the sampler's state and of every row, on the CPU.

        It loads with `weights_only=True` unless a cell or shared value is an opaque object, such as an image.
        """
        return self._state(plain.Encoder(self.device))

    @eager
    def _state(self, encoder: plain.Encoder) -> dict[str, Any]:
        storage = self._storage
        contents = {
            "sampler": self._sampler.state_dict(),
            "kinds": storage.kinds() if storage else {},
            "batches": [encoder.encode(batch) for batch in storage.batches()] if storage else [],
            "markers": declarations.arguments_of(storage),
        }
        state = {"format": _FORMAT, "version": len(_VERSIONS), **contents}
        return state | {"checksum": _checksum(state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the state of a buffer with the same settings, schema and fields."""
        self._load(state, [self._rules.schema] if self._rules.schema else [])

    @eager
    def _load(self, state: Mapping[str, Any], classes: Iterable[type]) -> None:
        checkpoint.check_header(state, _FORMAT, [[*keys, "checksum"] for keys in _VERSIONS])
        sampler = copy.copy(self._sampler)
        sampler.load_state_dict(state["sampler"])
        checkpoint.require_unchanged(state, _checksum(state))
        decoder, storage, rules = plain.Decoder(self.device, classes), None, self._rules
        for stored in state["batches"]:
            batch, start = decoder.decode(stored), storage.count if storage else 0
            rules = declarations.as_saved(rules, batch, state["kinds"]) if storage is None else rules
            storage = Addition(
                storage, batch, start, capacity=self.capacity, rules=rules, from_buffer=True
            ).commit()
        declarations.require_same(storage, state["kinds"], state.get("markers", {}))
        self._sampler, self._storage, self._rules = sampler, storage, rules

    # The storage holds parsed batches, which don't pickle. The classes go along so that pickle imports them.
    def __getstate__(self) -> dict[str, Any]:
        encoder = plain.Encoder(self.device)
        return {
            "attributes": {**vars(self), "_storage": None},
            "state": self._state(encoder),
            "classes": encoder.classes,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._load(pickled["state"], pickled["classes"])


def _checksum(state: Mapping[str, Any]) -> int:
    _, *keys = _VERSIONS[state["version"] - 1]
    return plain.checksum([state["sampler"]["checksum"], *(state[key] for key in keys)])

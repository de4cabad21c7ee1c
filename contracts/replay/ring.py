"""What a buffer does within its own process: take rows, and give or take its state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..base.eager import eager
from ..base.errors import ContractError
from ..batch.rules import Rules
from . import arguments, checkpoint, declarations, plain, rows
from .arguments import Reals
from .journal import Journal
from .priorities import Priorities
from .storage import Addition, Storage, checked

Batch = TypeVar("Batch")
Sampler = TypeVar("Sampler", bound=Priorities)

_FORMAT = "batchpact.PrioritizedBuffer"
# What each version of the state holds. Version 1 does not say what its markers' arguments were.
_VERSIONS = [("sampler", "kinds", "batches"), ("sampler", "kinds", "batches", "markers")]


class Ring(Generic[Batch, Sampler]):
    """Each public method starts with `_settled()`, so that none sees half of a change."""

    _sampler: Sampler
    _rules: Rules
    _storage: Storage | None = None

    def _settled(self) -> Sampler:
        self._sampler._journal.finish()
        return self._sampler

    @property
    def capacity(self) -> int:
        return self._sampler.capacity

    @property
    def device(self) -> torch.device:
        return self._sampler.device

    @property
    def stale_updates(self) -> int:
        """How many entries `update` has skipped because their slot had been overwritten."""
        return self._settled().stale_updates

    def __len__(self) -> int:
        return len(self._settled())

    def __repr__(self) -> str:
        return self._settled()._describe(self)

    @eager
    def add(self, batch: Batch, priorities: Reals | None = None) -> Tensor:
        """Store a batch over the oldest rows, and return its slots. For one transition, use `add_row`.

        Without `priorities`, the rows get the default one: see `PrioritizedSampler.add`.
        """
        sampler, storage = self._settled(), self._storage
        start = sampler._added % sampler._capacity
        if storage and (found := storage.quick.of_batch(batch)):
            addition = Addition(storage, start, *found)
        else:
            try:
                addition = checked(storage, batch, start, sampler._capacity, self._rules)
            except ContractError as error:
                _point_to_add_row(error)
                raise
        return sampler._tree.on_device(self._commit(addition, priorities))

    @eager
    def add_row(self, row: Any, priority: float | Tensor | None = None) -> int:
        """Store one row, given as a mapping, dataclass or NamedTuple with no batch axis. Returns its slot.

        The first is stored as `collate([row])`. Later ones join the container and the dtypes that are there.
        """
        sampler, storage = self._settled(), self._storage
        start = sampler._added % sampler._capacity
        given = None if priority is None else [arguments.real("priority", priority, 0, sampler._limit)]
        if storage and (puts := storage.quick.of_row(row)):
            addition = Addition(storage, start, 1, puts, has_row_axis=False)
        else:
            rules = storage.rules_for_rows() if storage else self._rules
            batch = rows.batch_of(row, rules, storage.model if storage else None)
            addition = checked(storage, batch, start, sampler._capacity, self._rules, is_row=True)
            if addition.storage is None or not addition.rows:
                raise ContractError("the row has no per-row field, so there is nothing to store", "rows")
            addition.storage.quick.row_classes.add(type(row))
        return int(self._commit(addition, given)[0])

    def _commit(self, addition: Addition, priorities: Reals | None) -> Any:
        def store() -> None:
            self._storage = addition.commit()

        return self._sampler._fill(addition.rows, priorities, store)

    @eager
    def _state(self, encoder: plain.Encoder) -> dict[str, Any]:
        sampler, storage = self._settled(), self._storage
        contents = {
            "sampler": sampler._state(),
            "kinds": storage.kinds() if storage else {},
            "batches": list(map(encoder.encode, storage.batches(0, storage.count))) if storage else [],
            "markers": declarations.arguments_of(storage),
        }
        state = {"format": _FORMAT, "version": len(_VERSIONS), **contents}
        return state | {"checksum": _checksum(state)}

    @eager
    def _load_state(self, state: Mapping[str, Any], classes: Iterable[type], sampler: Sampler) -> None:
        """Fill an empty sampler and a new storage, and only then replace those that are there."""
        checkpoint.check_header(state, _FORMAT, [[*keys, "checksum"] for keys in _VERSIONS])
        sampler._take_state(state["sampler"])
        checkpoint.require_unchanged(state, _checksum(state))
        decoder = plain.Decoder(self.device, classes)
        loader = declarations.Loader(self._rules, self.capacity, state["kinds"], state.get("markers", {}))
        for stored in state["batches"]:
            loader.add(decoder.decode(stored))
        storage, rules = loader.finish()
        vars(self).update(_sampler=sampler, _storage=storage, _rules=rules)  # nothing can interrupt one step

    def _refill(self, fill: Callable[[Sampler], tuple[Storage | None, Rules]]) -> None:
        """Free the rows, and have `fill` read others. If that is interrupted, the next call does it again."""
        journal = self._sampler._journal

        def change(lasting: type[Exception]) -> None:
            self._storage = None
            sampler = self._sampler = self._sampler._emptied(journal)
            counters = vars(sampler).copy()
            try:
                storage, rules = fill(sampler)
            except lasting:
                # Another try would fail too, so the buffer is left empty, with nothing to redo.
                vars(sampler).update(counters)
                self._sampler = sampler._emptied(Journal())
                raise
            vars(self).update(_sampler=sampler, _storage=storage, _rules=rules)

        # Any other exception may be a signal handler's, so it counts as lasting only when it comes again.
        journal.apply(lambda: change(ContractError), lambda: change(Exception), is_long=True)


def _checksum(state: Mapping[str, Any]) -> int:
    _, *keys = _VERSIONS[state["version"] - 1]
    return plain.checksum([state["sampler"]["checksum"], *(state[key] for key in keys)])


def _point_to_add_row(error: ContractError) -> None:
    """One transition looks like a batch whose fields disagree on their rows, or whose numbers are shared."""
    if error.kind in ("rows", "shared", "shape") and error.path:
        advice = "if this is a single transition, use add_row"
        error.fix = f"{error.fix}; {advice}" if error.fix else advice

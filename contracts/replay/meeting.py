"""The first step of a sharded buffer's collective calls: a few numbers from each rank."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...triton_kernels.sum_tree import Longs
from ..base.errors import ContractError
from ..distributed.blame import majority_first
from ..distributed.call import Call
from .shard import Shard


class Meeting:
    """Call `tell` inside `step`. After it, the arrays have an entry for each rank."""

    totals: Longs
    added: Longs
    has_new_contract: bool

    def __init__(self, call: Call) -> None:
        self._call = call
        self._same: Mapping[str, Any] = {}
        self._numbers = [0, 0, 0]

    def tell_only(self, same: Mapping[str, Any]) -> None:
        """Name the values that all ranks must share."""
        self._same = same

    def tell(self, shard: Shard, same: Mapping[str, Any], *, has_new_contract: bool = False) -> None:
        self.tell_only(
            {
                **shard._settings(),
                "seed": shard._seed,
                "default_priority": shard._default_priority,
                "the number of draws": shard._draws,
                "the order of the slots": shard.slots.digest,
                **same,
            }
        )
        self._numbers = [has_new_contract, shard._tree.total, shard._added]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self._call.step() as step:
            yield
            digest = hashlib.blake2b(repr(self._same).encode(), digest_size=7).digest()
            is_new, total, added = self._numbers
            step.note = [2 * int.from_bytes(digest, "little") + is_new, total, added]
        packed, self.totals, self.added = np.array(step.notes).T
        digests, self.has_new_contract = packed // 2, bool((packed % 2).any())
        if (digests != digests[0]).any():
            self._name_the_difference()

    def _name_the_difference(self) -> None:
        told = dict(zip(self._call.link.ranks, self._call.exchange(self._same), strict=True))
        for name in self._same:
            values = {rank: same[name] for rank, same in told.items()}
            model = next(iter(majority_first(values)))
            for rank, value in values.items():
                if value != values[model]:
                    raise ContractError(
                        f"is {value!r} on rank {rank}, but {values[model]!r} on rank {model}",
                        "argument",
                        path=name,
                        shard=rank,
                        expected=values[model],
                        found=value,
                        fix="construct, load and call the buffer alike on every rank",
                    )

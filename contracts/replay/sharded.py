"""One prioritized buffer, whose rows are spread over the ranks of a process group."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...triton_kernels import sum_tree
from ...triton_kernels.copies import upload
from ...triton_kernels.sum_tree import Longs
from ..base.eager import eager
from ..base.errors import ContractError
from ..batch.rules import FieldMarkers, Rules
from ..batch.signature import layout_digest, signature_of
from ..batch.tree import parse
from ..distributed.blame import Blamed, blame_the_odd_rank
from ..distributed.call import Call
from ..distributed.delivery import deliver
from ..distributed.link import Link
from ..distributed.parcels import Parcel, pack, unpack
from . import arguments, checkpoint, plain, streaming
from . import folder as on_disk
from .arguments import Integers, Reals
from .journal import Journal
from .meeting import Meeting
from .priorities import MAX_SIZE, DefaultPriority
from .ring import Batch, Ring
from .sampler import Draw
from .shard import Shard
from .slots import Piece, Slots
from .storage import Storage, merged, with_room_for

_FORMAT = "batchpact.ShardedBuffer"
_STATE = ["rank", "world_size", "runs", "largest_elsewhere", "buffer"]
_HOST = torch.device("cpu")


class ShardedBuffer(Ring[Batch, Shard]):
    """Draws what one `PrioritizedBuffer` would, if it held the shards of all ranks end to end.

    `capacity` is each rank's, and rank `r` of the group owns the slots from `r * capacity` on. `sample`,
    `update`, `save` and `load` are collective: if one fails on any rank, it raises on all. The rest is local.
    """

    def __init__(
        self,
        capacity: int,
        *,
        group: dist.ProcessGroup | None = None,
        schema: type | None = None,
        fields: FieldMarkers | None = None,
        alpha: float = 0.6,
        seed: int = 0,
        max_priority: float = 1e6,
        device: torch.device | str | int = "cpu",
        default_priority: DefaultPriority = "largest_seen",
    ) -> None:
        link = Link(group)
        self._group = group
        self._sampler = Shard(
            capacity,
            link.ranks.index(link.rank),
            len(link.ranks),
            alpha=alpha,
            seed=seed,
            max_priority=max_priority,
            device=device,
            default_priority=default_priority,
        )
        self._rules = Rules(schema, fields, ids_may_repeat=True)

    @eager
    def sample(self, n: int, *, beta: float = 0.4, shuffle: bool = False) -> tuple[Batch, Draw]:
        """Draw `n` rows for each rank. Rank `r` gets the `r`-th part of one draw of them all."""
        call = Call("sample", self._group)
        with (meeting := Meeting(call)).step():
            shard = self._settled()
            n = arguments.integer("n", n, 1, MAX_SIZE // shard.count)
            beta = arguments.real("beta", beta, 0, 1)
            shuffle = arguments.one_of("shuffle", shuffle, False, True)
            is_new = bool(self._storage and not self._storage.is_agreed)
            meeting.tell(shard, {"n": n, "beta": beta, "shuffle": shuffle}, has_new_contract=is_new)
        if meeting.has_new_contract:
            self._agree_on_contract(call)

        with call.step() as step:
            total, ends = int(meeting.totals.sum()), meeting.totals.cumsum()
            shard._require_mass(total, int(np.minimum(meeting.added, self.capacity).sum()))
            points = sum_tree.points(
                shard._tree, total, n * shard.count, seed=shard._seed, draw=shard._draws, shuffle=shuffle
            )
            holders = ends.searchsorted(points, "right")
            entries = np.flatnonzero(holders == shard.index)
            slots, masses = shard.owners(points[entries] - (ends - meeting.totals)[shard.index])
            positions, stamps = shard.slots.locate(slots, meeting.added)
            parcels = self._parcels(call.link, entries // n, positions, np.stack([slots, stamps, masses]))
            step.note = [
                int(masses.min(initial=total)),
                shard.largest_own_priority(),
                shard.largest_own_mass(),
            ]
        least, *largest = np.array(step.notes).T

        holders = holders.reshape(-1, n)[shard.index]
        senders = [call.link.ranks[index] for index in np.unique(holders)]
        parcels = deliver(call, parcels, senders)
        with call.step():
            batches, numbers = zip(*(unpack(parcels.pop(rank)) for rank in senders), strict=True)
            order = holders.argsort(kind="stable").argsort()
            try:
                batch: Batch = merged(batches, self._rules, order)
            except ContractError as error:
                error._name_ranks(senders)
                raise Blamed(error) from None
            slots, stamps, masses = np.concatenate(numbers, axis=1)[:, order]
            weights = sum_tree.weights(masses, int(least.min()), beta)
            draw = Draw(*(upload(array, self.device) for array in (slots, weights, stamps)))
        shard._draws, shard._last_indices = shard._draws + 1, positions
        shard.hear(*largest)
        return batch, draw

    def _parcels(self, link: Link, receivers: Longs, positions: Longs, numbers: Longs) -> dict[int, Parcel]:
        """For each rank that gets rows of this one, those rows and their columns of `numbers`."""
        if self._storage is None or not len(positions):
            return {}
        indices, sizes = np.unique(receivers, return_counts=True)
        batches = self._storage.read_in_parts(positions, sizes.tolist())
        return {
            link.ranks[index]: pack((batch, columns), link.host_wire, link.device_wire)
            for index, batch, columns in zip(
                indices, batches, np.split(numbers, sizes.cumsum()[:-1], axis=1), strict=True
            )
        }

    def _agree_on_contract(self, call: Call) -> None:
        """Hold the ranks' first batches against each other now, and not when a draw happens to mix them."""
        with call.step():
            own = self._storage and signature_of(self._storage.model)
        told = dict(zip(call.link.ranks, call.exchange(own), strict=True))
        with call.step():
            signatures = {rank: signature for rank, signature in told.items() if signature}
            kinds = {rank: layout_digest(signature) for rank, signature in signatures.items()}
            blame_the_odd_rank(lambda shards: parse(shards, Rules(ids_may_repeat=True)), signatures, kinds)
        self._share_fields(call)
        if self._storage:
            self._storage.is_agreed = True

    def _share_fields(self, call: Call) -> None:
        """Give every shard the Fill fields that any has, so that all ranks' samples have the same fields."""
        link, storage = call.link, self._storage
        told = call.exchange(storage and frozenset(storage.kinds()))
        holders = {rank: paths for rank, paths in zip(link.ranks, told, strict=True) if paths}
        senders = sorted({paths: rank for rank, paths in holders.items()}.values())
        if len(senders) < 2:
            return
        with call.step():
            parcels = {}
            if storage and link.rank in senders:
                parcels = dict.fromkeys(holders, pack(storage.model.first, link.host_wire, link.device_wire))
        parcels = deliver(call, parcels, senders if storage else [])
        with call.step():
            for rank in senders:
                storage = storage and with_room_for(unpack(parcels[rank]), storage)
        self._storage = storage

    @eager
    def update(self, indices: Integers, priorities: Reals, *, stamps: Integers | None = None) -> None:
        """Set the priorities of any rank's slots. Of several for one slot, the last rank's last wins.

        A rank with nothing to update passes empty lists. See `PrioritizedSampler.update`.
        """
        call = Call("update", self._group)
        with (meeting := Meeting(call)).step():
            shard = self._settled()
            slots = sum_tree.on_host(arguments.integers("indices", indices, _HOST))
            bits = sum_tree.on_host(arguments.priorities(priorities, _HOST, len(slots)))
            given = None if stamps is None else arguments.integers("stamps", stamps, _HOST, len(slots))
            meeting.tell(shard, {})
        with call.step() as step:
            whole = shard.slots.total
            _, current = shard.slots.locate(slots.clip(0, whole - 1), meeting.added)
            arguments.require_sound(
                slots,
                bits,
                given,
                current,
                capacity=whole,
                filled="one that add returned",
                limit=shard._limit,
            )
            live = np.stack([slots, bits], axis=1)[slice(None) if given is None else given == current]
            holders = live[:, 0] // self.capacity
            outgoing = live[holders.argsort(kind="stable")], np.bincount(holders, minlength=shard.count)
            step.note = [len(slots) - len(live), int(live[:, 1].max(initial=shard.largest_own_priority()))]
        stale, largest = np.array(step.notes)[:, :2].T
        shard.write(*call.link.all_to_all(*outgoing).T)
        shard._stale_updates += int(stale.sum())
        shard.hear(largest, self._largest_masses(call))

    def _largest_masses(self, call: Call) -> Longs | None:
        if self._sampler._default_priority != "largest_stored":
            return None
        with call.step() as step:
            step.note = [self._sampler.largest_own_mass()]
        return np.array([note[0] for note in step.notes])

    @eager
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one checkpoint of all shards, to a folder that all ranks share."""
        call = Call("save", self._group)
        with (meeting := Meeting(call)).step():
            shard, path = self._settled(), Path(folder)
            meeting.tell(shard, {})
        with contextlib.ExitStack() as stack:
            with call.step():
                name = stack.enter_context(on_disk.saving(path)).name if shard.index == 0 else None
            parts = path / call.exchange(name)[0]
            with call.step():
                if not parts.is_dir():
                    problem = "is not the folder that the first rank saves to"
                    fix = "give every rank the same folder, on a file system that they share"
                    raise ContractError(problem, "argument", path=str(path), fix=fix)
                entry = streaming.write_shard(parts, shard.index, shard, self._storage)
            entries = call.exchange(entry)
            with call.step():
                if shard.index == 0:
                    contents = {**shard._shared_counters(), "runs": shard.slots.runs, "shards": entries}
                    on_disk.commit(parts, contents)
                    stack.close()

    @eager
    def load(self, folder: str | os.PathLike[str], *, weights_only: bool = True) -> None:
        """Continue from a checkpoint of the same total capacity: any world size's, or a plain buffer's.

        Every row keeps its slot and its stamp. See `PrioritizedBuffer.load`.
        """
        call = Call("load", self._group)
        with (meeting := Meeting(call)).step():
            saved = streaming.Saved(Path(folder), self._settled(), self._rules, weights_only=weights_only)
            slots, pieces, counters = self._share_of(saved)
            saved.rehearse(pieces)
            default = self._sampler._default_priority  # it decides which collectives follow
            meeting.tell_only({"the checkpoint": saved.manifest["parts_in"], "default_priority": default})

        def fill(shard: Shard) -> tuple[Storage | None, Rules]:
            shard.slots = slots
            shard._take_counters(saved.manifest, counters)
            return saved.restore(pieces, shard)

        with call.step():
            self._refill(fill)
        masses = self._largest_masses(call)
        if len(saved.shards) != self._sampler.count:
            self._sampler.hear(np.zeros(1, np.int64), masses)

    def _share_of(self, saved: streaming.Saved) -> tuple[Slots, list[Piece], Mapping[str, Any]]:
        """The buffer's slots, the saved rows that this rank takes, and its own counters."""
        index, added = self._sampler.index, [entry["added"] for entry in saved.shards]
        slots = Slots(saved.manifest["settings"]["capacity"], saved.manifest["runs"])
        if slots.capacity == self.capacity:
            return slots, [Piece(index, 0, min(added[index], self.capacity))], saved.shards[index]
        slots, pieces = slots.cut_again(added, self.capacity)
        counters = {
            "added": sum(piece.stop - piece.start for piece in pieces[index]),
            "largest_priority": max(entry["largest_priority"] for entry in saved.shards),
            "last_indices": [],
        }
        return slots, pieces[index], counters

    def dump(self, folder: str | os.PathLike[str], step: int) -> None:
        """Write this rank's tree and drawn slots for `batchpact compare-per`, in the subfolder `rank_N`."""
        shard = self._settled()
        shard._dump(Path(folder) / f"rank_{shard.index}", step)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's shard. It loads on the same rank of a group of the same size."""
        shard = self._settled()
        values = [shard.index, shard.count, list(map(list, shard.slots.runs)), shard.largest_elsewhere]
        contents = dict(zip(_STATE, [*values, self._state(plain.Encoder(self.device))], strict=True))
        return {"format": _FORMAT, "version": 1, **contents, "checksum": _checksum(contents)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from this rank's `state_dict`. All ranks must load theirs before the next collective."""
        shard = self._settled()._emptied(Journal())
        checkpoint.check_header(state, _FORMAT, [[*_STATE, "checksum"]])
        checkpoint.require_unchanged(state, _checksum(state))
        if (found := (state["rank"], state["world_size"])) != (shard.index, shard.count):
            raise ContractError(
                "is the shard of another rank or world size",
                "state",
                path="state",
                expected=f"rank {shard.index} of {shard.count}",
                found="rank {} of {}".format(*found),
                fix="use save and load, which work across world sizes",
            )
        shard.slots, shard.largest_elsewhere = Slots(self.capacity, state["runs"]), state["largest_elsewhere"]
        self._load_state(state["buffer"], [self._rules.schema] if self._rules.schema else [], shard)

    def __getstate__(self) -> Any:
        raise TypeError("a ShardedBuffer belongs to its process group, and can't be pickled: use save")


def _checksum(state: Mapping[str, Any]) -> int:
    """The buffer's state has a checksum of its own, which this one covers."""
    inner = state["buffer"].get("checksum") if isinstance(state["buffer"], Mapping) else None
    return zlib.crc32(ascii([*(state[key] for key in _STATE[:-1]), inner]).encode())

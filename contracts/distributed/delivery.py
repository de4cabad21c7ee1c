"""Send batches between ranks, as parcels, within a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..batch.rules import Rules
from ..batch.tree import parse_one
from ..values import show
from .call import Call
from .link import Link
from .parcels import Parcel, new_buffer, pack


def pack_batch(batch: Any, rules: Rules, link: Link) -> Parcel:
    """A rank's own part is packed too, so that all parts come out alike: detached, and on its own device."""
    try:
        return pack(batch, link.host_wire, link.device_wire)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        for at, column in parse_one(batch, rules, judge="nothing").live_columns():
            try:
                pack(value := at.values[column.index][0], link.host_wire, link.device_wire)
            except Exception as cause:
                raise column.error(
                    f"cannot be sent: {type(cause).__name__}: {cause}",
                    "value",
                    None,
                    found=show(value),
                    fix="leave it out of the batch, or make it picklable",
                ) from cause
        raise


def deliver(call: Call, outgoing: dict[int, Parcel], senders: Sequence[int]) -> dict[int, Parcel]:
    """Send parcels by rank, and return those of `senders`. Empties `outgoing`, which frees the buffers."""
    link = call.link
    kept = {link.rank: outgoing.pop(link.rank)} if link.rank in outgoing else {}
    sizes = {
        rank: torch.empty(2, dtype=torch.int64, device=link.host_wire) for rank in senders if rank not in kept
    }
    link.transfer(
        {
            rank: torch.tensor(list(map(len, parcel)), device=link.host_wire)
            for rank, parcel in outgoing.items()
        },
        sizes,
    )
    # A step of its own: a rank that runs out of memory here must say so before the others start to send.
    with call.step() as step:
        wires = link.host_wire, link.device_wire
        incoming = {rank: Parcel(*map(new_buffer, size.tolist(), wires)) for rank, size in sizes.items()}
        step.note = [any(len(parcel.device) for parcel in incoming.values())]
    link.transfer(_lane(outgoing, "host"), _lane(incoming, "host"))
    if any(note[0] for note in step.notes):
        link.connect_devices()
        link.transfer(_lane(outgoing, "device"), _lane(incoming, "device"))
    outgoing.clear()
    return incoming | kept


def _lane(parcels: Mapping[int, Parcel], name: str) -> dict[int, torch.Tensor]:
    return {rank: getattr(parcel, name) for rank, parcel in parcels.items()}

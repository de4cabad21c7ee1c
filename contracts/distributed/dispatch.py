"""`scatter` and `gather`: `split` and `concat`, with the parts on different ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..base.errors import ContractError
from ..batch.operations import concat, split
from ..batch.rules import FieldMarkers, Rules
from ..batch.signature import fingerprint, require_joinable, signature_of
from ..batch.tree import parse_one, require_local
from ..values import show
from .blame import Blamed, blame_the_odd_rank
from .call import Call
from .link import Link
from .parcels import Parcel, new_buffer, pack, unpack

Batch = TypeVar("Batch")


@torch.no_grad()
def scatter(
    batch: Batch | None,
    *,
    src: int = 0,
    group: dist.ProcessGroup | None = None,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
    sizes: Sequence[int] | None = None,
) -> Batch:
    """Split the batch of rank `src`, and return this rank's part. The other ranks pass None.

    The parts follow the group's order and differ by at most one row, unless `src` gives their `sizes`.
    """
    call = Call("scatter", group)
    link, parcels = call.link, {}
    with call.step():
        rules = Rules(schema, fields)
        if call.choose_root(src) == (batch is None):
            raise ContractError(
                f"scatter takes the batch on rank {call.root}, and None on the others",
                "argument",
                expected="a batch" if batch is None else "None",
                found=show(batch),
            )
        if batch is not None:
            if sizes is not None and len(sizes) != len(link.ranks):
                raise ContractError(
                    "sizes has one entry per rank", "argument", expected=len(link.ranks), found=len(sizes)
                )
            # Cutting a DTensor is a collective, which the other ranks would never join.
            require_local(parse_one(batch, rules), "be sent")
            parts = split(batch, len(link.ranks) if sizes is None else sizes, schema=schema, fields=fields)
            # Each part is let go once it is packed.
            parcels = {rank: _pack(parts.pop(0), rules, link) for rank in link.ranks}
    parcels = _deliver(call, parcels, senders=[call.root])
    with call.step():
        part: Batch = unpack(parcels[call.root])
    return part


@torch.no_grad()
def gather(
    batch: Batch,
    *,
    dst: int = 0,
    group: dist.ProcessGroup | None = None,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
) -> Batch | None:
    """Join every rank's batch, in the group's order, on rank `dst`. The other ranks get None."""
    call = Call("gather", group)
    link, merged = call.link, None
    # As in concat, a lone array is a batch of one nameless field.
    own = {"": batch} if isinstance(batch, (torch.Tensor, np.ndarray)) else batch
    with call.step():
        is_dst, rules = call.choose_root(dst), Rules(schema, fields)
        require_local(parse_one(own, rules), "be sent")
        parcels = {call.root: _pack(own, rules, link)}
    parcels = _deliver(call, parcels, senders=link.ranks if is_dst else [])
    with call.step():
        if is_dst:
            shards = {rank: unpack(parcels.pop(rank)) for rank in link.ranks}
            merged = _merge(shards, rules, lambda: concat(shards.values(), schema=schema, fields=fields))
            merged = merged if own is batch else merged[""]
    return merged


def _pack(batch: Any, rules: Rules, link: Link) -> Parcel:
    """A rank's own part is packed too, so that all parts come out alike: detached, and on its own device."""
    try:
        return pack(batch, link.host_wire, link.device_wire)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        for at, column in parse_one(batch, rules).live_columns():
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


def _deliver(call: Call, outgoing: dict[int, Parcel], senders: Sequence[int]) -> dict[int, Parcel]:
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


def _merge(shards: Mapping[int, Any], rules: Rules, join: Callable[[], Batch]) -> Batch:
    try:
        return join()
    except ContractError as error:
        kinds = {rank: fingerprint(signature_of(parse_one(shard, rules))) for rank, shard in shards.items()}
        blame_the_odd_rank(lambda ordered: require_joinable(ordered, rules), shards, kinds)
        # The shards agree, so it is the result that could not be built.
        if error.shard is None:
            raise
        error._name_ranks(list(shards))
        raise Blamed(error) from None

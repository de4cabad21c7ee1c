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
from ..batch.signature import layout_digest, require_joinable, signature_of
from ..batch.tree import parse_one, require_local
from ..values import show
from .blame import Blamed, blame_the_odd_rank
from .call import Call
from .delivery import deliver, pack_batch
from .parcels import unpack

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

    The parts follow the group's order and differ by at most one row, unless `src` gives their `sizes`
    or the batch has Groups, which stay whole.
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
            require_local(parse_one(batch, rules, judge="nothing"), "be sent")
            parts = split(batch, len(link.ranks) if sizes is None else sizes, schema=schema, fields=fields)
            # Each part is let go once it is packed.
            parcels = {rank: pack_batch(parts.pop(0), rules, link) for rank in link.ranks}
    parcels = deliver(call, parcels, senders=[call.root])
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
        require_local(parse_one(own, rules, judge="part"), "be sent")
        parcels = {call.root: pack_batch(own, rules, link)}
    parcels = deliver(call, parcels, senders=link.ranks if is_dst else [])
    with call.step():
        if is_dst:
            shards = {rank: unpack(parcels.pop(rank)) for rank in link.ranks}
            merged = _merge(shards, rules, lambda: concat(shards.values(), schema=schema, fields=fields))
            merged = merged if own is batch else merged[""]
    return merged


def _merge(shards: Mapping[int, Any], rules: Rules, join: Callable[[], Batch]) -> Batch:
    try:
        return join()
    except ContractError as error:
        kinds = {
            rank: layout_digest(signature_of(parse_one(shard, rules, judge="nothing")))
            for rank, shard in shards.items()
        }
        blame_the_odd_rank(lambda ordered: require_joinable(ordered, rules, judge="nothing"), shards, kinds)
        # The shards agree, so it is the result that breaks a rule or could not be built.
        if error.shard is None:
            # What is wrong with the batch as a whole is no rank's fault. What failed here is this rank's.
            alike = dict.fromkeys(shards)
            blame_the_odd_rank(lambda ordered: require_joinable(ordered, rules), shards, alike)
            raise
        error._name_ranks(list(shards))
        raise Blamed(error) from None

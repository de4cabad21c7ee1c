"""`agree`: hold every rank's batch against the others', without moving any."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ..base.errors import ContractError
from ..batch.rules import FieldMarkers, Rules
from ..batch.signature import Signature, describe, layout_digest, needs_the_others, require_whole_batch
from ..batch.tree import parse
from ..values import show
from ..values.digests import digest, snapshot
from ..values.equality import Parts, Text, first_difference
from .blame import Blamed, blame_the_odd_rank, majority_first
from .call import Call

_NOT_GIVEN = Text("not given")


def agree(
    batch: Any,
    *,
    group: dist.ProcessGroup | None = None,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
    same: Mapping[str, Any] | None = None,
) -> None:
    """Raise on every rank unless each rank's batch is sound, and their layouts and shared values agree.

    `same` holds further values that all ranks must share, by name: `same={"micro_batches": n}`.
    Row counts may differ, and row ids are not compared. Where all is alike, this is one small collective.
    Groups may span ranks, so their ids are exchanged.
    """
    call = Call("agree", group)
    with call.step() as step:
        signature, values = describe(batch, schema=schema, fields=fields), _snapshots(same)
        message = pickle.dumps((signature, values))
        is_open = needs_the_others(signature)
        summary = digest([layout_digest(signature), Parts("", values), is_open])
        step.note = (len(message), *struct.unpack("<2q", summary))
    if len({tuple(note[1:]) for note in step.notes}) == 1 and not is_open:
        return
    # Digests that differ prove nothing yet: a rank may lack a field that has a Fill, say.
    messages = call.link.all_gather_bytes(message, [note[0] for note in step.notes])
    ranks = call.link.ranks
    with call.step():
        if call.link.rank == ranks[0]:
            signatures, snapshots = zip(*map(pickle.loads, messages), strict=True)
            _require_alike(dict(zip(ranks, signatures, strict=True)))
            _require_same(dict(zip(ranks, snapshots, strict=True)))
            try:
                require_whole_batch(signatures)
            except ContractError as error:
                error._name_ranks(ranks)
                raise Blamed(error) from None


def _snapshots(same: Mapping[str, Any] | None) -> dict[str, Any]:
    if same is None:
        return {}
    if not (isinstance(same, Mapping) and all(isinstance(name, str) for name in same)):
        raise TypeError(f"same must map names to values, as in {{'micro_batches': 4}}, not be {show(same)}")
    return {name: snapshot(value) for name, value in same.items()}


def _require_alike(signatures: Mapping[int, Signature]) -> None:
    # The digest leaves row ids out, and the verdict must not depend on whether the digests were equal.
    rules = Rules(ids_may_repeat=True)
    kinds = {rank: layout_digest(signature) for rank, signature in signatures.items()}
    blame_the_odd_rank(lambda shards: parse(shards, rules), signatures, kinds)


def _require_same(snapshots: Mapping[int, Mapping[str, Any]]) -> None:
    for name in sorted({name for named in snapshots.values() for name in named}):
        values = {rank: named.get(name, _NOT_GIVEN) for rank, named in snapshots.items()}
        model, *others = majority_first({rank: digest(value) for rank, value in values.items()})
        for rank in others:
            if difference := first_difference(values[model], values[rank]):
                error = ContractError(
                    f"is {difference.right!r} on rank {rank}, but {difference.left!r} on rank {model}",
                    "shared",
                    path=name + difference.path,
                    shard=rank,
                    expected=difference.left,
                    found=difference.right,
                    fix="every rank must pass the same value in `same`",
                )
                raise Blamed(error)

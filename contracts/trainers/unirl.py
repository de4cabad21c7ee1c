"""UniRL's batches. Its own operations keep the first shard's shared values, skip a shard that lacks a field,
and pass on whole any field whose length is not the batch's.
"""

from __future__ import annotations

import collections
from typing import Any

import torch

from ..base.errors import ContractError
from ..batch.rules import Rules
from ..batch.signature import require_joinable
from ..markers import RowIds
from ..watching.call import RETURN, Call, Steps
from ..watching.requirements import NOTHING_DECLARED, require_sound

_IDS = Rules(fields={"sample_ids": RowIds()})


def _ids(shard: Any, number: int) -> dict[str, list[str]]:
    """UniRL pads a batch with repeats whose advantage is zero. Each such row gets an id of its own here."""
    ids, advantages = list(getattr(shard, "sample_ids", None) or ()), getattr(shard, "advantages", None)
    if advantages is not None:
        # A lazy reference is never fetched, so any of its rows may be padding.
        is_local = isinstance(advantages, torch.Tensor)
        counts = advantages.reshape(len(ids), -1).any(1).tolist() if is_local and ids else [False] * len(ids)
        ids = [name if counts[row] else f"padding {number}.{row}" for row, name in enumerate(ids)]
    return {"sample_ids": ids}


def _require_joinable(shards: list[Any]) -> None:
    require_joinable(shards, NOTHING_DECLARED)
    for parts in zip(*(getattr(shard, "parts", [shard]) for shard in shards), strict=True):
        require_joinable([_ids(part, number) for number, part in enumerate(parts)], _IDS)


def _moves_rows(call: Call) -> Steps:
    """One check for all, since a selection may repeat rows, and makes its result by `concat`."""
    if isinstance(call.instance, type):
        name, shards = call.argument(0)
        if not (isinstance(shards, (list, tuple)) and shards):
            return
        with call.checking(name, shards):
            _require_joinable(list(shards))
    else:
        with call.checking(name := "self", call.instance):
            require_sound(call.instance)
    result = yield
    if call.is_sound(name):
        with call.checking(RETURN, result):
            require_sound(result)


def _computes_advantages(call: Call) -> Steps:
    """UniRL refuses groups that differ in size, but not groups that are all too small."""
    part, given = call.instance, call.arguments
    size = getattr(part.sampling_params, "samples_per_prompt", 1)
    with call.checking("self", part):
        require_sound(part)
        if given.get("scope") != "global" and given.get("group_layer") is None:
            # A multiple is legal: a trainer forks by the product of the sizes of its modalities.
            for rows in (rows for rows in collections.Counter(part.group_ids).values() if rows % size):
                problem = f"has a group of {rows}, but samples_per_prompt is {size}"
                raise ContractError(problem, "ids", path="sample_ids", expected=size, found=rows)
    yield


CHECKS = {
    f"{owner}.{method}": _moves_rows
    for owner in ("unirl.distributed.tensor.batch:Batch", "unirl.types.sample:Sample")
    for method in ("concat", "select", "slice")
} | {"unirl.types.sample:Part.compute_advantages": _computes_advantages}

"""Concat's short cut for flat batches of dense tensors, where building the tree would cost more than the copy.

It never rejects: where it returns None, the tree explains the fault or does the work.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from ...triton_kernels import copies
from ..containers import container_for

_dtype, _shape = attrgetter("dtype"), attrgetter("shape")


def concat_plain(shards: Sequence[Any]) -> Any:
    cls = type(shards[0])
    container = container_for(cls)
    if container is None or not container.is_unannotated or set(map(type, shards)) != {cls}:
        return None
    opened = list(map(container.open, shards))
    keys = list(opened[0].fields)
    table = [
        list(shard.fields.values()) for shard in opened if not shard.markers and list(shard.fields) == keys
    ]
    if len(table) < len(shards) or set(map(type, itertools.chain(*table))) != {torch.Tensor}:
        return None
    dtypes = list(map(_dtype, itertools.chain(*table)))
    if dtypes != dtypes[: len(keys)] * len(shards):
        return None
    try:
        rows = [shard.rows or _common_rows(tensors) for shard, tensors in zip(opened, table, strict=True)]
        # torch.cat compares devices and row shapes itself, but passes over a tensor of no rows.
        outputs = copies.run(list(map(copies.Concat, zip(*table, strict=True)))) if all(rows) else []
        total = sum(rows)
        is_sound = all(
            out.shape[0] == total and out.layout is torch.strided and not out.is_meta for out in outputs
        )
    except (RuntimeError, ValueError, IndexError):
        return None
    if not (outputs and is_sound):
        return None
    return container.rebuild(dict(zip(keys, outputs, strict=True)), opened[0].context, total, ())


def _common_rows(tensors: list[torch.Tensor]) -> int:
    counts = {shape[0] for shape in map(_shape, tensors)}
    return counts.pop() if len(counts) == 1 else 0

"""Concat's short cut for flat batches of dense tensors, where the tree would cost more than the copy.

It never rejects: where it returns None, the tree explains the fault or does the work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...triton_kernels import copies
from ..containers import container_for


def concat_plain(shards: Sequence[Any]) -> Any:
    cls = type(shards[0])
    container = container_for(cls)
    if (
        container is None
        or not container.is_plain
        or container.schema(cls)
        or set(map(type, shards)) != {cls}
    ):
        return None
    opened = list(map(container.open, shards))
    keys, width = list(opened[0].fields), len(opened[0].fields)
    tensors: list[Any] = []
    for shard in opened:
        if shard.markers or list(shard.fields) != keys:
            return None
        tensors += shard.fields.values()
    if not tensors or list(map(type, tensors)).count(torch.Tensor) != len(tensors):
        return None
    dtypes = [tensor.dtype for tensor in tensors]
    if dtypes != dtypes[:width] * len(shards):
        return None
    try:
        rows = [shard.rows or _common_rows(shard.fields.values()) for shard in opened]
        if not all(rows):
            return None
        # torch.cat compares devices and row shapes itself, given that no tensor is without rows.
        outputs = copies.run([copies.Concat(tensors[column::width]) for column in range(width)])
        total = sum(rows)
        for output in outputs:
            if output.shape[0] != total or output.layout is not torch.strided or output.is_meta:
                return None
    except (RuntimeError, ValueError, IndexError):
        return None
    return container.rebuild(dict(zip(keys, outputs, strict=True)), opened[0].context, total, ())


def _common_rows(tensors: Iterable[torch.Tensor]) -> int:
    counts = {tensor.shape[0] for tensor in tensors}
    return counts.pop() if len(counts) == 1 else 0

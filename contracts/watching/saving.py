"""Keep an offending batch in a file that `torch.load(path, weights_only=True)` opens."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..ragged import layout
from ..values import MAX_DEPTH, show
from .outlines import fields_of, is_container

BYTES_PER_BATCH = 64 << 20
BYTES_PER_PROCESS = 1 << 30
_BYTES_PER_ITEM = 16


class _Copier:
    """Copies to plain dicts, lists and CPU tensors. What does not fit becomes a few words about it."""

    def __init__(self, room: int) -> None:
        self.room = room

    def _takes(self, size: int) -> bool:
        fits = size <= self.room
        self.room -= size * fits
        return fits

    def copy(self, value: Any, depth: int = 0) -> Any:
        if value is None or type(value) in (bool, int, float):
            return value
        if layout.is_jagged(value):
            # In parts, since torch can neither save nor load a corrupt one.
            parts = dict(zip(("offsets", "lengths"), layout.offsets_tensors(value), strict=False))
            parts |= {"values": layout.stored_values(value)}
            return {"ragged_dim": layout.tagged_dim(value), **self.copy(parts, depth)}
        if isinstance(value, (np.ndarray, np.generic)):
            if value.ndim and value.dtype.kind in "biufc" and value.nbytes <= self.room:
                return self.copy(torch.from_numpy(value.copy()))
            if value.size * _BYTES_PER_ITEM <= self.room:
                return self.copy(value.tolist(), depth + 1)
        elif layout.is_dense(value):
            # A clone, since a view would be saved with all that it is a view of.
            if type(value) in (torch.Tensor, torch.nn.Parameter) and self._takes(value.nbytes):
                return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        elif isinstance(value, str):
            return str(value) if self._takes(len(value.encode(errors="replace"))) else "not saved: a string"
        elif depth < MAX_DEPTH and is_container(value):
            fields = fields_of(value)
            if self._takes(sum(len(str(key)) + _BYTES_PER_ITEM for key in fields)):
                return {str(key): self.copy(field, depth + 1) for key, field in fields.items()}
        elif (
            depth < MAX_DEPTH
            and isinstance(value, (list, tuple))
            and self._takes(len(value) * _BYTES_PER_ITEM)
        ):
            return [self.copy(item, depth + 1) for item in value]
        return f"not saved: {show(value)}"


def save_batch(batch: Any, path: Path, room: int) -> int:
    """Write at most `room` bytes of the batch's data. Returns the size of the file."""
    unfinished = path.with_suffix(".tmp")
    try:
        torch.save(_Copier(min(room, BYTES_PER_BATCH)).copy(batch), unfinished)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    return path.stat().st_size

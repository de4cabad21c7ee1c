"""Estimate the memory of stored rows, so that a checkpoint can be cut into even parts."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..values.copying import attributes
from .plain import SCALARS

# What a tensor or an array takes beside its numbers.
_HEADER_BYTES = 256
_DEPTH = 8


def row_bytes(rows: Any) -> Ints | int:
    """For each row of a ring's slice, or one number for them all."""
    if not (isinstance(rows, np.ndarray) and rows.dtype == object):
        return int(rows.nbytes) // len(rows)
    return np.fromiter(map(_bytes, np.asarray(rows).tolist()), np.int64, len(rows))


def _bytes(value: Any, depth: int = 0) -> int:
    if type(value) in SCALARS or depth > _DEPTH:
        return sys.getsizeof(value)
    if isinstance(value, torch.Tensor):
        return _HEADER_BYTES + value.numel() * value.itemsize
    if isinstance(value, np.ndarray):
        return _HEADER_BYTES + (_bytes(value.tolist(), depth + 1) if value.dtype == object else value.nbytes)
    items: Any = ()
    if isinstance(value, (list, tuple, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
    elif dataclasses.is_dataclass(type(value)):
        items = attributes(value).values()
    return sys.getsizeof(value) + sum(_bytes(item, depth + 1) for item in items)

"""Count, join and take all the plain tensors and arrays of a container together.

Most fields are such, and for small shards a Python call for each would cost more than the copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ...triton_kernels import copies
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.kinds import ARRAY, TENSOR
from .column import Column, Shards, tensor_len
from .rows import RowsColumn


def _are_dense(tensors: list[torch.Tensor]) -> bool:
    """torch would join tensors that are sparse, and one that has no data with one that has."""
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            return False
    return True


class Block:
    """It words no error. In any doubt, its columns are asked one by one."""

    def __init__(self, columns: Sequence[Column]) -> None:
        plain = [
            column
            for column in columns
            if type(column) is RowsColumn and not (column.field.joins_itself or column.field.marker.row_axis)
        ]
        self.tensors = [column.index for column in plain if column.kind is TENSOR]
        self.arrays = [column.index for column in plain if column.kind is ARRAY]
        self.columns: list[Column] = [
            column for kind in (TENSOR, ARRAY) for column in plain if column.kind is kind
        ]

    def counts(self, at: Shards) -> list[list[Any]]:
        """The columns' counts, or only the first one's if all agree on some rows in each shard."""
        if not self.columns:
            return []
        field = at.values.__getitem__
        counts = list(map(tensor_len, chain(*map(field, self.tensors))))
        try:
            counts += map(len, chain(*map(field, self.arrays)))
        except TypeError:  # an array with no axis
            counts = []
        if counts and all(rows := counts[: len(at.batches)]) and counts == rows * len(self.columns):
            return [rows]
        return [column.counts(at) for column in self.columns]

    def join(self, at: Shards, plan: Plan) -> list[Output]:
        """It needs no `compare` first: torch and NumPy compare shapes and devices, and raise as they like."""
        if not self.columns:
            return []
        field, rows, largest = at.values.__getitem__, at.rows, 0
        for index in self.tensors:
            if (size := field(index)[0].nbytes) > largest:
                largest = size
        if all(rows) and largest * sum(rows) < copies.direct_bytes() * rows[0]:
            joined: list[Any] = list(map(torch.cat, map(field, self.tensors)))
            try:
                if _are_dense(joined):
                    return list(zip(chain(joined, map(np.concatenate, map(field, self.arrays)))))
            except ValueError:  # arrays of unlike shapes, which some columns allow
                pass
        for column in self.columns:
            column.compare(at)
        return [column.join(at, plan) for column in self.columns]

    def take(self, at: Shards, selection: Selection, plan: Plan) -> list[Output]:
        values = at.values
        tensors = [values[index][0] for index in self.tensors]
        if not _are_dense(tensors):
            return [column.take(at, selection, plan) for column in self.columns]
        outputs = selection.of_tensors(tensors, plan) if tensors else []
        for index in self.arrays:
            outputs.append(selection.of_array(values[index][0]))
        return outputs

"""Count, join and take all the plain tensors and arrays of a container together.

Most fields are such, and for small shards a Python call for each would cost more than the copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from numpy import concatenate
from torch import cat, strided

from ...triton_kernels import copies
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.kinds import ARRAY, TENSOR
from .column import Column, Shards
from .rows import RowsColumn


class Block:
    """It words no error. In any doubt, its columns are asked one by one."""

    def __init__(self, columns: Sequence[Column]) -> None:
        plain = [
            column
            for column in columns
            if type(column) is RowsColumn and not (column.field.joins_itself or column.field.marker.row_axis)
        ]
        self.tensors = [column for column in plain if column.kind is TENSOR]
        self.arrays = [column for column in plain if column.kind is ARRAY]
        self.columns: list[Column] = [*self.tensors, *self.arrays]

    def counts(self, at: Shards) -> list[list[Any]]:
        """The columns' counts, or only the first one's if all agree on some rows in each shard."""
        if not self.columns:
            return []
        lengths = at.lengths
        rows = lengths[self.columns[0].index]
        for column in self.columns:
            if lengths[column.index] != rows:
                break
        else:
            if 0 not in rows:
                return [rows]
        return list(map(methodcaller("counts", at), self.columns))

    def join(self, at: Shards, plan: Plan) -> list[Output]:
        """It needs no `compare` first: torch and NumPy compare shapes and devices, and raise as they like."""
        outputs: list[Output] = []
        if not self.columns:
            return outputs
        fields, rows = at.values, at.rows
        most_bytes = 0 if 0 in rows else copies.direct_bytes() * rows[0] / sum(rows)
        for column in self.tensors:
            values = fields[column.index]
            joined = cat(values) if most_bytes and values[0].nbytes < most_bytes else None
            # torch would join tensors that are sparse, and one that has no data with one that has.
            if joined is None or joined.layout is not strided or joined.is_nested or joined.is_meta:
                outputs.append(_joined_by_itself(column, at, plan))
            else:
                outputs.append((joined,))
        for column in self.arrays:
            try:
                output = (concatenate(fields[column.index]),) if most_bytes else None
            except ValueError:  # arrays of unlike shapes, which some columns allow
                output = None
            outputs.append(output or _joined_by_itself(column, at, plan))
        return outputs

    def take(self, at: Shards, selection: Selection, plan: Plan) -> list[Output]:
        fields, tensors = at.values, []
        for column in self.tensors:
            if (tensor := fields[column.index][0]).layout is not strided or tensor.is_nested:
                return list(map(methodcaller("take", at, selection, plan), self.columns))
            tensors.append(tensor)
        outputs = selection.of_tensors(tensors, plan) if tensors else []
        for column in self.arrays:
            outputs.append(selection.of_array(fields[column.index][0]))
        return outputs


def _joined_by_itself(column: Column, at: Shards, plan: Plan) -> Output:
    column.compare(at)
    return column.join(at, plan)

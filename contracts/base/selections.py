"""The rows that an operation takes, and how to take them from each kind of value."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from itertools import repeat
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels import copies
from ...triton_kernels.copies import Ints
from .offsets import OffsetTable
from .plan import Output, Plan


class Picks:
    """One part, of the rows at these checked indices out of `rows`. With `lengths`, each starts a run."""

    spans, copy = None, True

    def __init__(self, indices: Ints, rows: int, lengths: Ints | None = None) -> None:
        self.indices = indices
        self.lengths = lengths
        self.sizes = [len(indices)]
        self._share = len(indices) / (rows or 1)

    @functools.cached_property
    def repeats(self) -> bool:
        return len(np.unique(self.indices)) < len(self.indices)

    def positions(self) -> list[Ints]:
        return [self.indices if self.lengths is None else copies.run_positions(self.indices, self.lengths)]

    def runs(self) -> list[tuple[int, int]]:
        """The start and stop of each run that is not empty, if it takes runs."""
        starts, lengths = self.indices.tolist(), [] if self.lengths is None else self.lengths.tolist()
        return [(start, start + length) for start, length in zip(starts, lengths) if length]

    def within(self, table: OffsetTable) -> Selection:
        """The same rows, on the axis where `table` lays them end to end."""
        if len(self.indices) == 1:
            return Ranges(table.lengths[self.indices].tolist(), table.host[self.indices].item())
        return Picks(table.host[self.indices], table.total, table.lengths[self.indices])

    def of_table(self, table: OffsetTable) -> list[OffsetTable]:
        return [table.take(self.indices)]

    def of_tensors(self, tensors: Sequence[Tensor], plan: Plan, dim: int = 0) -> list[Output]:
        # Single rows are worth a table only for the huge pages of a large output on the CPU.
        if self.lengths is None and (direct := copies.direct_bytes()):
            for tensor in tensors:
                if tensor.nbytes * self._share >= direct and tensor.is_cpu:
                    break
            else:
                return list(zip(copies.gather_all(tensors, dim, self.indices)))
        return self._by_table(tensors, plan, dim)

    def _by_table(self, tensors: Sequence[Tensor], plan: Plan, dim: int) -> list[Output]:
        return [plan.copy([copies.Take(tensor, self.indices, self.lengths, dim)]) for tensor in tensors]

    def of_array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        return [array[self.indices if self.lengths is None else self.positions()[0]]]

    def of_list(self, cells: Sequence[Any]) -> list[Any]:
        return [list(map(cells.__getitem__, self.positions()[0].tolist()))]


class Ranges:
    """Consecutive parts of these sizes, from row `start` on. Without `copy` they are views."""

    repeats = False

    def __init__(self, sizes: list[int], start: int = 0, *, copy: bool = True) -> None:
        self.sizes = sizes
        self.bounds = list(itertools.accumulate(sizes, initial=start))
        self.spans = list(itertools.pairwise(self.bounds))
        self.copy = copy

    def positions(self) -> list[Ints]:
        return [np.arange(start, stop) for start, stop in self.spans]

    def runs(self) -> list[tuple[int, int]]:
        return []

    def within(self, table: OffsetTable) -> Selection:
        bounds = table.host[self.bounds].tolist()
        return Ranges([stop - start for start, stop in itertools.pairwise(bounds)], bounds[0], copy=self.copy)

    def of_table(self, table: OffsetTable) -> list[OffsetTable]:
        return [table.part(start, stop) for start, stop in self.spans]

    def of_tensors(self, tensors: Sequence[Tensor], plan: Plan, dim: int = 0) -> list[Output]:
        sizes = self.sizes
        if self.copy and not (
            copies.direct_bytes() and max(map(Tensor.numel, tensors)) < copies.RUN_ELEMENTS
        ):
            return self._by_table(tensors, plan, dim)
        if len(sizes) == 1:
            views: list[Any] = list(zip(map(methodcaller("narrow", dim, self.bounds[0], sizes[0]), tensors)))
        else:
            views = list(map(torch.split_with_sizes, tensors, repeat(sizes), repeat(dim)))
        return list(map(_clones, views)) if self.copy else views

    def _by_table(self, tensors: Sequence[Tensor], plan: Plan, dim: int) -> list[Output]:
        starts, sizes = np.array([self.bounds[:-1], self.sizes])[..., None]
        outputs = []
        for tensor in tensors:
            # Each copy's gradient is as large as its source, so many must not have the whole as theirs.
            if tensor.requires_grad and len(sizes) > 1:
                sources, firsts = tensor.split_with_sizes(self.sizes, dim), np.zeros_like(starts)
            else:
                sources, firsts = (tensor,) * len(sizes), starts
            outputs.append(plan.copy(list(map(copies.Take, sources, firsts, sizes, repeat(dim)))))
        return outputs

    def of_array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        views = [array[start:stop] for start, stop in self.spans]
        return [view.copy() for view in views] if self.copy else views

    def of_list(self, cells: Sequence[Any]) -> list[Any]:
        return [list(cells[start:stop]) for start, stop in self.spans]


def _clones(views: Sequence[Tensor]) -> list[Tensor]:
    return [view.clone(memory_format=torch.contiguous_format) for view in views]


Selection = Picks | Ranges

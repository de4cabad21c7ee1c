"""Collect the copies of all fields, so that one kernel launch can serve them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ...triton_kernels import copies
from ...triton_kernels.copies import Ints
from ..containers.container import own_concat
from ..errors import ContractError
from ..markers.column import Pending
from ..offsets import OffsetTable
from ..ragged import layout
from ..values import is_lazy

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Selection:
    """Checked row indices. `keeps_totals` is False for all parts of a split but the first."""

    indices: Ints
    is_range: bool = False
    keeps_totals: bool = True

    @functools.cached_property
    def repeats(self) -> bool:
        return not self.is_range and len(np.unique(self.indices)) < len(self.indices)

    def runs(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Where the chosen rows lie in a packed axis. A range is one run."""
        if self.is_range and len(self.indices):
            return starts[self.indices[:1]], lengths[self.indices].sum(keepdims=True)
        return starts[self.indices], lengths[self.indices]


class Plan:
    def __init__(self) -> None:
        self._jobs: list[copies.Job] = []
        self._outputs: list[torch.Tensor] = []
        self._known: dict[Hashable, Any] = {}

    def run(self) -> None:
        self._outputs += copies.run(self._jobs)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Work that the parts of a split have in common."""
        if key not in self._known:
            self._known[key] = compute()
        result: T = self._known[key]
        return result

    def _add(self, job: copies.Job) -> Pending:
        self._jobs.append(job)
        return functools.partial(self._outputs.__getitem__, len(self._jobs) - 1)

    def concat(self, values: list[Any], path: str) -> Pending:
        """Join tensors, arrays, lists or lazy references on axis 0."""
        first = values[0]
        if isinstance(first, torch.Tensor):
            return self._add(copies.Concat(values))
        if isinstance(first, np.ndarray):
            is_masked = any(hasattr(value, "mask") for value in values)
            library: Any = np.ma if is_masked else np
            return lambda: library.concatenate(values)
        if not is_lazy(first):
            return lambda: (tuple if isinstance(first, tuple) else list)(
                itertools.chain.from_iterable(values)
            )
        if own_concat(type(first)) is None:
            raise ContractError(f"{type(first).__name__} has no class method concat(references)", path=path)
        return lambda: type(first).concat(values)

    def concat_padded(self, tensors: list[torch.Tensor], dim: int, value: Any, side: copies.Side) -> Pending:
        return self._add(
            copies.ConcatPadded(tensors, dim, value.item() if hasattr(value, "item") else value, side)
        )

    def concat_jagged(self, parts: Sequence[layout.Jagged]) -> Pending:
        dim = parts[0].dim
        values = self._add(copies.Concat([part.values for part in parts], dim - 1))
        return self._jagged(
            values, OffsetTable.concat([part.table for part in parts]), dim, parts[0].values.device
        )

    def take(self, value: Any, selection: Selection, path: str) -> Pending:
        indices = selection.indices
        if selection.is_range and len(indices):
            return self.take_runs(value, indices[:1], np.array([len(indices)]), path)
        if isinstance(value, torch.Tensor):
            return self._add(copies.Take(value, indices))
        return lambda: _gather(value, indices, path)

    def take_runs(self, value: Any, starts: Ints, lengths: Ints, path: str) -> Pending:
        if isinstance(value, torch.Tensor):
            return self._add(copies.Take(value, starts, lengths))
        if len(starts) == 1 and is_lazy(value) and hasattr(value, "slice"):
            return lambda: value.slice(int(starts[0]), int(starts[0] + lengths[0]))
        positions = copies.run_positions(starts, lengths)
        return lambda: _gather(value, positions, path)

    def take_jagged(self, jagged: layout.Jagged, selection: Selection) -> Pending:
        values, table, dim = jagged
        taken = self._add(copies.Take(values, *selection.runs(table.host, table.lengths), dim - 1))
        return self._jagged(taken, table.take(selection.indices), dim, values.device)

    def _jagged(self, values: Pending, table: OffsetTable, dim: int, device: torch.device) -> Pending:
        # To torch, equal lengths are the same size only if they are the same offsets tensor.
        shared = self.once((device, table.host.tobytes()), lambda: table)
        return lambda: layout.build(layout.Jagged(values(), shared, dim))


def _gather(value: Any, positions: Ints, path: str) -> Any:
    if isinstance(value, np.ndarray):
        return value[positions]
    if not is_lazy(value):
        return (tuple if isinstance(value, tuple) else list)(map(value.__getitem__, positions.tolist()))
    try:
        if not len(positions) and hasattr(value, "slice"):
            return value.slice(0, 0)
        return value.select(torch.from_numpy(positions))
    except (NotImplementedError, AttributeError, TypeError, RuntimeError) as cause:
        problem = f"{type(value).__name__} cannot select rows: {cause}"
        raise ContractError(problem, path=path, fix="fetch it first, or take a contiguous range") from cause

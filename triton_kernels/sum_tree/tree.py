"""The storage of a sum tree, which every backend reads and writes in place."""

from __future__ import annotations

import itertools
import struct
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..copies import upload
from . import arithmetic

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Eight int64 children fill a cache line, and a million slots are seven levels deep.
FAN_OUT_BITS = 3
FAN_OUT = 1 << FAN_OUT_BITS

Longs: TypeAlias = "NDArray[np.int64]"
Vector: TypeAlias = "Tensor | Longs"
"""Contiguous and of one dimension: an array on the host, or a tensor on the tree's device."""

Drawn: TypeAlias = "tuple[Tensor, Tensor, Tensor, Vector]"
"""Slots, weights, stamps, and a second copy of the slots for the sampler to keep."""


class Written(NamedTuple):
    """What a write did."""

    stale: int
    largest: int  # the bits of the largest priority that was not stale
    change: int  # of the total


def float_bits(value: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", value))[0]
    return bits


def bits_float(bits: int) -> float:
    value: float = struct.unpack("d", struct.pack("q", bits))[0]
    return value


def on_host(vector: Vector) -> Longs:
    return vector if isinstance(vector, np.ndarray) else vector.numpy(force=True)


def as_bits(priorities: Vector) -> Vector:
    """Priorities come as the bits of float64s, or as a tensor of floats. This gives the bits."""
    if isinstance(priorities, np.ndarray) or not priorities.is_floating_point():
        return priorities
    return priorities.double().view(torch.int64)


def fixed_point(value: float) -> int:
    return round(value * arithmetic.ONE)


def _level_starts(capacity: int) -> list[int]:
    """Where each level begins, from the root down, and then where the last one ends."""
    groups = [-(-capacity // FAN_OUT)]
    while groups[-1] > 1:
        groups.append(-(-groups[-1] // FAN_OUT))
    return [0, *itertools.accumulate(FAN_OUT * count for count in [1, *reversed(groups)])]


class SumTree:
    """Levels of int64 sums, root first, each padded with zeros to whole groups of siblings.

    Node `i` of a level is the sum of nodes `FAN_OUT * i` to `FAN_OUT * (i + 1) - 1` of the next. A tree that
    is one shard of a larger one takes `whole_capacity`, so that its masses have the scale of that one.
    """

    def __init__(
        self,
        capacity: int,
        alpha: float,
        limit: float,
        device: torch.device,
        whole_capacity: int | None = None,
    ) -> None:
        table = arithmetic.lookup_table()
        self.capacity = capacity
        self.alpha = fixed_point(alpha)
        self.limit = float_bits(limit)
        self.log_limit = int(arithmetic.log2(table, self.limit))
        # A full tree of the largest masses sums to at most 2**62.
        self.mass_bits = min(60, 62 - ((whole_capacity or capacity) - 1).bit_length())
        *self.level_starts, size = _level_starts(capacity)

        # NumPy asks for huge pages, and its functions are safe after a fork.
        spare = np.zeros(size + FAN_OUT, dtype=np.int64)
        to_cache_line = -spare.ctypes.data // spare.itemsize % FAN_OUT
        nodes = spare[to_cache_line : to_cache_line + size]
        starts = np.array(self.level_starts, dtype=np.int64)
        with torch.inference_mode(False):
            self.nodes, self.starts, self.table = (
                torch.from_numpy(array).to(device) for array in (nodes, starts, table)
            )
        self.device = self.nodes.device
        # The same memory, as numba wants it.
        self.arrays = (nodes, starts, table) if device.type == "cpu" else ()
        # What a backend keeps between calls. Each makes its own when it first needs it.
        self.scratch: Any = None
        self.maxima: Longs | None = None
        # Kept so that sampling need not wait for a GPU. None while a write is under way.
        self.known_total: int | None = 0

    def on_device(self, vector: Vector) -> Tensor:
        return upload(vector, self.device) if isinstance(vector, np.ndarray) else vector

    def get_leaves(self, slots: Longs) -> Longs:
        leaves = self._writable()[self.level_starts[-1] :]
        return on_host(leaves[slots if self.arrays else self.on_device(slots)])

    def set_leaves(self, slots: Longs, masses: Longs) -> None:
        """Call `rebuild` after the last."""
        where, values = (slots, masses) if self.arrays else map(self.on_device, (slots, masses))
        self._writable()[self.level_starts[-1] :][where] = values

    def rebuild(self) -> None:
        """Work out all else from the leaves, whatever a write that was cut short has left."""
        self.known_total = self.scratch = self.maxima = None
        nodes, bounds = self._writable(), [*self.level_starts, len(self.nodes)]
        for level in reversed(range(len(self.level_starts) - 1)):
            parents, children, end = bounds[level : level + 3]
            sums = nodes[children:end].reshape(-1, FAN_OUT).sum(1)
            nodes[parents : parents + len(sums)] = sums
        self.known_total = int(nodes[0])

    def _writable(self) -> Any:
        """On a CPU the nodes as an array, since torch's thread pool hangs in a forked process."""
        return self.arrays[0] if self.arrays else self.nodes

    @property
    def total(self) -> int:
        if self.known_total is None:
            self.known_total = int(self.nodes[0])
        return self.known_total

    @property
    def leaves(self) -> Tensor:
        return self.nodes[self.level_starts[-1] :][: self.capacity]

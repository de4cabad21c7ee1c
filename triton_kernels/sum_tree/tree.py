"""The storage of a sum tree, which every backend reads and writes in place."""

from __future__ import annotations

import itertools
import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import arithmetic

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Eight int64 children fill a cache line, and a million slots are seven levels deep.
FAN_OUT_BITS = 3
FAN_OUT = 1 << FAN_OUT_BITS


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

    Node `i` of a level is the sum of nodes `FAN_OUT * i` to `FAN_OUT * (i + 1) - 1` of the next.
    """

    def __init__(
        self,
        capacity: int,
        alpha: float,
        limit: float,
        device: torch.device,
        masses: NDArray[np.int64] | None = None,
    ) -> None:
        table = arithmetic.lookup_table()
        self.capacity = capacity
        self.alpha = fixed_point(alpha)
        self.limit = float_bits(limit)
        self.log_limit = int(arithmetic.log2(table, self.limit))
        # A full tree of the largest masses sums to at most 2**62.
        self.mass_bits = min(60, 62 - (capacity - 1).bit_length())
        *self.level_starts, size = _level_starts(capacity)

        # NumPy asks for huge pages, and its functions are safe after a fork.
        spare = np.zeros(size + FAN_OUT, dtype=np.int64)
        to_cache_line = -spare.ctypes.data // spare.itemsize % FAN_OUT
        nodes = spare[to_cache_line : to_cache_line + size]
        if masses is not None:
            self._fill(nodes, masses)
        starts = np.array(self.level_starts, dtype=np.int64)
        with torch.inference_mode(False):
            self.nodes, self.starts, self.table = (
                torch.from_numpy(array).to(device) for array in (nodes, starts, table)
            )
        self.device = self.nodes.device
        # The same memory, as numba wants it.
        self.arrays = (nodes, starts, table) if device.type == "cpu" else ()
        # Scratch space of the Triton kernels, which allocate it.
        self.claims: Tensor | None = None
        self.next_ticket = 1
        # Kept so that sampling need not wait for a GPU. None while a write is under way.
        self.known_total: int | None = None

    def _fill(self, nodes: NDArray[np.int64], masses: NDArray[np.int64]) -> None:
        levels = np.split(nodes, self.level_starts[1:])
        levels[-1][: len(masses)] = masses
        for children, parents in itertools.pairwise(reversed(levels)):
            parents[: len(children) // FAN_OUT] = children.reshape(-1, FAN_OUT).sum(axis=1)

    @property
    def total(self) -> int:
        if self.known_total is None:
            self.known_total = int(self.nodes[0])
        return self.known_total

    @property
    def leaves(self) -> Tensor:
        return self.nodes[self.level_starts[-1] :][: self.capacity]

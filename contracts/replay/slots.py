"""Where the slots of a sharded buffer lie in each rank's ring.

Rank `r` owns the `capacity` slots from `r * capacity` on, and at first fills them in that order. A checkpoint
of another world size keeps every row in its slot, so that the draws stay the same. A rank's ring then takes
its slots in another order: those with the oldest rows first, and the unfilled ones last.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...triton_kernels.sum_tree import Longs, arithmetic


class Run(NamedTuple):
    """Slots that follow each other in a ring too. `laps` is how often they were overwritten before a load."""

    slot: int
    length: int
    laps: int


class Piece(NamedTuple):
    """A range of positions in one shard's ring."""

    shard: int
    start: int
    stop: int


class Slots:
    """`runs` covers the rings end to end. A *place* is a position in them."""

    def __init__(self, capacity: int, runs: Sequence[Sequence[int]]) -> None:
        self.capacity, self.runs = capacity, [Run(*run) for run in runs]
        self._slots, lengths, self._laps = np.array(runs, np.int64).T
        self._places, self.total = lengths.cumsum() - lengths, int(lengths.sum())
        self._by_slot = self._slots.argsort()
        self.digest = zlib.crc32(np.array(runs, "<i8").data)

    @classmethod
    def in_order(cls, capacity: int, shards: int) -> Slots:
        return cls(capacity, [Run(0, capacity * shards, 0)])

    def at(self, shard: int, positions: Longs) -> Longs:
        """The slots at these positions of a shard's ring."""
        places = positions + shard * self.capacity
        run = self._places.searchsorted(places, "right") - 1
        slots: Longs = places + (self._slots - self._places)[run]
        return slots

    def locate(self, slots: Longs, added: Longs) -> tuple[Longs, Longs]:
        """Each slot's position in its ring, and its stamp, which is negative if it is unfilled.

        `added` is how many rows each ring has taken. A stamp is the slot, plus the total capacity for each
        time that it was overwritten.
        """
        run = self._by_slot[self._slots.searchsorted(slots, "right", self._by_slot) - 1]
        shards, positions = np.divmod(slots + (self._places - self._slots)[run], self.capacity)
        in_ring = arithmetic.stamp(positions, self.capacity, added[shards], added[shards] % self.capacity)
        stamps = (self._laps[run] + in_ring // self.capacity) * self.total + slots
        return positions, np.where(in_ring < 0, -1, stamps)

    def cut_again(self, added: Sequence[int], capacity: int) -> tuple[Slots, list[list[Piece]]]:
        """The same slots in rings of another capacity, and for each ring the old pieces that fill it."""
        count = self.total // capacity
        pieces: list[list[Piece]] = [[] for _ in range(count)]
        filled: list[list[Run]] = [[] for _ in range(count)]
        unfilled: list[list[Run]] = [[] for _ in range(count)]
        for shard, rows in enumerate(added):
            laps, cursor = divmod(rows, self.capacity)
            for start, stop, more_laps in ((cursor, self.capacity, laps - 1), (0, cursor, laps)):
                for piece, run in self._runs_of(Piece(shard, start, stop), capacity):
                    ring = run.slot // capacity
                    if more_laps < 0:
                        unfilled[ring].append(run)
                    else:
                        pieces[ring].append(piece)
                        filled[ring].append(run._replace(laps=run.laps + more_laps))
        runs = [run for ring in range(count) for run in filled[ring] + unfilled[ring]]
        return Slots(capacity, runs), pieces

    def _runs_of(self, piece: Piece, capacity: int) -> Iterator[tuple[Piece, Run]]:
        """A piece, cut where a run ends and where a ring of the new `capacity` does."""
        shard, start, stop = piece
        while start < stop:
            place = shard * self.capacity + start
            index = int(self._places.searchsorted(place, "right")) - 1
            run, skipped = self.runs[index], place - int(self._places[index])
            slot = run.slot + skipped
            length = min(stop - start, run.length - skipped, capacity - slot % capacity)
            yield Piece(shard, start, start + length), Run(slot, length, run.laps)
            start += length

"""The sum tree as loops over NumPy arrays. numba compiles them, and they run as plain Python too.

They use one thread: a batch takes less time than waking a pool, and there is no pool to break in a fork.
The whole batch moves one level at a time, so that its cache misses overlap.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .arithmetic import is_valid, mass, random_below, shuffle_key, stamp, target, was_issued, weight
from .tree import FAN_OUT, FAN_OUT_BITS, Longs

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Changes no index, but shows the compiler that it isn't negative and needs no wrapping.
_UNSIGNED = (1 << 40) - 1


def sample(
    nodes: Longs,
    starts: Longs,
    table: Longs,
    slots: Longs,
    weights: NDArray[np.float32],
    stamps: Longs,
    capacity: int,
    beta: int,
    added: int,
    draw: int,
    key0: int,
    key1: int,
) -> None:
    count = len(slots)
    total = nodes[0]
    quotient, remainder = divmod(total, count)
    remaining = stamps  # borrowed until the walk ends
    for position in range(count):
        remaining[position] = random_below(total, position, draw, key0, key1)
    for position in range(count):
        remaining[position] = target(position, remaining[position], count, quotient, remainder)
        slots[position] = 0

    eldest = np.empty(count, dtype=np.int64)
    left_at = np.empty(FAN_OUT, dtype=np.int64)
    for start in starts[1:]:
        for position in range(count):
            eldest[position] = nodes[(start + slots[position] * FAN_OUT) & _UNSIGNED]
        # Count the children that start past the target. A comparison would compile to a mispredicted branch.
        for position in range(count):
            first = (start + slots[position] * FAN_OUT) & _UNSIGNED
            left_at[0] = left = remaining[position]
            chosen = FAN_OUT - 1
            for child in range(FAN_OUT - 1):
                left -= nodes[first + child] if child else eldest[position]
                left_at[child + 1] = left
                chosen += left >> 63
            slots[position] = slots[position] * FAN_OUT + chosen
            remaining[position] = left_at[chosen & _UNSIGNED]

    first_leaf, cursor = starts[-1], added % capacity
    for position in range(count):
        weights[position] = nodes[(first_leaf + slots[position]) & _UNSIGNED]
        stamps[position] = stamp(slots[position], capacity, added, cursor)
    bits = weights.view(np.int32)
    least = np.int64(bits.min())
    for position in range(count):
        bits[position] = weight(table, np.int64(bits[position]), least, beta)


def shuffle_keys(keys: Longs, draw: int, key0: int, key1: int) -> None:
    for position in range(len(keys)):
        keys[position] = shuffle_key(position, draw, key0, key1)


def write(
    nodes: Longs,
    starts: Longs,
    table: Longs,
    maxima: Longs,
    slots: Longs,
    priorities: Longs,
    stamps: Longs,
    capacity: int,
    added: int,
    limit: int,
    log_limit: int,
    alpha: int,
    mass_bits: int,
    given_mass: int,
) -> tuple[int, int, int]:
    """Return the fields of `Written`, with -1 stale entries for invalid input.

    `stamps` and `maxima` may be empty.
    """
    count = len(slots)
    first_leaf, cursor = starts[-1], added % capacity
    live = np.ones(count, dtype=np.bool_)
    for position in range(count):
        if not is_valid(slots[position], priorities[position], min(added, capacity), limit):
            return -1, 0, 0
    for position in range(len(stamps)):
        current = stamp(slots[position], capacity, added, cursor)
        if stamps[position] != current:
            if not was_issued(stamps[position], current, capacity):
                return -1, 0, 0
            live[position] = False

    changes = np.zeros(count, dtype=np.int64)
    stale = largest = 0
    for position in range(count):
        if live[position]:
            changes[position] = given_mass or mass(table, priorities[position], log_limit, alpha, mass_bits)
            largest = max(largest, priorities[position])
        else:
            stale += 1
    # In order, so that the last of several writes to a slot stays and their changes telescope.
    for position in range(count):
        if live[position]:
            leaf = (first_leaf + slots[position]) & _UNSIGNED
            nodes[leaf], changes[position] = changes[position], changes[position] - nodes[leaf]
    for height in range(1, len(starts)):
        start, shift = starts[-1 - height], FAN_OUT_BITS * height
        for position in range(count):
            nodes[(start + (slots[position] >> shift)) & _UNSIGNED] += changes[position]
    for height in range(1, len(starts) if len(maxima) else 0):
        below = nodes if height == 1 else maxima
        for position in range(count):
            parent = slots[position] >> (FAN_OUT_BITS * height)
            first = starts[-height] + parent * FAN_OUT
            maxima[starts[-1 - height] + parent] = below[first : first + FAN_OUT].max()
    return stale, largest, changes.sum()

"""The arithmetic that decides every mass, index and weight. A change here breaks the golden sequence.

It is all integer, so no maths library, fused multiply-add or rounding mode can alter a bit. Each function
uses operators alone, and so serves Python, numba and int64 tensors alike. `kernels` repeats them in Triton.
Floats arrive and leave as their bit patterns. Logarithms and exponents have 32 fractional bits.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

Ints: TypeAlias = Any  # an int, or an array or tensor of int64

ONE = 1 << 32
LOW_28 = (1 << 28) - 1
LOW_31 = (1 << 31) - 1
LOW_32 = (1 << 32) - 1
NEGATIVE_ZERO = -(1 << 63)
# Interpolating in this many cells is as exact as a float32, and never reverses the order of two inputs.
CELLS = 4096
EXP2_START = CELLS + 1


@functools.cache
def lookup_table() -> NDArray[np.int64]:
    """log2(1 + x) at the edge of each cell of [0, 1], then 2**x.

    No entry is near a rounding tie, so every maths library builds the same table.
    """
    edges = [cell / CELLS for cell in range(CELLS + 1)]
    values = [math.log2(1 + x) for x in edges] + [2**x for x in edges]
    return np.array([round(value * ONE) for value in values], dtype=np.int64)


def interpolate(table: Ints, start: int, fraction: Ints) -> Ints:
    """Look up the top 40 bits of a fraction."""
    cell = start + ((fraction >> 28) & (CELLS - 1))
    low = table[cell]
    return low + (((table[cell + 1] - low) * (fraction & LOW_28)) >> 28)


def log2(table: Ints, bits: Ints) -> Ints:
    """The logarithm of a positive float64, plus a constant that cancels in a difference."""
    return ((bits >> 52) << 32) + interpolate(table, 0, bits >> 12)


def significand(table: Ints, exponent: Ints) -> Ints:
    """2 to the fractional part of `exponent`, from 2**23 to 2**24."""
    return (interpolate(table, EXP2_START, (exponent & LOW_32) << 8) + (1 << 8)) >> 9


def times(value: Ints, factor: int) -> Ints:
    """The fixed-point product of a value under 2**44 and a factor under 2**40."""
    return ((value >> 22) * factor + (((value & ((1 << 22) - 1)) * factor) >> 22)) >> 10


def mass(table: Ints, priority: Ints, log_limit: int, alpha: int, mass_bits: int) -> Ints:
    """2**mass_bits * (priority / limit)**alpha to 24 bits: at least 1, but 0 for a priority of 0."""
    exponent = (mass_bits << 32) - times(log_limit - log2(table, priority * (priority > 0)), alpha)
    exponent = exponent * (exponent > 0)
    doubled = (significand(table, exponent) << 38) >> (60 - (exponent >> 32))
    return ((doubled + 1) >> 1) * (priority > 0)


def weight(table: Ints, mass_as_float32: Ints, least_as_float32: Ints, beta: int) -> Ints:
    """(least / mass)**beta as a float32. Masses have 24 bits, so a float32 holds them exactly."""
    ratio = log2(table, mass_as_float32 << 29) - log2(table, least_as_float32 << 29)
    exponent = (126 << 32) - times(ratio, beta)
    # The leading bit of the significand raises the exponent field to its bias of 127.
    return ((exponent >> 32) << 23) + significand(table, exponent)


def philox(c0: Ints, c1: Ints, c2: Ints, c3: Ints, key0: int, key1: int) -> tuple[Ints, Ints, Ints, Ints]:
    """Philox4x32-10 (Salmon et al., 2011). The masks give the same words whether or not a product wraps."""
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0 = ((second >> 32) ^ c1 ^ key0) & LOW_32
        c2 = ((first >> 32) ^ c3 ^ key1) & LOW_32
        c1, c3 = second & LOW_32, first & LOW_32
        key0, key1 = (key0 + 0x9E3779B9) & LOW_32, (key1 + 0xBB67AE85) & LOW_32
    return c0, c1, c2, c3


def random_below(total: Ints, position: Ints, draw: int, key0: int, key1: int) -> Ints:
    """total * u, rounded down, for the 62-bit random fraction u of this key, draw and position."""
    word0, word1, _, _ = philox(position & LOW_32, 0, draw & LOW_32, draw >> 32, key0, key1)
    high, low = word0 >> 1, word1 >> 1
    total_high, total_low = (total >> 31) & LOW_32, total & LOW_31
    return high * total_high + ((high * total_low + low * total_high + ((low * total_low) >> 31)) >> 31)


def shuffle_key(position: Ints, draw: int, key0: int, key1: int) -> Ints:
    """62 random bits, from the two words that `random_below` leaves unused."""
    _, _, word2, word3 = philox(position & LOW_32, 0, draw & LOW_32, draw >> 32, key0, key1)
    return (word2 >> 1 << 31) + (word3 >> 1)


def target(position: Ints, offset: Ints, count: int, quotient: int, remainder: int) -> Ints:
    """(position * total + offset) // count within 63 bits, given divmod(total, count).

    For a random offset below the total, this is a point in the `position`-th of `count` equal strata of the
    total. It is unbiased even where the strata are narrower than 1.
    """
    return position * quotient + (position * remainder + offset) // count


def stamp(slot: Ints, capacity: int, added: Ints, cursor: Ints) -> Ints:
    """How many rows were added before the one now in `slot`. The cursor is `added % capacity`."""
    return added - cursor + slot - capacity * (slot >= cursor)


def is_valid(slot: Ints, priority: Ints, filled: int, limit: int) -> Ints:
    """Non-negative floats are ordered as their bits are, with NaN above infinity."""
    in_range = ((priority >= 0) & (priority <= limit)) | (priority == NEGATIVE_ZERO)
    return in_range & (slot >= 0) & (slot < filled)


def was_issued(given: Ints, current: Ints, capacity: int) -> Ints:
    """Whether a slot whose stamp is now `current` has ever had the stamp `given`."""
    return (given >= 0) & (given <= current) & (given % capacity == current % capacity)

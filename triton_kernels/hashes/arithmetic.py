"""The hash of a row, in arithmetic modulo 2**64.

A row is one or more lines of `size` bytes. Each line is read as little-endian words of 8 bytes, of which the
last is filled up with zeros. The hash is

    size * SIZE_KEY + the sum of mixed(word + (index + 1) * WORD_KEY + line * LINE_KEY) over all its words.

The keys tie a word to its place. A sum can be taken in any order, so every backend gets the same bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

# The fractions of the golden ratio and of the square roots of 2 and 3, made odd.
WORD_KEY, LINE_KEY, SIZE_KEY = 0x9E3779B97F4A7C15, 0x6A09E667F3BCC909, 0xBB67AE8584CAA73B
# SplitMix64's output function, in which each bit that goes in flips half of those that come out.
FIRST_FACTOR, SECOND_FACTOR = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
FIRST_SHIFT, SECOND_SHIFT, THIRD_SHIFT = 30, 27, 31


def mixed(words: Any) -> Any:
    """Scramble an array of uint64, one to one. numba compiles this for a single word, too."""
    words = (words ^ (words >> np.uint64(FIRST_SHIFT))) * np.uint64(FIRST_FACTOR)
    words = (words ^ (words >> np.uint64(SECOND_SHIFT))) * np.uint64(SECOND_FACTOR)
    return words ^ (words >> np.uint64(THIRD_SHIFT))


def signed(word: int) -> int:
    """The int64 that has the same bits."""
    return word - (word >> 63 << 64)

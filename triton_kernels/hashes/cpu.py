"""The row hash in numba."""

from __future__ import annotations

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from ..copies import Ints
from ..numba_cache import compile_loop
from .arithmetic import LINE_KEY, SIZE_KEY, WORD_KEY, mixed
from .runs import Runs

# Starting a thread takes about as long as hashing this many bytes.
THREAD_COST_BYTES = 4 << 20
# Padding is scanned in blocks with no branch inside, which compile to vector instructions.
SCAN_BYTES = 512

_WORD_KEY, _LINE_KEY, _SIZE_KEY = map(np.uint64, (WORD_KEY, LINE_KEY, SIZE_KEY))
_NO_SPANS = np.empty((2, 0), np.int64)
_mixed = register_jitable(mixed)


def _loader(bits: int) -> Any:
    """A function that reads an integer of this width, at an address of any alignment, as a uint64."""

    def load(_typing: Any, base: Any, index: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            pointer = builder.gep(builder.inttoptr(args[0], ir.PointerType(ir.IntType(bits))), [args[1]])
            return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

        return numba.uint64(numba.int64, numba.int64), emit

    return intrinsic(load)


_word, _byte = _loader(64), _loader(8)


@register_jitable  # type: ignore[untyped-decorator]
def _line_sum(address: int, size: int, key: Any) -> Any:
    total, words = np.uint64(0), size >> 3
    for index in range(words):
        key += _WORD_KEY
        total += _mixed(_word(address, index) + key)
    if size & 7:
        last = np.uint64(0)
        for index in range(size & 7):
            last |= _byte(address + words * 8, index) << np.uint64(index * 8)
        total += _mixed(last + key + _WORD_KEY)
    return total


@register_jitable  # type: ignore[untyped-decorator]
def _padding_bytes(address: int, size: int, is_left: bool, pattern: Any, mask: Any) -> int:
    """How many bytes at one end of a line are the pattern's, in the bits of the mask."""
    count = 0
    while count + SCAN_BYTES <= size:
        start, differing = address + (count if is_left else size - count - SCAN_BYTES), np.uint64(0)
        for index in range(SCAN_BYTES // 8):
            differing |= _word(start, index) ^ pattern
        if differing & mask:
            break
        count += SCAN_BYTES
    while (
        count + 8 <= size and _word(address + (count if is_left else size - count - 8), 0) & mask == pattern
    ):
        count += 8
    while count < size:
        index = count if is_left else size - count - 1
        shift = np.uint64((index & 7) * 8)
        if _byte(address, index) & (mask >> shift) != (pattern >> shift) & np.uint64(0xFF):
            break
        count += 1
    return count


def _hash_rows(out: Any, first: int, last: int, geometry: Ints, spans: Ints, padding: Any) -> None:
    """Hash the rows `[first, last)`. `padding` is a pattern, a mask and whether it is left, or is empty."""
    base, lines, row_pitch, line_pitch, width, unit = geometry
    for row in range(first, last):
        address, size = base + row * row_pitch, width
        if spans.shape[1]:
            address, size = address + spans[0, row], spans[1, row] - spans[0, row]
        elif len(padding):
            gap, is_left = width, padding[2] != 0
            for line in range(lines):
                gap = min(
                    gap, _padding_bytes(address + line * line_pitch, width, is_left, padding[0], padding[1])
                )
            gap -= gap % unit
            address, size = address + gap * is_left, width - gap
        total = np.uint64(size) * _SIZE_KEY
        for line in range(lines):
            total += _line_sum(address + line * line_pitch, size, np.uint64(line) * _LINE_KEY)
        out[row] = total


_hash_rows_kernel = compile_loop(
    _hash_rows, "void(uint64[::1], int64, int64, int64[::1], int64[:, ::1], uint64[::1])", nogil=True
)


def _padding_bits(runs: Runs) -> list[int]:
    """The padding as `_hash_rows` takes it. Empty if its bits do not tell it, as those of a NaN do not."""
    padding = runs.padding
    if padding is None or padding.is_complex() or math.isnan(number := padding.item()):
        return []

    def repeated(value: float) -> int:
        word = torch.full((8 // padding.itemsize,), value, dtype=padding.dtype, device="cpu")
        return int(word.view(torch.uint64).item())

    # Padding that was multiplied by a mask holds zeros of both signs.
    sign = repeated(-0.0) if padding.is_floating_point() and not number else 0
    return [repeated(number) & ~sign, 2**64 - 1 - sign, runs.side == "left"]


def add_hashes(runs: Runs, out: Tensor) -> None:
    """Hash on up to `torch.get_num_threads()` threads of our own, as numba's pools don't survive fork."""
    padding, rows = _padding_bits(runs), runs.rows
    spans = None if padding else runs.spans()
    hashes = out.numpy().view(np.uint64)
    where = (
        np.array([runs.grid.data_ptr(), *runs.geometry()], np.int64),
        _NO_SPANS if spans is None else spans.numpy(),
        np.array(padding, np.uint64),
    )
    shares = min(torch.get_num_threads(), math.isqrt(runs.grid.nbytes // THREAD_COST_BYTES), rows)
    if shares <= 1:
        _hash_rows_kernel(hashes, 0, rows, *where)
        return
    own, *others = itertools.pairwise(rows * share // shares for share in range(shares + 1))
    with ThreadPoolExecutor(len(others)) as pool:
        started = [pool.submit(_hash_rows_kernel, hashes, *share, *where) for share in others]
        _hash_rows_kernel(hashes, *own, *where)
    for share in started:
        share.result()

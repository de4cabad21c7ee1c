"""The row hash in Triton. A program sums tiles of some rows, and adds its sums to their hashes."""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..backend import launching_on
from . import arithmetic
from .runs import Runs

# Eight words in flight for each of 128 threads.
TILE_WORDS = 1024
# How many words of a row a tile may span. Few shapes mean few builds, and short rows still fill the tiles.
TILE_WIDTHS = (2, 16, 128, TILE_WORDS)
# Enough to fill the largest GPUs several times over. Beyond it, a program loops over more tiles.
PROGRAMS = 8192
# There is no floating point here, but Triton 3.9 warns unless fusion is set.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

# A kernel can read only those globals that are constexpr.
_WORD_KEY = tl.constexpr(arithmetic.WORD_KEY)
_LINE_KEY = tl.constexpr(arithmetic.LINE_KEY)
_SIZE_KEY = tl.constexpr(arithmetic.SIZE_KEY)
_FIRST_FACTOR = tl.constexpr(arithmetic.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(arithmetic.SECOND_FACTOR)
_FIRST_SHIFT = tl.constexpr(arithmetic.FIRST_SHIFT)
_SECOND_SHIFT = tl.constexpr(arithmetic.SECOND_SHIFT)
_THIRD_SHIFT = tl.constexpr(arithmetic.THIRD_SHIFT)


@triton.jit
def _mixed(words):
    words = (words ^ (words >> _FIRST_SHIFT)) * _FIRST_FACTOR
    words = (words ^ (words >> _SECOND_SHIFT)) * _SECOND_FACTOR
    return words ^ (words >> _THIRD_SHIFT)


@triton.jit
def _last_word(end):
    """The bytes between the last aligned address and `end`, where a load of a whole word would overrun."""
    word = (end * 0).to(tl.uint64)
    address = end
    while (address & 7) != 0:
        address -= 1
        word = word << 8 | tl.load(address.to(tl.pointer_type(tl.uint8))).to(tl.uint64)
    return word


@triton.jit
def _aligned_words(address, live, end, last_word):
    is_whole = address + 8 <= end
    words = tl.load(address.to(tl.pointer_type(tl.uint64)), mask=live & is_whole, other=0)
    return tl.where(live & ~is_whole, last_word, words)


@triton.jit
def _load_words(address, left, end, last_word):
    """The 8 bytes at each address, of which `left` are the row's. The others come as zeros.

    A GPU loads only aligned words, so each is pieced together from two. The second is the next thread's
    first, and comes from the cache.
    """
    skip = address & 7
    low = _aligned_words(address - skip, left > 0, end, last_word)
    high = _aligned_words(address - skip + 8, (skip > 0) & (skip + left > 8), end, last_word)
    bits = (skip * 8).to(tl.uint64)
    words = (low >> bits) | (high << ((64 - bits) & 63))
    unused = ((8 - tl.minimum(left, 8)) * 8 & 63).to(tl.uint64)
    return (words << unused) >> unused


@triton.jit(
    do_not_specialize=["base", "end", "rows", "lines", "row_pitch", "line_pitch", "width"],
    do_not_specialize_on_alignment=["out_ptr", "spans_ptr"],
)
def _hash_rows_kernel(
    out_ptr,
    spans_ptr,
    base: tl.int64,
    end: tl.int64,
    rows: tl.int64,
    lines: tl.int64,
    row_pitch: tl.int64,
    line_pitch: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
):
    """`end` is where the tensor's storage ends."""
    end = end.to(tl.int64)
    last_word = _last_word(end)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = row < rows
    start = base + row * row_pitch
    if spans_ptr is None:
        size = tl.where(is_row, width, 0).to(tl.int64)
    else:
        skipped = tl.load(spans_ptr + row, mask=is_row, other=0)
        size = tl.load(spans_ptr + rows + row, mask=is_row, other=0) - skipped
        start += skipped

    # The programs on axis 1 take turns at the tiles of all lines.
    tiles_per_line = (tl.max(size) + (WORDS * 8 - 1)) // (WORDS * 8)
    tile = tl.program_id(1).to(tl.int64)
    sums = tl.zeros((ROWS, WORDS), tl.uint64)
    while tile < tiles_per_line * lines:
        line = tile // tiles_per_line
        index = (tile - line * tiles_per_line) * WORDS + tl.arange(0, WORDS)[None, :]
        left = size[:, None] - index * 8
        words = _load_words(start[:, None] + line * line_pitch + index * 8, left, end, last_word)
        keys = (index + 1).to(tl.uint64) * _WORD_KEY + line.to(tl.uint64) * _LINE_KEY
        sums += tl.where(left > 0, _mixed(words + keys), 0)
        tile += tl.num_programs(1)
    total = tl.sum(sums, 1) + tl.where(tl.program_id(1) == 0, size, 0).to(tl.uint64) * _SIZE_KEY
    tl.atomic_add(out_ptr + row, total.to(tl.int64, bitcast=True), mask=is_row, sem="relaxed")


def add_hashes(runs: Runs, out: Tensor) -> None:
    """Queue the work on the current stream of the tensors' device."""
    lines, row_pitch, line_pitch, width, _ = runs.geometry()
    rows, storage = runs.rows, runs.grid.untyped_storage()
    usual = width if runs.offsets is None else width // rows
    words = next((words for words in TILE_WIDTHS if usual <= 16 * words), TILE_WORDS)
    blocks = triton.cdiv(rows, TILE_WORDS // words)
    turns = max(1, min(lines * triton.cdiv(width, 8 * words), PROGRAMS // blocks))
    with launching_on(out.device):
        _hash_rows_kernel[(blocks, turns)](
            *(out, runs.spans(), runs.grid.data_ptr(), storage.data_ptr() + storage.nbytes()),
            *(rows, lines, row_pitch, line_pitch, width),
            ROWS=TILE_WORDS // words,
            WORDS=words,
            **OPTIONS,
        )

"""The segment copy in Triton. One program moves one tile of one segment."""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..backend import launching_on
from . import segments
from .memory import upload
from .segments import ENTRIES, LINES, WIDTH, Ints
from .wide import OPTIONS, TILE_BYTES, copy_run, fill_run

# Eight accesses in flight for each of 32 threads: enough to hide latency, with no spills.
ACCESSES = 256
# A line of fewer narrow accesses than this takes no more of them than its two ends would alone.
_NARROW_LINE = tl.constexpr(64)

# A kernel can read only those globals that are constexpr.
_SOURCE = tl.constexpr(segments.SOURCE)
_SOURCE_PITCH = tl.constexpr(segments.SOURCE_PITCH)
_TARGET = tl.constexpr(segments.TARGET)
_TARGET_PITCH = tl.constexpr(segments.TARGET_PITCH)
_LINES = tl.constexpr(LINES)
_WIDTH = tl.constexpr(WIDTH)
_IS_FILL = tl.constexpr(segments.IS_FILL)
_TILE_END = tl.constexpr(ENTRIES)


@triton.jit
def _move_tile(
    segment_ptr, count, begin, end, WORD: tl.constexpr, ACCESS_BYTES: tl.constexpr, ACCESSES: tl.constexpr
):
    """Move the bytes `[begin, end)` of a segment, counted through its lines. An access is one word or two."""
    WORDS: tl.constexpr = (ACCESS_BYTES + 7) // 8
    source = tl.load(segment_ptr + _SOURCE * count)
    source_pitch = tl.load(segment_ptr + _SOURCE_PITCH * count)
    target = tl.load(segment_ptr + _TARGET * count)
    target_pitch = tl.load(segment_ptr + _TARGET_PITCH * count)
    is_copy = tl.load(segment_ptr + _IS_FILL * count) == 0
    per_line = tl.load(segment_ptr + _WIDTH * count) // ACCESS_BYTES

    access = tl.arange(0, ACCESSES)[:, None]
    word = tl.arange(0, WORDS)[None, :]
    pattern = tl.where(word == 0, source, source_pitch).to(WORD)
    source_ptr = tl.multiple_of(source.to(tl.pointer_type(WORD)), ACCESS_BYTES)
    target_ptr = tl.multiple_of(target.to(tl.pointer_type(WORD)), ACCESS_BYTES)
    source_gap = source_pitch // ACCESS_BYTES - per_line
    target_gap = target_pitch // ACCESS_BYTES - per_line
    span = tl.minimum(per_line, ACCESSES).to(tl.int32)

    position = begin // ACCESS_BYTES
    stop = end // ACCESS_BYTES
    while position < stop:
        # 64-bit division is slow, so it is done once; each access then finds its line in 32 bits.
        first_line = position // per_line
        left_in_line = tl.minimum((first_line + 1) * per_line - position, ACCESSES).to(tl.int32)
        line = first_line + (access + (span - left_in_line)) // span
        live = access < tl.minimum(stop - position, ACCESSES).to(tl.int32)
        flat = position + access
        target_ptrs = target_ptr + ((flat + line * target_gap) * WORDS + word)
        if is_copy:
            data = tl.load(source_ptr + ((flat + line * source_gap) * WORDS + word), mask=live)
            tl.store(target_ptrs, data, mask=live)
        else:
            tl.store(target_ptrs, pattern, mask=live)
        position += ACCESSES


@triton.jit
def _move_lines(segment_ptr, count, begin, end):
    """Move the same bytes as `_move_tile`, a line at a time, in wide accesses at any alignment."""
    source = tl.load(segment_ptr + _SOURCE * count)
    source_pitch = tl.load(segment_ptr + _SOURCE_PITCH * count)
    target = tl.load(segment_ptr + _TARGET * count)
    target_pitch = tl.load(segment_ptr + _TARGET_PITCH * count)
    is_copy = tl.load(segment_ptr + _IS_FILL * count) == 0
    width = tl.load(segment_ptr + _WIDTH * count)
    line = begin // width
    while line * width < end:
        column = tl.maximum(begin - line * width, 0)
        size = tl.minimum(end - line * width, width) - column
        if is_copy:
            copy_run(source + line * source_pitch + column, target + line * target_pitch + column, size)
        else:
            fill_run(source, source_pitch, target + line * target_pitch + column, size)
        line += 1


@triton.jit(do_not_specialize=["count"])
def _copy_segments_kernel(table_ptr, count, TILE_BYTES: tl.constexpr, ACCESSES: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    count = count.to(tl.int64)
    tile_end_ptr = table_ptr + _TILE_END * count
    # Find the first segment whose tiles end after this one.
    low = count * 0
    high = count - 1
    while low < high:
        middle = (low + high) // 2
        is_before = tl.load(tile_end_ptr + middle) <= tile
        low = tl.where(is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
    segment_ptr = table_ptr + low
    width = tl.load(segment_ptr + _WIDTH * count)
    lines = tl.load(segment_ptr + _LINES * count)
    begin = (tile - tl.load(tile_end_ptr + low - 1, mask=low > 0, other=0)) * TILE_BYTES
    end = tl.minimum(begin + TILE_BYTES, lines * width)

    # The widest access to which every line's start and width are aligned. A fill has no source, and
    # a single line no pitch.
    is_copy = tl.load(segment_ptr + _IS_FILL * count) == 0
    pitches = tl.load(segment_ptr + _TARGET_PITCH * count)
    pitches |= tl.load(segment_ptr + _SOURCE_PITCH * count, mask=is_copy, other=0)
    bits = width | tl.load(segment_ptr + _TARGET * count) | tl.where(lines > 1, pitches, 0)
    bits |= tl.load(segment_ptr + _SOURCE * count, mask=is_copy, other=0)
    if bits & 15 == 0:
        _move_tile(segment_ptr, count, begin, end, tl.int64, 16, ACCESSES)
    elif (lines == 1) | (width >= (bits & (0 - bits)) * _NARROW_LINE):
        _move_lines(segment_ptr, count, begin, end)
    elif bits & 7 == 0:
        _move_tile(segment_ptr, count, begin, end, tl.int64, 8, ACCESSES)
    elif bits & 3 == 0:
        _move_tile(segment_ptr, count, begin, end, tl.int32, 4, ACCESSES)
    elif bits & 1 == 0:
        _move_tile(segment_ptr, count, begin, end, tl.int16, 2, ACCESSES)
    else:
        _move_tile(segment_ptr, count, begin, end, tl.int8, 1, ACCESSES)


def copy_segments(table: Ints, device: torch.device) -> None:
    """Queue the copy on the current stream of `device`."""
    ((table[LINES] * table[WIDTH] + (TILE_BYTES - 1)) // TILE_BYTES).cumsum(out=table[ENTRIES])
    grid = (int(table[ENTRIES, -1]),)
    with launching_on(device):
        _copy_segments_kernel[grid](
            upload(table, device), table.shape[1], TILE_BYTES=TILE_BYTES, ACCESSES=ACCESSES, **OPTIONS
        )

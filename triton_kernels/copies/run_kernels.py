"""Gather and pad in Triton, by a table of runs that lies on the device.

The work is laid out as one long line: each run's bytes, and after each a gap that stands for what it costs to
start one. A program takes one tile of that line. So a long row is shared among many programs, and no program
is left with more than a few short or empty rows.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..backend import launching_on
from .segments import Source
from .wide import OPTIONS, TILE_BYTES, copy_run, fill_run

# Starting a run takes about as long as one pass of a warp over its words.
GAP_BYTES = 512
_GAP = tl.constexpr(GAP_BYTES)
_TILE = tl.constexpr(TILE_BYTES)


# Nothing is specialised, so one build serves every call. The interpreter ignores the scalars' types, which is
# why those that could overflow are also cast.
@triton.jit(do_not_specialize=range(11))
def _take_runs_kernel(
    table_ptr,
    table_pitch: tl.int64,
    count: tl.int64,
    tiles: tl.int64,
    source: tl.int64,
    source_pitch: tl.int64,
    width: tl.int64,
    row_pitch: tl.int64,
    target: tl.int64,
    target_pitch: tl.int64,
    unit: tl.int64,
):
    program = tl.program_id(0).to(tl.int64)
    line = program // tiles
    begin = (program - line * tiles) * _TILE
    offsets_ptr = table_ptr + table_pitch
    # Find the last run that begins at or before this tile.
    run = line * 0
    high = count.to(tl.int64) - 1
    while run < high:
        middle = (run + high + 1) >> 1
        has_begun = tl.load(offsets_ptr + middle) * unit + middle * _GAP <= begin
        run = tl.where(has_begun, middle, run)
        high = tl.where(has_begun, high, middle - 1)
    offset = tl.load(offsets_ptr + run) * unit
    while (run < count) & (offset + run * _GAP < begin + _TILE):
        start = tl.load(table_ptr + run)
        following = tl.load(offsets_ptr + run + 1) * unit
        cut = begin - (offset + run * _GAP)
        first = tl.maximum(cut, 0)
        size = tl.minimum(cut + _TILE, following - offset) - first
        if size > 0:
            row = start // width
            at = source + line * source_pitch + row * row_pitch + (start - row * width) * unit
            copy_run(at + first, target + line * target_pitch + offset + first, size)
        offset = following
        run += 1


@triton.jit(do_not_specialize=range(11))
def _pad_runs_kernel(
    offsets_ptr,
    count: tl.int64,
    lines: tl.int64,
    source: tl.int64,
    source_pitch: tl.int64,
    target: tl.int64,
    target_pitch: tl.int64,
    unit: tl.int64,
    on_left: tl.int64,
    low: tl.int64,
    high: tl.int64,
):
    """The output has `count` lines in all, and `lines` to a row."""
    begin = tl.program_id(0).to(tl.int64) * _TILE
    stride = target_pitch.to(tl.int64) + _GAP
    index = begin // stride
    while (index < count) & (index * stride < begin + _TILE):
        row = index // lines
        start = tl.load(offsets_ptr + row) * unit
        size = tl.load(offsets_ptr + row + 1) * unit - start
        first = tl.maximum(begin - index * stride, 0)
        stop = tl.minimum(begin + _TILE - index * stride, stride - _GAP)
        line = target + index * target_pitch

        data = tl.where(on_left != 0, target_pitch - size, 0)
        data_first, data_stop = tl.maximum(first, data), tl.minimum(stop, data + size)
        if data_first < data_stop:
            at = source + (index - row * lines) * source_pitch + start
            copy_run(at + (data_first - data), line + data_first, data_stop - data_first)
        fill_first = tl.where(on_left != 0, first, tl.maximum(first, size))
        fill_stop = tl.where(on_left != 0, tl.minimum(stop, data), stop)
        if fill_first < fill_stop:
            fill_run(low.to(tl.int64), high.to(tl.int64), line + fill_first, fill_stop - fill_first)
        index += 1


def take_runs(table: Tensor, count: int, source: Source, width: int, row_pitch: int, out: Tensor) -> None:
    """Queue the gather. A run that starts at `s` lies at `s % width` in row `s // width` of the source."""
    pitch = out.nbytes // source.lines
    tiles = -(-(pitch + count * GAP_BYTES) // TILE_BYTES)
    with launching_on(out.device):
        _take_runs_kernel[(tiles * source.lines,)](
            *(table, table.stride(0), count, tiles),
            *(source.tensor.data_ptr(), source.pitch, width, row_pitch),
            *(out.data_ptr(), pitch, source.unit),
            **OPTIONS,
        )


def pad_runs(offsets: Tensor, source: Source, out: Tensor, on_left: bool, pattern: tuple[int, int]) -> None:
    """Queue the padding of the rows that `offsets` cut from the source."""
    count = out.shape[0] * source.lines
    with launching_on(out.device):
        _pad_runs_kernel[(-(-(out.nbytes + count * GAP_BYTES) // TILE_BYTES),)](
            *(offsets, count, source.lines, source.tensor.data_ptr(), source.pitch),
            *(out.data_ptr(), out.nbytes // count, source.unit, int(on_left), *pattern),
            **OPTIONS,
        )

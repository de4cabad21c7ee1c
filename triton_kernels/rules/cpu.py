"""The rule kernel in numba. It reads a row in blocks of 64 entries, and judges each as a word of bits."""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from ..numba_cache import compile_loop
from . import table as at
from .lanes import (
    LANES,
    count_ones,
    counts_from,
    keys_within,
    lowest_run,
    prefetch,
    spare_block,
    sum_of_gaps,
    zeros_before,
)
from .tasks import NO_ROW, Kind, Side

# All tasks judge one slice of their rows before the next, so that a field which several read comes from
# memory once. With this many entries in all, a slice stays in a core's own cache.
SLICE_ENTRIES = 1 << 15
# How many bytes ahead of a block to ask for memory. The CPU's own prefetcher stops at the end of each page.
AHEAD = 4096
# A thread costs about as much as judging this many entries. See `copies.cpu` for the square root.
THREAD_COST_ENTRIES = 1 << 20
_RANGE, _MASK, _POSITIONS, _CLOSE = map(int, Kind)
_ANY, _RIGHT, _LEFT, _BOTH = map(int, Side)

_helper = register_jitable(error_model="numpy", forceinline=True)


@intrinsic
def _pointer(_typing, address):
    return numba.types.voidptr(numba.int64), lambda _c, code, _s, args: code.inttoptr(
        args[0], cgutils.voidptr_t
    )


@intrinsic
def _as_float(_typing, bits):
    return numba.float64(numba.int64), lambda c, code, s, args: code.bitcast(
        args[0], c.get_value_type(s.return_type)
    )


@_helper
def _place(task, operand, row):
    """The address of a row, and its length."""
    address = task[operand + at.ADDRESS] + row * task[operand + at.ROW_STRIDE]
    length = task[operand + at.LENGTH]
    if task[operand + at.STARTS] == 0:
        return address, length
    start = numba.carray(_pointer(task[operand + at.STARTS]), row + 1, np.int64)[row]
    stop = numba.carray(_pointer(task[operand + at.STOPS]), row + 1, np.int64)[row]
    start = min(max(start, 0), length)
    return address + start * task[operand + at.TOKEN_STRIDE], min(max(stop, start), length) - start


@_helper
def _walk(task, operand):
    """An operand's strides in the outer and the inner loop, its width and its mantissa."""
    far, near = task[operand + at.LINE_STRIDE], task[operand + at.TOKEN_STRIDE]
    if task[at.ACROSS]:
        far, near = near, far
    return far, near, task[operand + at.WIDTH], task[operand + at.MANTISSA]


@_helper
def _copy(source, stride, count, spare, dtype):
    out = numba.carray(_pointer(spare), count, dtype)
    for i in range(count):
        out[i] = numba.carray(_pointer(source + i * stride), 1, dtype)[0]


@register_jitable
def _gather(source, stride, width, count, spare):
    if width == 8:
        _copy(source, stride, count, spare, np.int64)
    elif width == 4:
        _copy(source, stride, count, spare, np.int32)
    elif width == 2:
        _copy(source, stride, count, spare, np.int16)
    else:
        _copy(source, stride, count, spare, np.int8)


@_helper
def _block(address, walk, outer, first, count, spare):
    """Some entries of the row at `address`: where they lie if they make a block, or else in `spare`."""
    far, near, width, _ = walk
    source = address + outer * far + first * near
    if count == LANES and near == width:
        return source
    _gather(source, near, width, count, spare)
    return spare


@_helper
def _magnitude(width, mantissa):
    """All bits of a float but its sign, which is what its key flips. 0 for an integer."""
    return ~(-1 << (8 * width - 1)) if mantissa > 0 else 0


@_helper
def _zeros(block, width, mantissa):
    # A float's -0.0 has the key before that of 0.0.
    is_float = int(mantissa > 0)
    return keys_within(block, width, _magnitude(width, mantissa), -is_float, is_float)


@_helper
def _judge_row(task, row, spares):
    """The row at fault, or NO_ROW. Each kind gets a copy of the loop, without the others' branches."""
    if task[at.KIND] == _RANGE:
        return _judge_as(np.int64(_RANGE), task, row, spares)
    if task[at.KIND] == _MASK:
        return _judge_as(np.int64(_MASK), task, row, spares)
    if task[at.KIND] == _POSITIONS:
        return _judge_as(np.int64(_POSITIONS), task, row, spares)
    return _judge_as(np.int64(_CLOSE), task, row, spares)


@_helper
def _judge_as(kind, task, row, spares):
    lowest, span, is_empty, side = task[at.LOWEST_KEY], task[at.KEY_SPAN], task[at.IS_EMPTY], task[at.SIDE]
    subject, length = _place(task, at.SUBJECT, row)
    mask, mask_length = _place(task, at.MASK, row)
    other, other_length = _place(task, at.OTHER, row)
    walk, mask_walk, other_walk = _walk(task, at.SUBJECT), _walk(task, at.MASK), _walk(task, at.OTHER)
    (_, _, width, mantissa), (_, mask_stride, mask_width, mask_mantissa) = walk, mask_walk
    is_misfit = mask_width != 0 and mask_length != length and mask_length != at.ANY_LENGTH
    if is_misfit or (kind == _CLOSE and other_length != length):
        return row
    outers, inners = (length, task[at.LINES]) if task[at.ACROSS] else (task[at.LINES], length)
    flip = _magnitude(width, mantissa)
    one = (flip >> (mantissa + 1)) << mantissa if flip else 1  # the bits of the number 1
    # The ones of a mask, or the entries that are compared.
    counted, gaps = 0, 0.0
    for outer in range(outers):
        # The kept tokens, or the runs of ones, so far in this line. Then a mask's first and latest entry.
        so_far = first_is_one = last_is_one = 0
        for first in range(0, inners, LANES):
            count = min(LANES, inners - first)
            kept = live = -1 if count == LANES else ~(-1 << count)
            values = _block(subject, walk, outer, first, count, spares[0])
            prefetch(values + AHEAD, width)
            if kind == _RANGE and not is_empty:
                # Only what is outside the range counts, so most blocks need no look at the mask.
                kept &= ~keys_within(values, width, flip, lowest, span)
            if mask_width and kept:
                block = _block(mask, mask_walk, outer, first, count if mask_stride else 1, spares[1])
                zeros = _zeros(block, mask_width, mask_mantissa)
                kept &= ~zeros if mask_stride else (zeros & 1) - 1
            if kind == _MASK:
                ones = live & keys_within(values, width, 0, one, 0)
                if ones & ~kept or (ones != live and live & ~(ones | _zeros(values, width, mantissa))):
                    return row
                counted |= ones
                so_far += count_ones(ones & ~(ones << 1 | last_is_one))
                first_is_one, last_is_one = first_is_one if first else ones & 1, (ones >> (count - 1)) & 1
            elif not kept:
                continue
            elif kind == _RANGE:
                return row + (first + zeros_before(kept)) // task[at.PER_ROW]
            elif kind == _POSITIONS:
                while kept:
                    run = lowest_run(kept)
                    if run & ~counts_from(values, width, mantissa, so_far - zeros_before(kept)):
                        return row
                    so_far, kept = so_far + count_ones(run), kept ^ run
            else:
                others = _block(other, other_walk, outer, first, count, spares[1])
                scale = _as_float(task[at.SCALE_BITS])
                _, _, its_width, its_mantissa = other_walk
                gaps += sum_of_gaps(values, width, mantissa, others, its_width, its_mantissa, kept, scale)
                counted += count_ones(kept)
        most_runs = first_is_one if side == _RIGHT else last_is_one if side == _LEFT else 1
        if kind == _MASK and side != _ANY and so_far > most_runs:
            return row
    if kind == _MASK and counted:
        task[at.HAS_A_ONE] = 1
    elif kind == _MASK and task[at.NEEDS_A_ONE]:
        return row
    return row if kind == _CLOSE and not gaps <= counted * _as_float(task[at.LIMIT_BITS]) else NO_ROW


@_helper
def _entries(table):
    entries = 0
    for task in table:
        rows = 1 if task[at.SUBJECT + at.STARTS] else task[at.ROWS]
        entries += rows * task[at.LINES] * task[at.SUBJECT + at.LENGTH]
    return entries


def _judge_share(table, share, shares):
    """Judge one of `shares` equal parts of each task's rows."""
    spares, own = (spare_block(), spare_block()), _entries(table) // (SLICE_ENTRIES * shares) + 1
    for part in range(share * own, (share + 1) * own):
        for index in range(len(table)):
            # This view has no reference count, which would cost more than a short row does.
            task = numba.carray(_pointer(table[index].ctypes.data), at.COLUMNS, np.int64)
            rows, slices = task[at.ROWS], own * shares
            for row in range(rows * part // slices, rows * (part + 1) // slices):
                if task[at.FIRST_BAD] != NO_ROW:
                    break
                task[at.FIRST_BAD] = _judge_row(task, row, spares)


_entries_kernel = compile_loop(_entries, "int64(int64[:, ::1])")
_judge_share_kernel = compile_loop(_judge_share, "void(int64[:, ::1], int64, int64)", nogil=True)


def judge_table(table: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """Judge on up to `torch.get_num_threads()` threads of our own, as numba's pools don't survive fork."""
    shares = min(torch.get_num_threads(), math.isqrt(_entries_kernel(table) // THREAD_COST_ENTRIES))
    if shares <= 1:
        _judge_share_kernel(table, 0, 1)
        return torch.from_numpy(table)
    tables = np.stack([table] * shares)
    with ThreadPoolExecutor(shares - 1) as pool:
        started = [pool.submit(_judge_share_kernel, tables[n], n, shares) for n in range(1, shares)]
        _judge_share_kernel(tables[0], 0, shares)
    for future in started:
        future.result()
    table[:, at.FIRST_BAD], table[:, at.HAS_A_ONE] = (
        tables[..., at.FIRST_BAD].min(0),
        tables[..., at.HAS_A_ONE].max(0),
    )
    return torch.from_numpy(table)

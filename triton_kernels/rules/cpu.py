"""The rule kernel in numba. It reads a row in chunks, widened to 64 bits in a buffer that stays cached."""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls

from __future__ import annotations

import itertools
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
from .tasks import DTYPES, NO_ROW, UNSIGNED, Kind, Side

CHUNK = 1024
# All tasks judge one slice of their rows before the next, so that a field which several read comes from
# memory once.
SLICES = 32
# A thread costs about as much as judging this many entries. See `copies.cpu` for the square root.
THREAD_COST_ENTRIES = 1 << 20
_RANGE, _MASK, _POSITIONS, _CLOSE = map(int, Kind)
_ANY, _RIGHT, _LEFT, _BOTH = map(int, Side)
_FLOAT32 = DTYPES[torch.float32]

_helper = register_jitable(error_model="numpy")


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


@intrinsic
def _add_in_any_order(_typing, a, b):
    signature = numba.float64(numba.float64, numba.float64)
    return signature, lambda _c, code, _s, args: code.fadd(*args, flags=["reassoc"])


@_helper
def _widen(source, step, out):
    if step == 1:
        for i in range(len(out)):
            out[i] = source[i]
    else:
        for i in range(len(out)):
            out[i] = source[i * step]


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
def _chunk(task, operand, address, outer, first):
    """Where a chunk of the row at `address` starts, and how many entries apart its own lie."""
    far, near = task[operand + at.LINE_STRIDE], task[operand + at.TOKEN_STRIDE]
    if task[at.ACROSS]:
        far, near = near, far
    return _pointer(address + outer * far + first * near), near // task[operand + at.WIDTH]


@_helper
def _bits(task, operand, address, outer, first, out):
    """A chunk, sign-extended: in `out`, unless it is 64 bits wide as it lies."""
    width, count = task[operand + at.WIDTH], len(out)
    source, step = _chunk(task, operand, address, outer, first)
    if width == 8 and step == 1:
        return numba.carray(source, count, np.int64)
    if width == 8:
        _widen(numba.carray(source, count, np.int64), step, out)
    elif width == 4:
        _widen(numba.carray(source, count, np.int32), step, out)
    elif width == 2:
        _widen(numba.carray(source, count, np.int16), step, out)
    else:
        _widen(numba.carray(source, count, np.int8), step, out)
    return out


@_helper
def _significant(task, operand):
    """The bits of which one is set in every value but zero. A float's sign is not among them."""
    return (1 << 8 * task[operand + at.WIDTH] - 1) - 1 if task[operand + at.MANTISSA] > 0 else -1


@_helper
def _one(task, operand):
    mantissa = task[operand + at.MANTISSA]
    return _significant(task, operand) >> mantissa + 1 << mantissa if mantissa > 0 else 1


@_helper
def _numbers(task, operand, address, outer, first, spare, out):
    """A chunk as float64, in `out`."""
    mantissa = task[operand + at.MANTISSA]
    if mantissa == _FLOAT32:
        source, step = _chunk(task, operand, address, outer, first)
        _widen(numba.carray(source, len(out), np.float32), step, out)
        return out
    bits = _bits(task, operand, address, outer, first, spare[: len(out)])
    if mantissa == UNSIGNED:
        unsigned = np.uint64(-1) >> np.uint64(64 - 8 * task[operand + at.WIDTH])
        for i in range(len(out)):
            out[i] = np.uint64(bits[i]) & unsigned
    elif mantissa == 0:
        for i in range(len(out)):
            out[i] = bits[i]
    else:
        # Move the exponent and mantissa to where float64 has them, and correct the exponent's bias.
        significant = _significant(task, operand)
        infinity, shift = significant >> mantissa << mantissa, 52 - mantissa
        scale = _as_float(2046 - (significant >> mantissa + 1) << 52)
        for i in range(len(out)):
            size = bits[i] & significant
            top = 2047 << 52 if size >= infinity else 0
            out[i] = _as_float(size << shift | top | bits[i] & -1 << 63) * scale
    return out


@_helper
def _kept(task, address, outer, first, size, words):
    """A chunk of the mask, or of ones if there is none."""
    if task[at.MASK + at.WIDTH] == 0:
        return words[3, :size]
    return _bits(task, at.MASK, address, outer, first, words[1, :size])


@_helper
def _first_outside(task, subject, mask, outers, inners, words):
    """The inner index of a kept entry that is out of the range, or -1."""
    flip, keeps = max(_significant(task, at.SUBJECT), 0), _significant(task, at.MASK)
    lowest, span, is_empty = task[at.LOWEST_KEY], np.uint64(task[at.KEY_SPAN]), task[at.IS_EMPTY] != 0
    for outer in range(outers):
        for first in range(0, inners, CHUNK):
            size = min(CHUNK, inners - first)
            values = _bits(task, at.SUBJECT, subject, outer, first, words[0, :size])
            # A maximum vectorises, where a search would not. Most chunks then need no look at the mask.
            farthest = np.uint64(0)
            for i in range(size):
                farthest = max(farthest, np.uint64((values[i] ^ (values[i] >> 63 & flip)) - lowest))
            if farthest <= span and not is_empty:
                continue
            kept, found = _kept(task, mask, outer, first, size, words), size
            for i in range(size):
                is_outside = np.uint64((values[i] ^ (values[i] >> 63 & flip)) - lowest) > span
                found = min(found, i if (is_outside | is_empty) & (kept[i] & keeps != 0) else size)
            if found < size:
                return first + found
    return -1


@_helper
def _is_mask(task, subject, mask, lines, tokens, words):
    significant, one, keeps = (
        _significant(task, at.SUBJECT),
        _one(task, at.SUBJECT),
        _significant(task, at.MASK),
    )
    side, ones = task[at.SIDE], 0
    for line in range(lines):
        runs, starts_at_one, ends_at_one = 0, False, False
        for first in range(0, tokens, CHUNK):
            size = min(CHUNK, tokens - first)
            values = _bits(task, at.SUBJECT, subject, line, first, words[0, :size])
            kept, stray = _kept(task, mask, line, first, size, words), 0
            for i in range(size):
                stray += (values[i] & significant != 0) & ((values[i] != one) | (kept[i] & keeps == 0))
                ones |= values[i] & significant
            if stray:
                return False
            if side != _ANY:
                later = values[1:]
                for i in range(size - 1):
                    runs += (later[i] == one) & (values[i] != one)
                runs += (values[0] == one) & (not ends_at_one)
                starts_at_one |= (first == 0) & (values[0] == one)
                ends_at_one = values[size - 1] == one
        if runs > (starts_at_one if side == _RIGHT else ends_at_one if side == _LEFT else True):
            return False
    if ones:
        task[at.HAS_A_ONE] = 1
    return ones != 0 or task[at.NEEDS_A_ONE] == 0


@_helper
def _counts_up(task, subject, mask, lines, tokens, words, floats):
    keeps = _significant(task, at.MASK)
    for line in range(lines):
        count = 0
        for first in range(0, tokens, CHUNK):
            size = min(CHUNK, tokens - first)
            numbers = _numbers(task, at.SUBJECT, subject, line, first, words[0], floats[0, :size])
            kept = _kept(task, mask, line, first, size, words)
            # Most chunks keep one run of tokens, which needs no running count and so vectorises.
            start, stop, total = size, 0, 0
            for i in range(size):
                is_kept = kept[i] & keeps != 0
                start, stop = min(start, i if is_kept else size), max(stop, i + 1 if is_kept else 0)
                total += is_kept
            wrong = 0
            if total == stop - start:
                run = numbers[start:stop]
                for i in range(total):
                    wrong += run[i] != count + i
                count += total
            else:
                for i in range(start, stop):
                    is_kept = kept[i] & keeps != 0
                    wrong += is_kept & (numbers[i] != count)
                    count += is_kept
            if wrong:
                return False
    return True


@_helper
def _is_close(task, subject, mask, other, outers, inners, words, floats):
    keeps, scale = _significant(task, at.MASK), _as_float(task[at.SCALE_BITS])
    total, count = 0.0, 0
    for outer in range(outers):
        for first in range(0, inners, CHUNK):
            size = min(CHUNK, inners - first)
            ours = _numbers(task, at.SUBJECT, subject, outer, first, words[0], floats[0, :size])
            theirs = _numbers(task, at.OTHER, other, outer, first, words[2], floats[1, :size])
            kept = _kept(task, mask, outer, first, size, words)
            for i in range(size):
                is_kept = kept[i] & keeps != 0
                gap = np.floor(abs(ours[i] - theirs[i]) * scale)
                total = _add_in_any_order(total, gap if is_kept & (ours[i] != theirs[i]) else 0.0)
                count += is_kept
    return total <= count * _as_float(task[at.LIMIT_BITS])


@_helper
def _judge_row(task, row, words, floats):
    """The row at fault, or NO_ROW."""
    kind, has_mask = task[at.KIND], task[at.MASK + at.WIDTH] != 0
    subject, length = _place(task, at.SUBJECT, row)
    mask, mask_length = _place(task, at.MASK, row)
    other, other_length = _place(task, at.OTHER, row)
    if has_mask and mask_length != length and mask_length != at.ANY_LENGTH:
        return row
    outers = length if task[at.ACROSS] else task[at.LINES]
    inners = task[at.LINES] if task[at.ACROSS] else length
    if kind == _RANGE:
        index = _first_outside(task, subject, mask, outers, inners, words)
        return NO_ROW if index < 0 else row + index // task[at.PER_ROW]
    if kind == _MASK:
        holds = _is_mask(task, subject, mask, outers, inners, words)
    elif kind == _POSITIONS:
        holds = _counts_up(task, subject, mask, outers, inners, words, floats)
    else:
        holds = other_length == length and _is_close(
            task, subject, mask, other, outers, inners, words, floats
        )
    return NO_ROW if holds else row


def _judge_slices(table, begin, end):
    # Each operand's chunk, and a mask that keeps everything.
    scratch = np.ones((6, CHUNK), np.int64)
    # These views have no reference counts, which would cost more than a short row does.
    words = numba.carray(_pointer(scratch.ctypes.data), (4, CHUNK), np.int64)
    floats = numba.carray(_pointer(scratch[4:].ctypes.data), (2, CHUNK), np.float64)
    for part in range(begin, end):
        for index in range(len(table)):
            task = numba.carray(_pointer(table[index].ctypes.data), at.COLUMNS, np.int64)
            for row in range(task[at.ROWS] * part // SLICES, task[at.ROWS] * (part + 1) // SLICES):
                if task[at.FIRST_BAD] != NO_ROW:
                    break
                task[at.FIRST_BAD] = _judge_row(task, row, words, floats)
    return scratch[0, 0]  # keeps it alive until here


_judge_slices_kernel = compile_loop(_judge_slices, "int64(int64[:, ::1], int64, int64)", nogil=True)


def judge_table(table: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """Judge on up to `torch.get_num_threads()` threads of our own, as numba's pools don't survive fork."""
    shares = torch.get_num_threads()
    if shares > 1:
        rows = np.where(table[:, at.SUBJECT + at.STARTS], 1, table[:, at.ROWS])
        entries = rows @ (table[:, at.LINES] * table[:, at.SUBJECT + at.LENGTH])
        shares = min(shares, math.isqrt(entries // THREAD_COST_ENTRIES))
    if shares <= 1:
        _judge_slices_kernel(table, 0, SLICES)
        return torch.from_numpy(table)
    tables = np.stack([table] * shares)
    own, *others = zip(
        tables, itertools.pairwise(SLICES * n // shares for n in range(shares + 1)), strict=True
    )
    with ThreadPoolExecutor(shares - 1) as pool:
        started = [pool.submit(_judge_slices_kernel, copy, *span) for copy, span in others]
        _judge_slices_kernel(own[0], *own[1])
    for future in started:
        future.result()
    table[:, at.FIRST_BAD], table[:, at.HAS_A_ONE] = (
        tables[..., at.FIRST_BAD].min(0),
        tables[..., at.HAS_A_ONE].max(0),
    )
    return torch.from_numpy(table)

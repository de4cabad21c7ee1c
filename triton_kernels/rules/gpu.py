"""The rule kernel in Triton. One program judges one row of one task, or a piece of a long row."""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..backend import launching_on
from ..copies.memory import upload
from . import table as at
from .tasks import NO_ROW, UNSIGNED, Kind, Side

# Four entries for each of 128 threads: three operands of 64 bits then stay in registers.
TILE = 512
# A range has no order, so a row of logits is shared out in pieces of this many tiles.
TILES_PER_PIECE = 16
# Enough programs to fill any card many times over. Beyond that, each takes several rows.
PROGRAMS = 1 << 14
# A fused multiply-add would round the gaps otherwise than the CPU does.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

# A kernel can read only those globals that are constexpr.
_FIRST_BAD, _HAS_A_ONE, _KIND, _ROWS = map(tl.constexpr, (at.FIRST_BAD, at.HAS_A_ONE, at.KIND, at.ROWS))
_LINES, _ACROSS, _PER_ROW, _COLUMNS = map(tl.constexpr, (at.LINES, at.ACROSS, at.PER_ROW, at.COLUMNS))
_LOWEST_KEY, _KEY_SPAN, _IS_EMPTY = map(tl.constexpr, (at.LOWEST_KEY, at.KEY_SPAN, at.IS_EMPTY))
_SIDE, _NEEDS_A_ONE = map(tl.constexpr, (at.SIDE, at.NEEDS_A_ONE))
_SCALE_BITS, _LIMIT_BITS = map(tl.constexpr, (at.SCALE_BITS, at.LIMIT_BITS))
_SUBJECT, _MASK, _OTHER = map(tl.constexpr, (at.SUBJECT, at.MASK, at.OTHER))
_ADDRESS, _ROW_STRIDE, _LENGTH = map(tl.constexpr, (at.ADDRESS, at.ROW_STRIDE, at.LENGTH))
_TOKEN_STRIDE, _LINE_STRIDE = map(tl.constexpr, (at.TOKEN_STRIDE, at.LINE_STRIDE))
_STARTS, _STOPS, _WIDTH, _MANTISSA = map(tl.constexpr, (at.STARTS, at.STOPS, at.WIDTH, at.MANTISSA))
_NO_ROW, _UNSIGNED, _ANY_LENGTH = map(tl.constexpr, (NO_ROW, UNSIGNED, at.ANY_LENGTH))
_RANGE, _IS_MASK, _POSITIONS, _CLOSE = (tl.constexpr(int(kind)) for kind in Kind)
_ANY, _RIGHT, _LEFT, _BOTH = (tl.constexpr(int(side)) for side in Side)


@triton.jit
def _place(operand_ptr, row, is_across):
    """The address of a row, its length, and the strides of the outer and the inner loop."""
    address = tl.load(operand_ptr + _ADDRESS) + row * tl.load(operand_ptr + _ROW_STRIDE)
    length = tl.load(operand_ptr + _LENGTH)
    by_token = tl.load(operand_ptr + _TOKEN_STRIDE)
    by_line = tl.load(operand_ptr + _LINE_STRIDE)
    starts = tl.load(operand_ptr + _STARTS)
    if starts != 0:
        start = tl.load(starts.to(tl.pointer_type(tl.int64)) + row)
        stop = tl.load(tl.load(operand_ptr + _STOPS).to(tl.pointer_type(tl.int64)) + row)
        start = tl.minimum(tl.maximum(start, 0), length)
        address += start * by_token
        length = tl.minimum(tl.maximum(stop, start), length) - start
    return address, length, tl.where(is_across, by_token, by_line), tl.where(is_across, by_line, by_token)


@triton.jit
def _bits(operand_ptr, addresses, live):
    """Entries of any dtype, sign-extended. They are 0 where not live, and 1 for an absent operand."""
    width = tl.load(operand_ptr + _WIDTH)
    if width == 8:
        bits = tl.load(addresses.to(tl.pointer_type(tl.int64)), mask=live, other=0)
    elif width == 4:
        bits = tl.load(addresses.to(tl.pointer_type(tl.int32)), mask=live, other=0).to(tl.int64)
    elif width == 2:
        bits = tl.load(addresses.to(tl.pointer_type(tl.int16)), mask=live, other=0).to(tl.int64)
    elif width == 1:
        bits = tl.load(addresses.to(tl.pointer_type(tl.int8)), mask=live, other=0).to(tl.int64)
    else:
        bits = live.to(tl.int64)
    return bits


@triton.jit
def _significant(operand_ptr):
    """The bits of which one is set in every value but zero. A float's sign is not among them."""
    unused = 64 - 8 * tl.maximum(tl.load(operand_ptr + _WIDTH), 1)
    return tl.where(tl.load(operand_ptr + _MANTISSA) > 0, tl.full([], _NO_ROW, tl.int64) >> unused, -1)


@triton.jit
def _numbers(operand_ptr, bits):
    mantissa = tl.load(operand_ptr + _MANTISSA)
    if mantissa == _UNSIGNED:
        unused = (64 - 8 * tl.load(operand_ptr + _WIDTH)).to(tl.uint64)
        numbers = (bits.to(tl.uint64) << unused >> unused).to(tl.float64)
    elif mantissa == 0:
        numbers = bits.to(tl.float64)
    else:
        # Move the exponent and mantissa to where float64 has them, and correct the exponent's bias.
        significant = _significant(operand_ptr)
        size = bits & significant
        top = tl.where(size >= (significant >> mantissa << mantissa), 2047, 0).to(tl.int64) << 52
        scale = ((2046 - (significant >> (mantissa + 1))) << 52).to(tl.float64, bitcast=True)
        moved = (size << (52 - mantissa)) | top | (bits >> 63 << 63)
        numbers = moved.to(tl.float64, bitcast=True) * scale
    return numbers


@triton.jit
def _judge_row(task_ptr, row, piece, pieces, TILE: tl.constexpr):
    kind = tl.load(task_ptr + _KIND)
    is_across = tl.load(task_ptr + _ACROSS) != 0
    subject, length, subject_far, subject_near = _place(task_ptr + _SUBJECT, row, is_across)
    mask, mask_length, mask_far, mask_near = _place(task_ptr + _MASK, row, is_across)
    other, other_length, other_far, other_near = _place(task_ptr + _OTHER, row, is_across)
    is_misfit = (
        (tl.load(task_ptr + _MASK + _WIDTH) != 0) & (mask_length != _ANY_LENGTH) & (mask_length != length)
    )
    is_misfit |= (kind == _CLOSE) & (other_length != length)
    lines = tl.load(task_ptr + _LINES)
    inners = tl.where(is_across, lines, length)
    per_line = (inners + (TILE - 1)) // TILE
    tiles = tl.where(is_misfit, 0, tl.where(is_across, length, lines) * per_line)
    keeps = _significant(task_ptr + _MASK)
    significant = _significant(task_ptr + _SUBJECT)

    # Each lane keeps its own findings, so that most tiles need no word between threads.
    first_fault = tl.full([TILE], _NO_ROW, tl.int64)
    counted = tl.zeros([TILE], tl.int64)
    gaps = tl.zeros([TILE], tl.float64)
    # The kept tokens, or the runs of ones, so far in this line.
    so_far = row * 0
    tile = piece
    while tile < tiles:
        outer = tile // per_line
        first = (tile - outer * per_line) * TILE
        inner = first + tl.arange(0, TILE)
        live = inner < inners
        so_far = tl.where(first == 0, 0, so_far)
        addresses = subject + outer * subject_far + inner * subject_near
        values = _bits(task_ptr + _SUBJECT, addresses, live)
        kept = (_bits(task_ptr + _MASK, mask + outer * mask_far + inner * mask_near, live) & keeps) != 0
        if kind == _RANGE:
            key = values ^ ((values >> 63) & tl.maximum(significant, 0))
            above = (key - tl.load(task_ptr + _LOWEST_KEY)).to(tl.uint64)
            is_outside = above > tl.load(task_ptr + _KEY_SPAN).to(tl.uint64)
            bad = kept & (is_outside | (tl.load(task_ptr + _IS_EMPTY) != 0))
        elif kind == _IS_MASK:
            ones = (values & significant) != 0
            bad = ones & ((_numbers(task_ptr + _SUBJECT, values) != 1) | ~kept)
            counted += ones.to(tl.int64)
            side = tl.load(task_ptr + _SIDE)
            if side != _ANY:
                follows = live & (inner > 0)
                before = (_bits(task_ptr + _SUBJECT, addresses - subject_near, follows) & significant) != 0
                bad |= (side == _RIGHT) & follows & ones & ~before
                bad |= (side == _LEFT) & before & ~ones
                if side == _BOTH:
                    so_far += tl.sum((ones & ~before).to(tl.int32))
                    bad |= so_far > 1
        elif kind == _POSITIONS:
            positions = so_far + tl.cumsum(kept.to(tl.int32), 0) - 1
            bad = kept & (_numbers(task_ptr + _SUBJECT, values) != positions.to(tl.float64))
            so_far += tl.sum(kept.to(tl.int32))
        else:
            ours = _numbers(task_ptr + _SUBJECT, values)
            others = _bits(task_ptr + _OTHER, other + outer * other_far + inner * other_near, live)
            theirs = _numbers(task_ptr + _OTHER, others)
            scale = tl.load(task_ptr + _SCALE_BITS).to(tl.float64, bitcast=True)
            gaps += tl.where(kept & (ours != theirs), tl.floor(tl.abs(ours - theirs) * scale), 0.0)
            counted += kept.to(tl.int64)
            bad = inner < 0
        first_fault = tl.minimum(first_fault, tl.where(bad, inner, _NO_ROW))
        tile += pieces

    fault = tl.min(first_fault)
    count = tl.sum(counted)
    is_bad = is_misfit
    if kind == _CLOSE:
        limit = tl.load(task_ptr + _LIMIT_BITS).to(tl.float64, bitcast=True)
        is_bad |= ~(tl.sum(gaps) <= count.to(tl.float64) * limit)
    elif kind == _IS_MASK:
        is_bad |= (count == 0) & (tl.load(task_ptr + _NEEDS_A_ONE) != 0)
        if count > 0:
            tl.atomic_max(task_ptr + _HAS_A_ONE, 1, sem="relaxed")
    fault = tl.where(is_bad, 0, fault)
    if fault != _NO_ROW:
        tl.atomic_min(task_ptr + _FIRST_BAD, row + fault // tl.load(task_ptr + _PER_ROW), sem="relaxed")


@triton.jit
def _judge_rules_kernel(table_ptr, TILE: tl.constexpr, TILES_PER_PIECE: tl.constexpr):
    # Tasks are on the axis that runs fastest, so that those which read one row find it in the cache.
    task_ptr = table_ptr + tl.program_id(0).to(tl.int64) * _COLUMNS
    rows = tl.load(task_ptr + _ROWS)
    entries = tl.load(task_ptr + _SUBJECT + _LENGTH) * tl.load(task_ptr + _LINES)
    entries = tl.where(tl.load(task_ptr + _SUBJECT + _STARTS) != 0, entries // tl.maximum(rows, 1), entries)
    pieces = tl.where(tl.load(task_ptr + _KIND) == _RANGE, entries // (TILE * TILES_PER_PIECE) + 1, 1)
    unit = tl.program_id(1).to(tl.int64)
    while unit < rows * pieces:
        _judge_row(task_ptr, unit // pieces, unit % pieces, pieces, TILE)
        unit += tl.num_programs(1)


def judge_table(table: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """Queue the kernel on the current stream of `device`, and return the table that it will answer in."""
    # Any number of programs will do, so the longest row stands in for the number of pieces.
    most = table.max(0).tolist()
    units = most[at.ROWS] * (most[at.LINES] * most[at.SUBJECT + at.LENGTH] // (TILE * TILES_PER_PIECE) + 1)
    grid = len(table), max(1, min(units, PROGRAMS // len(table)))
    uploaded = upload(table, device)
    with launching_on(device):
        _judge_rules_kernel[grid](uploaded, TILE=TILE, TILES_PER_PIECE=TILES_PER_PIECE, **OPTIONS)
    return uploaded

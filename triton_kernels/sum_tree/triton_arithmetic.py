"""`arithmetic` once more, in Triton. That module explains each step."""

# mypy: allow-untyped-defs, allow-untyped-decorators

from __future__ import annotations

import triton
import triton.language as tl

from . import arithmetic

_CELLS = tl.constexpr(arithmetic.CELLS)
_EXP2_START = tl.constexpr(arithmetic.EXP2_START)
_LOW_28 = tl.constexpr(arithmetic.LOW_28)
_LOW_31 = tl.constexpr(arithmetic.LOW_31)
_LOW_32 = tl.constexpr(arithmetic.LOW_32)


@triton.jit
def _interpolate(table_ptr, fraction):
    cell_ptr = table_ptr + ((fraction >> 28) & (_CELLS - 1))
    low = tl.load(cell_ptr)
    return low + (((tl.load(cell_ptr + 1) - low) * (fraction & _LOW_28)) >> 28)


@triton.jit
def _log2(table_ptr, bits):
    return ((bits >> 52) << 32) + _interpolate(table_ptr, bits >> 12)


@triton.jit
def _significand(table_ptr, exponent):
    return (_interpolate(table_ptr + _EXP2_START, (exponent & _LOW_32) << 8) + (1 << 8)) >> 9


@triton.jit
def _times(value, factor):
    return ((value >> 22) * factor + (((value & ((1 << 22) - 1)) * factor) >> 22)) >> 10


@triton.jit
def mass_of(table_ptr, priority, log_limit, alpha, mass_bits):
    exponent = (mass_bits << 32) - _times(log_limit - _log2(table_ptr, tl.maximum(priority, 0)), alpha)
    exponent = tl.maximum(exponent, 0)
    doubled = (_significand(table_ptr, exponent) << 38) >> (60 - (exponent >> 32))
    return tl.where(priority > 0, (doubled + 1) >> 1, 0)


@triton.jit
def _log2_of_mass(table_ptr, mass):
    return _log2(table_ptr, mass.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 29)


@triton.jit
def weight_of(table_ptr, mass, least, beta):
    exponent = (126 << 32) - _times(_log2_of_mass(table_ptr, mass) - _log2_of_mass(table_ptr, least), beta)
    bits = ((exponent >> 32) << 23) + _significand(table_ptr, exponent)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def target_of(position, count, total, draw, key0, key1):
    zero = tl.zeros_like(position).to(tl.uint32)
    word0, word1, _, _ = tl.philox_impl(
        position.to(tl.uint32),
        zero,
        zero + draw.to(tl.uint32),
        zero + (draw >> 32).to(tl.uint32),
        key0.to(tl.uint32),
        key1.to(tl.uint32),
        10,
    )
    high, low = (word0.to(tl.int64) & _LOW_32) >> 1, (word1.to(tl.int64) & _LOW_32) >> 1
    total_high, total_low = total >> 31, total & _LOW_31
    offset = high * total_high + ((high * total_low + low * total_high + ((low * total_low) >> 31)) >> 31)
    return position * (total // count) + (position * (total % count) + offset) // count


@triton.jit
def stamp_of(slot, capacity, added):
    cursor = added % capacity
    return added - cursor + slot - tl.where(slot >= cursor, capacity, 0)

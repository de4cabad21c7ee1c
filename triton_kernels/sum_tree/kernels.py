"""The sum tree in Triton. The helpers repeat `arithmetic`, which explains them.

No kernel reads with a plain load what it also writes, so none needs a barrier. The tree is written with
integer atomics alone, whose order doesn't matter.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import launching_on
from . import arithmetic
from .tree import FAN_OUT, SumTree, Written

# Small programs spread work that is bound by latency. No thread is spare, even in warps of 64.
BLOCK = 128
OPTIONS = {"num_warps": 2, "enable_fp_fusion": False}
# The weights need the least mass of the whole batch, so one program computes them, in wider steps.
WEIGH_BLOCK = 1024
WEIGH_OPTIONS = OPTIONS | {"num_warps": 16}

_FAN_OUT = tl.constexpr(FAN_OUT)
_CELLS = tl.constexpr(arithmetic.CELLS)
_EXP2_START = tl.constexpr(arithmetic.EXP2_START)
_LOW_28 = tl.constexpr(arithmetic.LOW_28)
_LOW_31 = tl.constexpr(arithmetic.LOW_31)
_LOW_32 = tl.constexpr(arithmetic.LOW_32)
# The words of a write's report.
_INVALID, _STALE, _LARGEST, _CHANGE = map(tl.constexpr, range(4))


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
def _mass(table_ptr, priority, log_limit, alpha, mass_bits):
    exponent = (mass_bits << 32) - _times(log_limit - _log2(table_ptr, tl.maximum(priority, 0)), alpha)
    exponent = tl.maximum(exponent, 0)
    doubled = (_significand(table_ptr, exponent) << 38) >> (60 - (exponent >> 32))
    return tl.where(priority > 0, (doubled + 1) >> 1, 0)


@triton.jit
def _log2_of_mass(table_ptr, mass):
    return _log2(table_ptr, mass.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64) << 29)


@triton.jit
def _target(position, count, total, draw, key0, key1):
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
def _stamp(slot, capacity, added):
    cursor = added % capacity
    return added - cursor + slot - tl.where(slot >= cursor, capacity, 0)


@triton.jit
def _positions(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


# Scalars are typed and unspecialised, so that a counter's value never causes a recompilation. The
# interpreter ignores the types, which is why each is also cast.
@triton.jit(do_not_specialize=["count", "capacity", "added", "draw", "key0", "key1"])
def _walk_kernel(
    nodes_ptr,
    starts_ptr,
    slots_ptr,
    stamps_ptr,
    count: tl.int64,
    capacity: tl.int64,
    added: tl.int64,
    draw: tl.int64,
    key0: tl.int64,
    key1: tl.int64,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    count, capacity, added = count.to(tl.int64), capacity.to(tl.int64), added.to(tl.int64)
    position = _positions(BLOCK)
    inside = position < count
    # Spare lanes repeat the first entry's walk, so that their loads stay inside the tree.
    remaining = _target(
        tl.where(inside, position, 0), count, tl.load(nodes_ptr), draw.to(tl.int64), key0, key1
    )
    slot = tl.zeros_like(position)
    for level in range(1, LEVELS):
        slot *= _FAN_OUT
        first_ptr = nodes_ptr + tl.load(starts_ptr + level) + slot
        beyond = remaining
        for child in tl.static_range(_FAN_OUT - 1):
            beyond -= tl.load(first_ptr + child)
            slot += (beyond >= 0).to(tl.int64)
            remaining = tl.where(beyond >= 0, beyond, remaining)
    tl.store(slots_ptr + position, slot, mask=inside)
    tl.store(stamps_ptr + position, _stamp(slot, capacity, added), mask=inside)


@triton.jit
def _drawn_masses(leaves_ptr, slots_ptr, position, count):
    """Lanes past the end repeat the last entry."""
    return tl.load(leaves_ptr + tl.load(slots_ptr + tl.minimum(position, count - 1)))


@triton.jit(do_not_specialize=["first_leaf", "count", "beta"])
def _weigh_kernel(
    nodes_ptr,
    table_ptr,
    slots_ptr,
    weights_ptr,
    first_leaf: tl.int64,
    count: tl.int64,
    beta: tl.int64,
    BLOCK: tl.constexpr,
):
    count, beta = count.to(tl.int64), beta.to(tl.int64)
    leaves_ptr = nodes_ptr + first_leaf
    lane = tl.arange(0, BLOCK).to(tl.int64)
    least = _drawn_masses(leaves_ptr, slots_ptr, lane, count)
    done = tl.full((), BLOCK, tl.int64)
    while done < count:
        least = tl.minimum(least, _drawn_masses(leaves_ptr, slots_ptr, done + lane, count))
        done += BLOCK
    log_least = _log2_of_mass(table_ptr, tl.min(least, axis=0))

    done = tl.full((), 0, tl.int64)
    while done < count:
        position = done + lane
        ratio = _log2_of_mass(table_ptr, _drawn_masses(leaves_ptr, slots_ptr, position, count)) - log_least
        exponent = (126 << 32) - _times(ratio, beta)
        bits = ((exponent >> 32) << 23) + _significand(table_ptr, exponent)
        tl.store(
            weights_ptr + position, bits.to(tl.int32).to(tl.float32, bitcast=True), mask=position < count
        )
        done += BLOCK


@triton.jit(do_not_specialize=["count", "capacity", "added", "limit", "ticket"])
def _claim_kernel(
    claims_ptr,
    report_ptr,
    slots_ptr,
    priorities_ptr,
    stamps_ptr,
    count: tl.int64,
    capacity: tl.int64,
    added: tl.int64,
    limit: tl.int64,
    ticket: tl.int64,
    STAMPED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Check every entry, and leave in each slot's claim the ticket of its last live entry."""
    capacity, added = capacity.to(tl.int64), added.to(tl.int64)
    position = _positions(BLOCK)
    inside = position < count
    slot = tl.load(slots_ptr + position, mask=inside, other=0)
    priority = tl.load(priorities_ptr + position, mask=inside, other=0)
    is_zero = (priority << 1) == 0
    valid = (is_zero | ((priority > 0) & (priority <= limit))) & (slot >= 0)
    valid &= slot < tl.minimum(added, capacity)
    live = inside
    if STAMPED:
        given = tl.load(stamps_ptr + position, mask=inside, other=0)
        current = _stamp(slot, capacity, added)
        valid &= (given >= 0) & (given <= current) & (given % capacity == slot)
        live = inside & (given == current)
        stale = tl.sum((inside & (given != current)).to(tl.int64), axis=0)
        tl.atomic_add(report_ptr + _STALE, stale, sem="relaxed")
    invalid = tl.sum(tl.where(valid, 0, inside.to(tl.int64)), axis=0)
    tl.atomic_add(report_ptr + _INVALID, invalid, sem="relaxed")
    tl.atomic_max(report_ptr + _LARGEST, tl.max(tl.where(live, priority, 0), axis=0), sem="relaxed")
    tl.atomic_max(claims_ptr + slot, ticket + position, mask=live & valid, sem="relaxed")


@triton.jit(do_not_specialize=["count", "log_limit", "alpha", "mass_bits", "ticket"])
def _write_kernel(
    nodes_ptr,
    starts_ptr,
    table_ptr,
    claims_ptr,
    report_ptr,
    slots_ptr,
    priorities_ptr,
    count: tl.int64,
    log_limit: tl.int64,
    alpha: tl.int64,
    mass_bits: tl.int64,
    ticket: tl.int64,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the one entry that holds each slot's claim, unless any entry was invalid."""
    position = _positions(BLOCK)
    wanted = position < tl.where(tl.load(report_ptr + _INVALID) == 0, count, 0)
    slot = tl.load(slots_ptr + position, mask=wanted, other=0)
    wins = wanted & (tl.load(claims_ptr + slot) == ticket + position)
    priority = tl.load(priorities_ptr + position, mask=wins, other=0)
    mass = _mass(table_ptr, priority, log_limit.to(tl.int64), alpha.to(tl.int64), mass_bits.to(tl.int64))
    # Read with an atomic: the compiler may repeat a load in another thread, which could see the new mass.
    # An exchange would do, but Triton 3.6 can't compile one for AMD.
    leaf_ptr = nodes_ptr + tl.load(starts_ptr + (LEVELS - 1)) + slot
    change = tl.where(wins, mass - tl.atomic_add(leaf_ptr, 0, mask=wins, sem="relaxed"), 0)
    node = slot
    for height in range(LEVELS - 1):
        node_ptr = nodes_ptr + tl.load(starts_ptr + (LEVELS - 1 - height)) + node
        tl.atomic_add(node_ptr, change, mask=wins, sem="relaxed")
        node //= _FAN_OUT
    block_change = tl.sum(change, axis=0)
    tl.atomic_add(nodes_ptr, block_change, sem="relaxed")
    tl.atomic_add(report_ptr + _CHANGE, block_change, sem="relaxed")


def sample(
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int
) -> tuple[Tensor, Tensor, Tensor]:
    slots = torch.empty(count, dtype=torch.int64, device=tree.device)
    stamps = torch.empty_like(slots)
    weights = torch.empty_like(slots, dtype=torch.float32)
    walk = (tree.nodes, tree.starts, slots, stamps, count, tree.capacity, added, draw, key0, key1)
    weigh = (tree.nodes, tree.table, slots, weights, tree.level_starts[-1], count, beta)
    with launching_on(tree.device):
        _walk_kernel[(-(-count // BLOCK),)](*walk, len(tree.level_starts), BLOCK, **OPTIONS)
        _weigh_kernel[(1,)](*weigh, WEIGH_BLOCK, **WEIGH_OPTIONS)
    return slots, weights, stamps


def write(
    tree: SumTree, slots: Tensor, priorities: Tensor, stamps: Tensor | None, added: int
) -> Written | None:
    if tree.claims is None:
        tree.claims = torch.zeros(tree.capacity, dtype=torch.int64, device=tree.device)
    # Tickets only rise, so the claims of earlier writes never need clearing.
    count, ticket = len(slots), tree.next_ticket
    tree.next_ticket += count
    report = torch.zeros(4, dtype=torch.int64, device=tree.device)
    stamped, grid = stamps is not None, (-(-count // BLOCK),)
    entries = (tree.claims, report, slots, priorities)
    claim = (*entries, stamps if stamped else slots, count, tree.capacity, added, tree.limit, ticket)
    scale = (tree.log_limit, tree.alpha, tree.mass_bits)
    apply = (tree.nodes, tree.starts, tree.table, *entries, count, *scale, ticket)
    with launching_on(tree.device):
        _claim_kernel[grid](*claim, stamped, BLOCK, **OPTIONS)
        _write_kernel[grid](*apply, len(tree.level_starts), BLOCK, **OPTIONS)
    invalid, stale, largest, change = report.tolist()
    return None if invalid else Written(stale, largest, change)

"""The sum tree in Triton. A draw that fits one program is one launch, a larger one two, and a write two.

No kernel reads with a plain load what it also writes, so none needs a barrier. The tree is written with
integer atomics alone, whose order doesn't matter.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..backend import launching_on
from .reference import largest_mass, shuffle_keys
from .tree import FAN_OUT, Drawn, Longs, SumTree, Vector, Written
from .triton_arithmetic import mass_of, stamp_of, target_of, weight_of

__all__ = ["largest_mass", "sample", "shuffle_keys", "write"]

# Small programs spread work that is bound by latency. No thread is spare, even in warps of 64.
BLOCK = 128
OPTIONS = {"num_warps": 2, "enable_fp_fusion": False}
# The weights need the least mass of the whole batch, so one program computes them, in wider steps.
WEIGH_BLOCK = 1024
WEIGH_OPTIONS = OPTIONS | {"num_warps": 16}

_FAN_OUT = tl.constexpr(FAN_OUT)
# The words of a write's report.
_INVALID, _STALE, _LARGEST, _CHANGE, _WORDS = map(tl.constexpr, range(5))


@triton.jit
def _positions(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


# Scalars are typed and unspecialised, so that a counter's value never causes a recompilation. The
# interpreter ignores the types, which is why each is also cast.
@triton.jit(do_not_specialize=["count", "capacity", "added", "draw", "key0", "key1", "beta"])
def _walk_kernel(
    nodes_ptr,
    starts_ptr,
    table_ptr,
    order_ptr,
    slots_ptr,
    kept_ptr,
    stamps_ptr,
    weights_ptr,
    count: tl.int64,
    capacity: tl.int64,
    added: tl.int64,
    draw: tl.int64,
    key0: tl.int64,
    key1: tl.int64,
    beta: tl.int64,
    LEVELS: tl.constexpr,
    SHUFFLED: tl.constexpr,
    WEIGHS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Find each entry's slot and stamp. A program that has the whole batch finds the weights too."""
    count, capacity, added = count.to(tl.int64), capacity.to(tl.int64), added.to(tl.int64)
    position = _positions(BLOCK)
    inside = position < count
    # Spare lanes repeat the first entry's walk: their loads stay inside the tree, and their mass was drawn.
    stratum = tl.where(inside, position, 0)
    if SHUFFLED:
        stratum = tl.load(order_ptr + stratum)
    remaining = target_of(stratum, count, tl.load(nodes_ptr), draw.to(tl.int64), key0, key1)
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
    tl.store(kept_ptr + position, slot, mask=inside)
    tl.store(stamps_ptr + position, stamp_of(slot, capacity, added), mask=inside)
    if WEIGHS:
        mass = tl.load(nodes_ptr + tl.load(starts_ptr + (LEVELS - 1)) + slot)
        weight = weight_of(table_ptr, mass, tl.min(mass, axis=0), beta.to(tl.int64))
        tl.store(weights_ptr + position, weight, mask=inside)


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
    least_of_all = tl.min(least, axis=0)

    done = tl.full((), 0, tl.int64)
    while done < count:
        position = done + lane
        mass = _drawn_masses(leaves_ptr, slots_ptr, position, count)
        tl.store(
            weights_ptr + position, weight_of(table_ptr, mass, least_of_all, beta), mask=position < count
        )
        done += BLOCK


@triton.jit
def _priority_bits(priorities_ptr, mask):
    """Floats of any width become a float64 exactly, which saves the host a launch."""
    priority = tl.load(priorities_ptr, mask=mask, other=0)
    if priority.dtype != tl.int64:
        if priority.dtype != tl.float64:
            priority = priority.to(tl.float32).to(tl.float64)
        priority = priority.to(tl.int64, bitcast=True)
    return priority


@triton.jit(do_not_specialize=["count", "capacity", "added", "limit", "ticket"])
def _claim_kernel(
    claims_ptr,
    report_ptr,
    slots_ptr,
    priorities_ptr,
    stamps_ptr,
    next_report_ptr,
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
    priority = _priority_bits(priorities_ptr + position, inside)
    is_zero = (priority << 1) == 0
    valid = (is_zero | ((priority > 0) & (priority <= limit))) & (slot >= 0)
    valid &= slot < tl.minimum(added, capacity)
    live = inside
    if STAMPED:
        given = tl.load(stamps_ptr + position, mask=inside, other=0)
        current = stamp_of(slot, capacity, added)
        valid &= (given >= 0) & (given <= current) & (given % capacity == slot)
        live = inside & (given == current)
        stale = tl.sum((inside & (given != current)).to(tl.int64), axis=0)
        tl.atomic_add(report_ptr + _STALE, stale, sem="relaxed")
    invalid = tl.sum(tl.where(valid, 0, inside.to(tl.int64)), axis=0)
    tl.atomic_add(report_ptr + _INVALID, invalid, sem="relaxed")
    tl.atomic_max(report_ptr + _LARGEST, tl.max(tl.where(live, priority, 0), axis=0), sem="relaxed")
    tl.atomic_max(claims_ptr + slot, ticket + position, mask=live & valid, sem="relaxed")
    tl.store(next_report_ptr + position, 0, mask=position < _WORDS)


@triton.jit(do_not_specialize=["count", "log_limit", "alpha", "mass_bits", "given_mass", "ticket"])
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
    given_mass: tl.int64,
    ticket: tl.int64,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the one entry that holds each slot's claim, unless any entry was invalid."""
    position = _positions(BLOCK)
    wanted = position < tl.where(tl.load(report_ptr + _INVALID) == 0, count, 0)
    slot = tl.load(slots_ptr + position, mask=wanted, other=0)
    wins = wanted & (tl.load(claims_ptr + slot) == ticket + position)
    priority = _priority_bits(priorities_ptr + position, wins)
    mass = mass_of(table_ptr, priority, log_limit.to(tl.int64), alpha.to(tl.int64), mass_bits.to(tl.int64))
    mass = tl.where(given_mass > 0, given_mass.to(tl.int64), mass)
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
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int, order: Longs | None
) -> Drawn:
    slots = torch.empty(count, dtype=torch.int64, device=tree.device)
    kept, stamps = torch.empty_like(slots), torch.empty_like(slots)
    weights = torch.empty_like(slots, dtype=torch.float32)
    inputs = (tree.nodes, tree.starts, tree.table, slots if order is None else tree.on_device(order))
    scalars = (count, tree.capacity, added, draw, key0, key1, beta, len(tree.level_starts), order is not None)
    walk = (*inputs, slots, kept, stamps, weights, *scalars)
    with launching_on(tree.device):
        if count <= WEIGH_BLOCK:
            _walk_kernel[(1,)](*walk, True, WEIGH_BLOCK, **WEIGH_OPTIONS)
        else:
            weigh = (tree.nodes, tree.table, slots, weights, tree.level_starts[-1], count, beta)
            _walk_kernel[(-(-count // BLOCK),)](*walk, False, BLOCK, **OPTIONS)
            _weigh_kernel[(1,)](*weigh, WEIGH_BLOCK, **WEIGH_OPTIONS)
    return slots, weights, stamps, kept


class _Scratch:
    """Never cleared from the host: tickets only rise, and each write clears the report of the next."""

    def __init__(self, tree: SumTree) -> None:
        self.claims, *self.reports = (
            torch.zeros(size, dtype=torch.int64, device=tree.device)
            for size in (tree.capacity, _WORDS.value, _WORDS.value)
        )
        self.next_ticket = 1


def write(
    tree: SumTree, slots: Vector, priorities: Vector, stamps: Vector | None, added: int, mass: int
) -> Written | None:
    scratch = tree.scratch = tree.scratch or _Scratch(tree)
    count, ticket, tree.maxima = len(slots), scratch.next_ticket, None
    report, next_report = scratch.reports
    scratch.next_ticket, scratch.reports = ticket + count, [next_report, report]
    slots, grid = tree.on_device(slots), (-(-count // BLOCK),)
    entries = (scratch.claims, report, slots, tree.on_device(priorities))
    given = slots if stamps is None else tree.on_device(stamps)
    claim = (*entries, given, next_report, count, tree.capacity, added, tree.limit, ticket)
    scale = (tree.log_limit, tree.alpha, tree.mass_bits, mass)
    apply = (tree.nodes, tree.starts, tree.table, *entries, count, *scale, ticket)
    with launching_on(tree.device):
        _claim_kernel[grid](*claim, stamps is not None, BLOCK, **OPTIONS)
        _write_kernel[grid](*apply, len(tree.level_starts), BLOCK, **OPTIONS)
    invalid, stale, largest, change = report.tolist()
    return None if invalid else Written(stale, largest, change)

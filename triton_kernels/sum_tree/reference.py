"""The sum tree in torch operations, for any device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from . import arithmetic
from .tree import FAN_OUT, Drawn, Longs, SumTree, Vector, Written, as_bits


def shuffle_keys(count: int, draw: int, key0: int, key1: int) -> Longs:
    keys: Longs = arithmetic.shuffle_key(np.arange(count, dtype=np.int64), draw, key0, key1)
    return keys


def owners(tree: SumTree, points: Tensor) -> Tensor:
    """The slot that owns each point, where the slots lay their masses end to end."""
    slots, remaining = torch.zeros_like(points), points
    for start in tree.level_starts[1:]:
        children = tree.nodes[start:].view(-1, FAN_OUT)[slots]
        passed = children.cumsum(dim=1) <= remaining[:, None]
        remaining = remaining - (children * passed).sum(dim=1)
        slots = slots * FAN_OUT + passed.sum(dim=1)
    return slots


def sample(
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int, order: Longs | None
) -> Drawn:
    positions = torch.arange(count, device=tree.device) if order is None else tree.on_device(order)
    offsets = arithmetic.random_below(tree.total, positions, draw, key0, key1)
    slots = owners(tree, arithmetic.target(positions, offsets, count, *divmod(tree.total, count)))
    masses = tree.leaves[slots].float().view(torch.int32).long()
    weights = arithmetic.weight(tree.table, masses, masses.amin(dim=0, keepdim=True), beta)
    stamps = arithmetic.stamp(slots, tree.capacity, added, added % tree.capacity)
    return slots, weights.int().view(torch.float32), stamps, slots.clone()


def largest_mass(tree: SumTree) -> int:
    return int(tree.leaves.max())


def write(
    tree: SumTree, slots: Vector, priorities: Vector, stamps: Vector | None, added: int, mass: int
) -> Written | None:
    slots, priorities = tree.on_device(slots), tree.on_device(as_bits(priorities))
    tree.maxima = None
    count = len(slots)
    if not arithmetic.is_valid(slots, priorities, min(added, tree.capacity), tree.limit).all():
        return None
    if stamps is not None:
        stamps = tree.on_device(stamps)
        current = arithmetic.stamp(slots, tree.capacity, added, added % tree.capacity)
        if not arithmetic.was_issued(stamps, current, tree.capacity).all():
            return None
        slots, priorities = slots[stamps == current], priorities[stamps == current]
    if not len(slots):
        return Written(count, 0, 0)
    stale, largest = count - len(slots), max(int(priorities.max()), 0)

    slots, order = slots.sort(stable=True)
    is_last = torch.ones_like(slots, dtype=torch.bool)
    is_last[:-1] = slots[:-1] != slots[1:]
    nodes, priorities = slots[is_last], priorities[order[is_last]]
    masses = arithmetic.mass(tree.table, priorities, tree.log_limit, tree.alpha, tree.mass_bits)
    changes = (mass or masses) - tree.leaves[nodes]
    paths = [start + nodes // FAN_OUT**height for height, start in enumerate(reversed(tree.level_starts))]
    tree.nodes.index_add_(0, torch.cat(paths), changes.repeat(len(paths)))
    return Written(stale, largest, int(changes.sum()))

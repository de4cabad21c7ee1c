"""The sum tree in torch operations, for any device."""

from __future__ import annotations

import torch
from torch import Tensor

from . import arithmetic
from .tree import FAN_OUT, SumTree, Written


def sample(
    tree: SumTree, count: int, beta: int, added: int, draw: int, key0: int, key1: int
) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.arange(count, device=tree.device)
    offsets = arithmetic.random_below(tree.total, positions, draw, key0, key1)
    remaining = arithmetic.target(positions, offsets, count, *divmod(tree.total, count))
    slots = torch.zeros_like(positions)
    for start in tree.level_starts[1:]:
        children = tree.nodes[start:].view(-1, FAN_OUT)[slots]
        passed = children.cumsum(dim=1) <= remaining[:, None]
        remaining = remaining - (children * passed).sum(dim=1)
        slots = slots * FAN_OUT + passed.sum(dim=1)
    masses = tree.leaves[slots].float().view(torch.int32).long()
    weights = arithmetic.weight(tree.table, masses, masses.amin(dim=0, keepdim=True), beta)
    return (
        slots,
        weights.int().view(torch.float32),
        arithmetic.stamp(slots, tree.capacity, added, added % tree.capacity),
    )


def write(
    tree: SumTree, slots: Tensor, priorities: Tensor, stamps: Tensor | None, added: int
) -> Written | None:
    count = len(slots)
    if not arithmetic.is_valid(slots, priorities, min(added, tree.capacity), tree.limit).all():
        return None
    if stamps is not None:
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
    changes = masses - tree.leaves[nodes]
    paths = [start + nodes // FAN_OUT**height for height, start in enumerate(reversed(tree.level_starts))]
    tree.nodes.index_add_(0, torch.cat(paths), changes.repeat(len(paths)))
    return Written(stale, largest, int(changes.sum()))

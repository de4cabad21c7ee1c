"""The rules in plain torch. It serves where no kernel can, and the kernels are tested against it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .tasks import NO_ROW, Kind, Operand, Side, Task, gap_scale


def judge(tasks: Sequence[Task]) -> Tensor:
    return torch.tensor([_verdict(task) for task in tasks], dtype=torch.int64, device="cpu")


def _verdict(task: Task) -> tuple[int, bool]:
    operands = task.subject, task.mask, task.other
    is_dense = all(operand is None or operand.starts is None for operand in operands)
    pieces = [_pieces(operand, by_row=not is_dense) if operand else None for operand in operands]
    may_spread = task.mask is not None and task.mask.starts is None and task.mask.values.shape[1] == 1
    has_a_one = False
    for start, values in enumerate(pieces[0] or ()):
        mask, other = (each[start] if each else None for each in pieces[1:])
        lengths = {
            each.shape[1] for each in (values, None if may_spread else mask, other) if each is not None
        }
        if len(lengths) > 1 and len(values):
            return start, False
        kept = torch.ones_like(values, dtype=torch.bool) if mask is None else (mask != 0).expand_as(values)
        for row in _bad_rows(task, values, kept, other).nonzero()[:1, 0].tolist():
            return start + row, False
        has_a_one |= task.kind is Kind.MASK and bool((values != 0).any())
    return NO_ROW, has_a_one


def _pieces(operand: Operand, *, by_row: bool) -> Sequence[Tensor]:
    # On the host, since not every device has float64.
    values = operand.values.cpu().reshape(*operand.shape[:2], operand.lines)
    if operand.starts is None or operand.stops is None:
        return list(values[:, None]) if by_row else [values]
    cuts = zip(operand.starts.clamp(min=0).tolist(), operand.stops.clamp(min=0).tolist(), strict=True)
    return [values[:, start:stop] for start, stop in cuts]


def _bad_rows(task: Task, values: Tensor, kept: Tensor, other: Tensor | None) -> Tensor:
    if other is not None:
        scale, values, other = gap_scale(task.high), values.double(), other.double()
        gaps = ((values - other).abs() * scale).floor().where(kept & (values != other), 0)
        return gaps.sum((1, 2)).le(kept.sum((1, 2)).double() * (task.high * scale)).logical_not()
    bad = bad_entries(task, values, kept).flatten(1).any(1)
    return bad | ~(values != 0).flatten(1).any(1) if task.needs_a_one else bad


def bad_entries(task: Task, values: Tensor, kept: Tensor) -> Tensor:
    """Which entries break a rule of any kind but CLOSE. Both tensors are (rows, tokens, lines)."""
    if task.kind is Kind.RANGE:
        low, high = task.low, task.high
        if values.dtype is torch.uint64:  # torch cannot order these
            values, low, high = values.view(torch.int64) ^ -(1 << 63), low - (1 << 63), high - (1 << 63)
        wide = values.double() if values.is_floating_point() else values.long()
        return kept & ~((wide >= low) & (wide <= high))
    if task.kind is Kind.POSITIONS:
        return kept & (values.double() != kept.cumsum(1) - 1)
    ones = values != 0
    before = torch.cat([torch.zeros_like(ones[:, :1]), ones[:, :-1]], 1)
    bad = ones & ((values != 1) | ~kept)
    if task.side is Side.RIGHT:
        return bad | (ones & ((~ones).cumsum(1) > 0))
    if task.side is Side.LEFT:
        return bad | (before & ~ones)
    return bad | (ones & ((ones & ~before).cumsum(1) > 1)) if task.side is Side.BOTH else bad

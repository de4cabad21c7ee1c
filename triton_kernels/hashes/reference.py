"""The row hash in torch operations. torch has no arithmetic for uint64, so the words are int64."""

from __future__ import annotations

import torch
from torch import Tensor

from . import arithmetic
from .arithmetic import LINE_KEY, SIZE_KEY, WORD_KEY, signed
from .runs import Runs

# Words in one step, which bounds the temporaries and keeps them in the cache.
STEP_WORDS = 1 << 16


def _shifted_in(words: Tensor, shift: int) -> Tensor:
    return words ^ ((words >> shift) & ((1 << (64 - shift)) - 1))


def _mixed(words: Tensor) -> Tensor:
    words = _shifted_in(words, arithmetic.FIRST_SHIFT) * signed(arithmetic.FIRST_FACTOR)
    words = _shifted_in(words, arithmetic.SECOND_SHIFT) * signed(arithmetic.SECOND_FACTOR)
    return _shifted_in(words, arithmetic.THIRD_SHIFT)


def add_hashes(runs: Runs, out: Tensor) -> None:
    lines, _, _, width, _ = runs.geometry()
    spans = runs.spans()
    starts, stops = (torch.zeros_like(out), torch.full_like(out, width)) if spans is None else spans
    sizes = stops - starts
    if runs.offsets is None:
        starts = starts + torch.arange(runs.rows, device=out.device) * (lines * width)
    flat = runs.grid.new_zeros(runs.grid.numel() + 8)
    flat[:-8].view(runs.grid.shape).copy_(runs.grid)
    word_at = flat.view(torch.uint8).unfold(0, 8, 1)

    counts = (sizes + 7) // 8
    ends = (counts * lines).cumsum(0)
    total = int(ends[-1])
    out += sizes * signed(SIZE_KEY)
    for first in range(0, total, STEP_WORDS):
        number = torch.arange(first, min(first + STEP_WORDS, total), device=out.device)
        row = torch.searchsorted(ends, number, right=True)
        count = counts[row]
        in_row = number - ends[row] + count * lines
        line = in_row // count
        index = in_row - line * count
        words = word_at.index_select(0, starts[row] + line * width + index * 8).view(torch.int64)[:, 0]
        left = sizes[row] - index * 8
        words = torch.where(left < 8, words & ((1 << left.clamp(max=7) * 8) - 1), words)
        out.index_add_(0, row, _mixed(words + (index + 1) * signed(WORD_KEY) + line * signed(LINE_KEY)))

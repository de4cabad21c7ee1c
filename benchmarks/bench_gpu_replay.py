"""Prioritized sampling and updating on a GPU, beside a cumulative sum and a search in torch."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from harness import Result, race, speedup

from batchpact.contracts.replay import PrioritizedSampler

CAPACITY, BATCH_SIZE = 1 << 20, 4096
ALPHA, BETA = 0.6, 0.4


class CumulativeSum:
    """The usual few lines: stratified, with weights, and with no checks and no wait for the GPU."""

    def __init__(self, priorities: torch.Tensor) -> None:
        self.masses = priorities**ALPHA
        self.strata = torch.arange(BATCH_SIZE, device=priorities.device)

    def step(self, priorities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ends = self.masses.cumsum(0)
        points = (self.strata + torch.rand_like(priorities)) * (ends[-1] / BATCH_SIZE)
        indices = torch.searchsorted(ends, points, right=True).clamp_(max=CAPACITY - 1)
        weights = self.masses[indices] ** -BETA
        self.masses[indices] = priorities**ALPHA
        return indices, weights / weights.max()


def measure(device: torch.device) -> Result:
    initial, new = (torch.rand(size, device=device) * 10 + 0.01 for size in (CAPACITY, BATCH_SIZE))
    theirs, sampler = CumulativeSum(initial), PrioritizedSampler(CAPACITY, alpha=ALPHA, device=device)
    sampler.add(CAPACITY, initial)

    def ours() -> tuple[torch.Tensor, torch.Tensor]:
        draw = sampler.sample(BATCH_SIZE, beta=BETA)
        sampler.update(draw.indices, new, stamps=draw.stamps)
        return draw.indices, draw.weights

    # The generators differ, so each must land in its stratum and give the exact weights of what it drew.
    masses = initial.double() ** ALPHA
    for indices, weights in (ours(), theirs.step(new)):
        strata = masses.cumsum(0)[indices] / masses.sum() * BATCH_SIZE
        torch.testing.assert_close(strata, theirs.strata.double() + 0.5, rtol=0, atol=0.6)
        torch.testing.assert_close(weights, (masses[indices].min() / masses[indices]).float() ** BETA)

    contenders = {"ours": ours, "theirs": lambda: theirs.step(new)}
    times = race(contenders, synchronize=torch.get_device_module(device).synchronize)
    work = f"GPU replay sample + update, capacity 2^20, batch {BATCH_SIZE}"
    return speedup(work, "cumsum + searchsorted", **times, at_least=3)


def run() -> Iterator[Result]:
    if torch.cuda.is_available():
        yield measure(torch.device("cuda"))

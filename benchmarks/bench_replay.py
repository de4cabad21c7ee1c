"""Prioritized sampling and updating on the CPU, beside tianshou and cpprb.

Every contender draws indices, computes their importance weights and writes new priorities. Each takes the
arrays that it works in, and none fetches stored rows, except that cpprb can't store fewer than one byte.
"""

from __future__ import annotations

import tracemalloc
from collections.abc import Iterator
from functools import partial

import cpprb
import numpy as np
import torch
from harness import Result, duration, race
from tianshou.data import PrioritizedReplayBuffer

from batchpact.contracts.replay import PrioritizedSampler

CAPACITY = 1 << 20
ALPHA, BETA = 0.6, 0.4
TARGETS = {4096: 2.0, 256: 1.5}


class Ours:
    def __init__(self, priorities: np.ndarray) -> None:
        self.sampler = PrioritizedSampler(len(priorities), alpha=ALPHA)
        self.sampler.add(len(priorities), priorities)

    def step(self, priorities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        draw = self.sampler.sample(len(priorities), beta=BETA)
        self.sampler.update(draw.indices, priorities, stamps=draw.stamps)
        return draw.indices, draw.weights


class Tianshou:
    def __init__(self, priorities: np.ndarray) -> None:
        self.buffer = PrioritizedReplayBuffer(len(priorities), alpha=ALPHA, beta=BETA)
        self.buffer._size = len(priorities)  # its add takes one row at a time, and no row is read here
        self.buffer.update_weight(np.arange(len(priorities)), priorities)

    def step(self, priorities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = self.buffer.sample_indices(len(priorities))
        weights = self.buffer.get_weight(indices)
        self.buffer.update_weight(indices, priorities)
        return indices, weights


class Cpprb:
    def __init__(self, priorities: np.ndarray) -> None:
        fields = {"row": {"dtype": np.uint8}}
        self.buffer = cpprb.PrioritizedReplayBuffer(len(priorities), fields, alpha=ALPHA, eps=0)
        self.buffer.add(row=np.zeros(len(priorities), np.uint8), priorities=priorities)

    def step(self, priorities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        drawn = self.buffer.sample(len(priorities), beta=BETA)
        self.buffer.update_priorities(drawn["indexes"], priorities)
        return drawn["indexes"], drawn["weights"]


def verify(contender: Ours | Tianshou | Cpprb, priorities: np.ndarray) -> None:
    """The generators differ, so each must agree with the exact distribution and weights, before and after."""
    count, priorities = 1 << 17, priorities.astype(np.float64)
    for new in (0.01, 1.0):
        masses = priorities**ALPHA
        indices, weights = map(np.asarray, contender.step(np.full(count, new, np.float32)))
        mean, square = (np.average(masses**power, weights=masses) for power in (1, 2))
        if abs(masses[indices].mean() - mean) > 6 * np.sqrt((square - mean**2) / count):
            raise AssertionError(f"{type(contender).__name__} draws from another distribution")
        expected = masses[indices] ** -BETA
        np.testing.assert_allclose(weights / weights.max(), expected / expected.max(), rtol=1e-3)
        priorities[indices] = new


def bytes_per_slot(capacity: int) -> float:
    tracemalloc.start()
    try:
        sampler = PrioritizedSampler(capacity)
        sampler.add(capacity)
        return tracemalloc.get_traced_memory()[0] / capacity
    finally:
        tracemalloc.stop()


def run() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    initial = rng.uniform(0.01, 10, CAPACITY).astype(np.float32)
    ours, peers = Ours(initial), {"tianshou": Tianshou(initial), "cpprb": Cpprb(initial)}
    for contender in (ours, *peers.values()):
        verify(contender, initial)

    for batch_size, target in TARGETS.items():
        array = rng.uniform(0.01, 10, batch_size).astype(np.float32)
        calls = {name: partial(peer.step, array) for name, peer in peers.items()}
        times = race({"ours": partial(ours.step, torch.from_numpy(array)), **calls})
        fastest = min(peers, key=times.__getitem__)
        yield Result(
            f"replay sample + update, capacity 2^20, batch {batch_size}",
            "faster of tianshou, cpprb",
            times[fastest] / times["ours"],
            at_least=target,
            detail=f"{duration(times['ours'])} against "
            + " and ".join(f"{duration(times[name])} ({name})" for name in peers),
        )
    yield Result(
        "replay sampler's memory, capacity 2^20", "", bytes_per_slot(CAPACITY), "bytes a slot", at_most=40
    )

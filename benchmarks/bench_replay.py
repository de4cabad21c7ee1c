"""Prioritized sampling and updating on the CPU, beside tianshou and cpprb.

In the first races, every contender draws indices, computes their importance weights and writes new
priorities. Each takes the arrays that it works in, and none fetches stored rows, except that cpprb can't
store fewer than one byte. The others are whole steps of a DQN's buffer, with CartPole's transitions.
Both sides of those use one thread, so they are timed in CPU time.
"""

from __future__ import annotations

import itertools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cpprb
import numpy as np
import torch
from harness import Result, duration, race, speedup
from tianshou.data import PrioritizedReplayBuffer

from batchpact.contracts import Finite, Within
from batchpact.contracts.replay import PrioritizedBuffer, PrioritizedSampler

CAPACITY = 1 << 20
DQN_CAPACITY = 100_000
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


def transitions(environments: int) -> dict[str, Any]:
    """As CartPole gives them: for one environment a row, with plain numbers, and for more a batch."""
    rng = np.random.default_rng(environments)
    state, next_state = rng.random((2, environments, 4), np.float32)
    action, reward = rng.integers(2, size=environments), rng.random(environments, np.float32)
    batch = {
        "state": state,
        "action": action,
        "reward": reward,
        "next_state": next_state,
        "done": reward < 0.1,
    }
    if environments > 1:
        return batch
    return {name: column[0] if column.ndim > 1 else column.item() for name, column in batch.items()}


def dqn_steps(environments: int, as_tensors: bool, fields: Any = None) -> dict[str, Callable[[], Any]]:
    """Add, sample 64 and update, in full buffers. For a learner in torch, each converts what it must."""
    given, filling = transitions(environments), transitions(DQN_CAPACITY)
    errors = np.random.default_rng(0).uniform(0.01, 10, 64).astype(np.float32)
    td_errors = torch.from_numpy(errors) if as_tensors else errors
    layout = {
        name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in filling.items()
    }
    theirs = cpprb.PrioritizedReplayBuffer(DQN_CAPACITY, layout, alpha=ALPHA, eps=0)
    theirs.add(**filling)

    def converted(fields: dict[str, Any]) -> dict[str, Any]:
        return {k: torch.from_numpy(v) if type(v) is np.ndarray else v for k, v in fields.items()}

    ours: PrioritizedBuffer[Any] = PrioritizedBuffer(DQN_CAPACITY, fields=fields, alpha=ALPHA)
    ours.add(converted(filling) if as_tensors else filling)
    add = ours.add if environments > 1 else ours.add_row

    def our_step() -> Any:
        add(converted(given) if as_tensors else given)
        batch, draw = ours.sample(64, beta=BETA)
        ours.update(draw.indices, td_errors, stamps=draw.stamps)
        return batch

    def their_step() -> Any:
        theirs.add(**given)
        batch = theirs.sample(64, beta=BETA)
        theirs.update_priorities(batch.pop("indexes"), td_errors.numpy() if as_tensors else errors)
        return converted(batch) if as_tensors else batch

    for step in (our_step, their_step):
        for _ in range(300):  # past the calls that run before numba is loaded
            assert step()["next_state"].shape == (64, 4)
    return {"ours": our_step, "theirs": their_step}


def dqn_results() -> Iterator[Result]:
    for environments, as_tensors in itertools.product((1, 16), (False, True)):
        times = race(dqn_steps(environments, as_tensors), rounds=31, clock=time.process_time)
        work = f"replay add {environments}, sample 64, update, as {'tensors' if as_tensors else 'arrays'}"
        yield speedup(work, "cpprb", **times, at_least=1.0)
    rules = {"state": Finite(), "action": Within(0, 1), "reward": Finite(), "next_state": Finite()}
    for environments in (1, 16):
        times = race(dqn_steps(environments, False, rules), rounds=31, clock=time.process_time)
        yield speedup(
            f"replay add {environments}, sample 64, update, with four value rules", "cpprb", **times
        )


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
    yield from dqn_results()
    yield Result(
        "replay sampler's memory, capacity 2^20", "", bytes_per_slot(CAPACITY), "bytes a slot", at_most=40
    )

"""`shuffle` and `default_priority`."""

import numpy as np
import pytest
import torch
from replay_model import masses, philox, plain

from batchpact.contracts import ContractError
from batchpact.contracts.replay import PrioritizedBuffer, PrioritizedSampler


def sampler_of(priorities, **options):
    sampler = PrioritizedSampler(len(priorities), **options)
    sampler.add(len(priorities), priorities)
    return sampler


def test_a_shuffled_draw_has_the_same_entries_in_the_documented_order(device):
    rising, shuffled = (sampler_of(range(1, 21), seed=7, device=device) for _ in range(2))
    for draw in range(2):
        words = [philox((position, 0, draw, 0), (7, 0)) for position in range(30)]
        order = sorted(range(30), key=lambda position: (words[position][2] >> 1, words[position][3] >> 1))
        assert plain(shuffled.sample(30, shuffle=True)) == plain([part[order] for part in rising.sample(30)])


def test_each_micro_batch_of_a_shuffled_draw_is_a_fair_sample():
    buffer = PrioritizedBuffer(8, alpha=1)
    buffer.add({"slot": np.arange(8)}, priorities := np.arange(1, 9))
    firsts = []
    for _ in range(500):
        batch, draw = buffer.sample(16, shuffle=True)
        assert batch["slot"].tolist() == draw.indices.tolist()
        firsts += batch["slot"][:4].tolist()
    expected = len(firsts) * priorities / priorities.sum()
    assert ((np.bincount(firsts) - expected) ** 2 / expected).sum() < 24.3  # chi-square, p = 0.001


def test_largest_stored_forgets_an_outlier_and_largest_seen_does_not(device):
    for default, expected in (("largest_stored", 3), ("largest_seen", 900)):
        sampler = sampler_of([1, 900, 2, 3], default_priority=default, device=device)
        sampler.update([1], [1])
        sampler.add(1)
        assert masses(sampler) == masses(sampler_of([expected, 1, 2, 3]))


def test_largest_stored_follows_any_calls_and_a_checkpoint():
    rng, options = np.random.default_rng(0), {"default_priority": "largest_stored"}
    sampler = PrioritizedSampler(70, **options)
    sampler.add(70)
    assert masses(sampler) == masses(sampler_of([1] * 70))
    for step in range(60):
        largest = int(np.argmax(masses(sampler)))
        sampler.update([largest, *rng.integers(70, size=20)], rng.exponential(size=21))
        if step % 20 == 0:
            state, sampler = sampler.state_dict(), PrioritizedSampler(70, **options)
            sampler.load_state_dict(state)
        expected, slot = max(masses(sampler)), sampler.add(1).item()
        assert masses(sampler)[slot] == expected
    sampler.update(torch.arange(70), torch.zeros(70))
    sampler.add(1)
    assert max(masses(sampler)) == masses(sampler_of([1] * 70))[0]


def test_other_values_are_refused():
    with pytest.raises(ContractError, match="'largest_seen' or 'largest_stored'"):
        PrioritizedBuffer(4, default_priority="max")
    with pytest.raises(ContractError, match="shuffle: is not a valid value"):
        sampler_of([1]).sample(1, shuffle="no")

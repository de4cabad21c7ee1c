import hashlib
import math
import random

import numpy as np
import pytest
import torch
from replay_model import expected_indices, expected_mass, history, masses, plain

from batchpact.contracts.replay import PrioritizedSampler


def filled(priorities, **options):
    sampler = PrioritizedSampler(options.pop("capacity", len(priorities)), **options)
    sampler.add(len(priorities), priorities)
    return sampler


# These figures are a promise to users: no release may change them.
def test_golden_sequence(device):
    sampler = filled([1, 2, 3, 4, 0, 0.5, 1e-3, 10], capacity=10, seed=2024, device=device)
    assert masses(sampler) == [
        72400196599808,
        109738176020480,
        139962758463488,
        166331970224128,
        0,
        47766315204608,
        1147465760768,
        288230389841920,
    ]
    first = sampler.sample(6)
    assert first.indices.tolist() == [1, 2, 3, 5, 7, 7]
    assert first.weights.view(torch.int32).tolist() == [
        1060604888,
        1059489488,
        1058761405,
        1065353216,
        1056536824,
        1056536824,
    ]
    sampler.update([7, 4], [0.25, 6])
    sampler.add(3)
    assert [sampler.sample(6).indices.tolist() for _ in range(2)] == [[0, 1, 3, 4, 8, 9], [0, 1, 3, 4, 8, 9]]


def test_golden_digest_of_a_longer_run(device):
    draws, state = history(PrioritizedSampler(601, seed=2**64 - 5, device=device), rounds=3, batch_size=150)
    assert state["stale_updates"] > 0
    digest = hashlib.sha256(repr((draws, state["masses"])).encode()).hexdigest()
    assert digest == "6010917f0a27b380d0c8fdc6201bb9cba1f7ed60252578df095b76553a162fc0"


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_the_thread_count_changes_nothing(monkeypatch, name, threads):
    expected = history(PrioritizedSampler(30_000), rounds=2, batch_size=40_000)
    monkeypatch.setenv("BATCHPACT_BACKEND", name)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert history(PrioritizedSampler(30_000), rounds=2, batch_size=40_000) == expected
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("capacity", [1, 2, 8, 9, 65, 513])
def test_indices_follow_the_documented_formula(device, capacity):
    rng = random.Random(capacity)
    priorities = [rng.choice([0, 1e6, 10 ** rng.uniform(-8, 6)]) for _ in range(capacity - 1)] + [1e6]
    sampler = filled(priorities, seed=2**40 + 7, device=device)
    for draw, batch_size in enumerate([1, 37]):
        expected = expected_indices(masses(sampler), batch_size, seed=2**40 + 7, draw=draw)
        assert sampler.sample(batch_size).indices.tolist() == expected


def test_counters_beyond_32_bits(device):
    sampler = filled([1.0] * 50, device=device)
    sampler._draws, sampler._added = 2**32 + 2**31 + 1, 2**33 * 50 + 20
    draw = sampler.sample(9)
    assert draw.indices.tolist() == expected_indices(masses(sampler), 9, seed=0, draw=2**32 + 2**31 + 1)
    assert draw.stamps.tolist() == [2**33 * 50 + slot - 50 * (slot >= 20) for slot in draw.indices.tolist()]
    sampler.update(draw.indices, [2.0] * 9, stamps=draw.stamps - 50 * (draw.indices >= 20))
    assert sampler.stale_updates == (draw.indices >= 20).sum() > 0


def test_intervals_are_half_open(device):
    """Each of these masses is 1, so every point lies on the edge of an interval."""
    priorities = [0, 1e-300, 0, 0, 0, 0, 0, 1e-300, 1e-300, *[0] * 55, 1e-300, 0]
    assert filled(priorities, device=device).sample(8).indices.tolist() == [1, 1, 7, 7, 8, 8, 64, 64]


def test_global_generators_are_neither_read_nor_advanced():
    def run(seed):
        torch.manual_seed(seed)
        before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
        result = history(PrioritizedSampler(20), rounds=2, batch_size=8)
        assert torch.equal(before[0], torch.get_rng_state())
        assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()
        return result

    assert run(1) == run(2) != history(PrioritizedSampler(20, seed=1), rounds=2, batch_size=8)


def chi_square_p_value(counts, expected):
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2, dtype=torch.float64), statistic / 2)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_chi_square_against_the_exact_distribution(monkeypatch, batch_size):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    priorities = torch.logspace(-1, 1, 21, dtype=torch.float64)
    sampler = filled(priorities, capacity=30, seed=5)
    drawn = torch.cat([sampler.sample(batch_size).indices for _ in range(10_000)])
    counts = drawn.bincount().double()

    def p_value(alpha):
        return chi_square_p_value(counts, len(drawn) * priorities**alpha / (priorities**alpha).sum())

    assert p_value(0.6) > 0.01
    assert p_value(0.6 * 0.6) < 1e-9 and p_value(0.7) < 1e-9


def test_strata_narrower_than_one_unit_stay_unbiased():
    sampler = filled([1e-300] * 3)
    assert masses(sampler) == [1, 1, 1]
    counts = torch.cat([sampler.sample(5).indices for _ in range(600)]).bincount().double()
    assert chi_square_p_value(counts, torch.full((3,), 1000.0)) > 0.01


def test_sampling_is_stratified():
    assert filled([2.0] * 64).sample(128).indices.tolist() == sorted([*range(64)] * 2)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_come_from_the_masses_and_peak_at_one_in_the_batch(device, beta):
    sampler = filled([1e-7, 3e-7, 5e-7, 1e-6, 1e-300], capacity=2**18, alpha=1, device=device)
    assert masses(sampler) == [2, 5, 9, 18, 1]
    draw = sampler.sample(6, beta=beta)
    used = torch.tensor(masses(sampler), dtype=torch.float64)[draw.indices.cpu()]
    raw = (len(sampler) * used / 35) ** -beta
    torch.testing.assert_close(draw.weights.cpu(), (raw / raw.max()).float(), rtol=3e-7, atol=0)
    assert draw.weights.max() == 1
    assert [part.dtype for part in draw] == [torch.int64, torch.float32, torch.int64]
    assert {part.device.type for part in draw} == {device.type}


@pytest.mark.parametrize("alpha", [0, 0.6, 1, 16])
def test_masses_have_the_stated_resolution(device, alpha):
    priorities = [0.0, -0.0, 5e-324, 1e-300, *(10 ** np.linspace(-8, 6, 100))]
    found = masses(filled(priorities, alpha=alpha, device=device))
    expected = [
        expected_mass(p, capacity=len(priorities), alpha=alpha) if p != 5e-324 else found[3]
        for p in priorities
    ]
    assert found == pytest.approx(expected, rel=1e-7 * max(1, alpha), abs=0.51)
    assert found[:2] == [0, 0] and found[2] >= 1 and found == sorted(found)


def test_unfilled_slots_and_zero_priorities_are_never_drawn(device):
    sampler = filled([0, 1e6, 0, 1e-300, 0], capacity=100, device=device)
    assert set(sampler.sample(100).indices.tolist()) == {1}
    sampler.update([1], [0])
    assert set(sampler.sample(100).indices.tolist()) == {3}


def test_the_last_duplicate_wins(device):
    sampler = filled([1.0] * 3, device=device)
    sampler.update([0, 2] * 150 + [2, 0], [*range(300), 5, 0])
    assert masses(sampler) == masses(filled([0, 1, 5]))


def test_adds_go_round_the_ring_and_default_to_the_largest_priority_seen(device):
    sampler = PrioritizedSampler(4, device=device)
    assert sampler.add(0).tolist() == [] and len(sampler) == 0
    assert sampler.add(2, [0.5, 0.25]).tolist() == [0, 1]
    assert sampler.add(1).tolist() == [2] and len(sampler) == 3
    sampler.update([0, 0], [9, 0.125])
    assert sampler.add(2).tolist() == [3, 0] and len(sampler) == 4
    assert masses(sampler) == masses(filled([9, 0.25, 0.5, 9]))


@pytest.mark.parametrize(("max_priority", "default"), [(1e6, 1), (0.5, 0.5)])
def test_the_default_priority_before_any_positive_one(max_priority, default):
    sampler = filled([0], capacity=2, max_priority=max_priority)
    sampler.add(1)
    assert masses(sampler) == masses(filled([0, default], max_priority=max_priority))


def test_stale_updates_are_skipped_and_counted(device):
    sampler = filled([1.0] * 4, device=device)
    old = sampler.sample(4)
    sampler.add(2, [2, 2])
    # A stale entry neither beats an earlier live one for its slot, nor raises the default priority.
    sampler.update([0, *old.indices.tolist()], [3, 100, 100, 4, 5], stamps=[4, *old.stamps.tolist()])
    assert sampler.stale_updates == 2
    assert masses(sampler) == masses(filled([3, 2, 4, 5]))
    sampler.add(4)
    sampler.update(old.indices, [7] * 4, stamps=old.stamps)
    assert sampler.stale_updates == 6
    assert masses(sampler) == masses(filled([5] * 4))


def test_the_root_is_exactly_the_sum_of_leaves_after_a_million_updates():
    rng = np.random.default_rng(0)
    sampler = filled(np.ones(10_007))
    for _ in range(250):
        sampler.update(rng.integers(10_007, size=4000), 10 ** rng.uniform(-8, 6, 4000))
    assert sampler._tree.nodes[0].item() == sampler._tree.total == sum(masses(sampler))
    rebuilt = PrioritizedSampler(10_007)
    rebuilt.load_state_dict(sampler.state_dict())
    assert torch.equal(rebuilt._tree.nodes, sampler._tree.nodes)


def test_a_full_tree_of_two_to_the_24_at_max_priority_does_not_overflow():
    sampler = PrioritizedSampler(2**24)
    for _ in range(16):
        sampler.add(2**20, np.full(2**20, 1e6))
    assert sampler._tree.total == 2**62
    assert (sampler.sample(4096).indices // 4096).tolist() == list(range(4096))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        np.array,
        lambda values: np.array(values, np.uint8),
        lambda values: np.array(values, ">i2"),
        lambda values: np.array(values[::-1])[::-1],
        lambda values: np.frombuffer(np.array(values).tobytes(), np.int64),
        lambda values: torch.tensor(values, dtype=torch.int32),
        lambda values: torch.tensor(values).repeat_interleave(2)[::2],
    ],
)
def test_indices_and_priorities_may_be_any_kind_of_vector(convert):
    sampler = filled([1.0] * 4)
    sampler.update(convert([3, 1]), convert([2, 6]), stamps=convert([3, 1]))
    assert masses(sampler) == masses(filled([1, 6, 1, 2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_td_errors_may_have_any_float_type_and_a_gradient(dtype):
    errors = torch.tensor([0.5, -3], dtype=dtype, requires_grad=True)
    assert masses(filled(errors.abs())) == masses(filled([0.5, 3]))


def test_a_float32_clamped_to_max_priority_is_accepted():
    clamped = torch.tensor([5.0]).clamp(max=0.1)
    assert clamped.item() > 0.1
    assert math.log2(masses(filled(clamped, max_priority=0.1))[0]) == 60


def test_ambient_torch_modes_change_nothing(device):
    expected = history(PrioritizedSampler(20), rounds=2, batch_size=4)
    with torch.inference_mode():
        sampler = PrioritizedSampler(20, device=device)
    with torch.device("meta"):
        assert history(sampler, rounds=2, batch_size=4) == expected


def test_a_draw_is_the_callers_to_change():
    sampler = filled([1.0] * 4)
    draw = sampler.sample(4)
    before = plain(sampler.state_dict())
    draw.indices.zero_()
    assert plain(sampler.state_dict()) == before

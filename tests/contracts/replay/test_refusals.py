import math

import numpy as np
import pytest
import torch
from replay_model import plain

from batchpact.contracts import ContractError
from batchpact.contracts.replay import PrioritizedSampler


def refusal(call, device="cpu"):
    """The error of a call on a sampler of 6 rows in 10 slots, which it must leave as it was."""
    sampler = PrioritizedSampler(10, device=device)
    sampler.add(6, [1, 2, 3, 4, 5, 6])
    before, nodes = plain(sampler.state_dict()), sampler._tree.nodes.clone()
    with pytest.raises(ContractError) as caught:
        call(sampler)
    assert plain(sampler.state_dict()) == before
    assert torch.equal(sampler._tree.nodes, nodes) and sampler._tree.total == nodes[0]
    return caught.value


@pytest.mark.parametrize(
    ("priority", "problem"),
    [
        (math.nan, "is NaN"),
        (-math.nan, "is NaN"),
        (math.inf, "is infinite"),
        (-math.inf, "is infinite"),
        (-5e-324, "is negative"),
        (math.nextafter(1e6, math.inf), "is too large"),
    ],
)
def test_a_bad_priority_is_refused_before_anything_is_written(device, priority, problem):
    for call in (lambda s: s.update([0, 1], [50, priority]), lambda s: s.add(2, [50, priority])):
        error = refusal(call, device)
        assert error.path == "priorities[1]" and error.problem.startswith(problem)


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        (-1, "is out of range"),
        (10, "is out of range"),
        (2**62, "is out of range"),
        (6, "is an unfilled slot"),
    ],
)
def test_a_bad_index_is_refused_however_late_in_the_batch(device, index, problem):
    error = refusal(lambda s: s.update([0] * 200 + [index], [50] * 201), device)
    assert (error.path, error.found) == ("indices[200]", index) and error.problem.startswith(problem)


@pytest.mark.parametrize("stamp", [0, 11, -9])
def test_a_stamp_that_its_slot_never_had_is_refused(device, stamp):
    error = refusal(lambda s: s.update([0, 1], [50, 50], stamps=[0, stamp]), device)
    assert (error.path, error.found) == ("stamps[1]", stamp)


def test_a_bad_priority_is_refused_even_where_it_is_stale(device):
    sampler = PrioritizedSampler(1, device=device)
    sampler.add(1)
    sampler.add(1)
    with pytest.raises(ContractError, match="is NaN"):
        sampler.update([0], [math.nan], stamps=[0])
    assert sampler.stale_updates == 0


def test_a_refused_update_leaves_no_trace_in_the_next(device):
    sampler, untouched = PrioritizedSampler(2, device=device), PrioritizedSampler(2)
    sampler.add(2)
    with pytest.raises(ContractError):
        sampler.update([1, 1, 0, 0], [9, 9, 9, -1])
    sampler.update([0, 1], [2, 3])
    untouched.add(2, [2, 3])
    assert plain(sampler.state_dict()) == plain(untouched.state_dict())


@pytest.mark.parametrize(
    ("call", "path", "found"),
    [
        (lambda s: s.update([0, 1], [1.0]), "priorities", "shape (1,)"),
        (lambda s: s.update([], [1.0]), "priorities", "shape (1,)"),
        (lambda s: s.update([0, 1], 1.0), "priorities", "shape ()"),
        (lambda s: s.update([0, 1], torch.ones(2, 1)), "priorities", "shape (2, 1)"),
        (lambda s: s.update([0, 1], [1, 1], stamps=torch.tensor([0])), "stamps", "shape (1,)"),
        (lambda s: s.update(torch.tensor([[0, 1]]), [1, 1]), "indices", "shape (1, 2)"),
        (lambda s: s.update([0.0], [1]), "indices", "float64"),
        (lambda s: s.update(torch.tensor([True]), [1]), "indices", "bool"),
        (lambda s: s.update(np.array([2**64 - 1], np.uint64), [1]), "indices[0]", -1),
        (lambda s: s.update([0], ["1"]), "priorities", "<U1"),
        (lambda s: s.update([0], [None]), "priorities", "object"),
        (lambda s: s.update([0], [1j]), "priorities", "complex128"),
        (lambda s: s.update([0, 1], [[1], [1, 2]]), "priorities", "list"),
        (lambda s: s.add(2, [1.0]), "priorities", "shape (1,)"),
        (lambda s: s.add(11), "n", "11"),
        (lambda s: s.add(-1), "n", "-1"),
        (lambda s: s.add(True), "n", "True"),
        (lambda s: s.sample(0), "batch_size", "0"),
        (lambda s: s.sample(2.0), "batch_size", "2.0"),
        (lambda s: s.sample(2, beta=1.5), "beta", "1.5"),
        (lambda s: s.sample(2, beta=math.nan), "beta", "nan"),
        (lambda s: s.sample(2, beta="0.4"), "beta", "str"),
        (lambda s: s.dump("unused", -1), "step", "-1"),
    ],
)
def test_a_malformed_argument_is_named(call, path, found):
    error = refusal(call)
    assert (error.path, error.found) == (path, found)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capacity", 0),
        ("capacity", 1e3),
        ("capacity", 2**31 + 1),
        ("alpha", -0.1),
        ("alpha", math.nan),
        ("seed", -1),
        ("seed", 2**64),
        ("seed", None),
        ("max_priority", 0),
        ("max_priority", math.inf),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ContractError) as caught:
        PrioritizedSampler(**{"capacity": 4, name: value})
    assert caught.value.path == name


def test_numpy_and_tensor_scalars_are_numbers():
    sampler = PrioritizedSampler(np.int64(4), alpha=np.float32(0.5), seed=np.uint64(2**63))
    sampler.add(torch.tensor(3))
    assert len(sampler.sample(np.int32(2), beta=torch.tensor(0.5)).indices) == 2


def test_sampling_with_no_mass_raises_and_uses_no_draw(device):
    sampler = PrioritizedSampler(4, device=device)
    with pytest.raises(ContractError, match="no rows"):
        sampler.sample(1)
    sampler.update(sampler.add(2), [0, 0])
    with pytest.raises(ContractError, match="2 rows, all of priority 0"):
        sampler.sample(1)
    assert sampler.state_dict()["draws"] == 0


def test_the_message_is_a_diagnosis():
    assert str(refusal(lambda s: s.update([0, 1, 2], [1, -0.5, -2]))) == (
        "priorities[1]: is negative (and 1 more); nothing was written\n"
        "  expected: 0 to 1e+06\n"
        "  found:    -0.5\n"
        "  fix:      take the absolute TD error"
    )

"""Tensors that have a shape, but no numbers to read."""

import math
from typing import Annotated

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from batchpact.contracts import (
    Close,
    ContractError,
    ContractWarning,
    Finite,
    Groups,
    Holds,
    Offsets,
    Positions,
    check,
    checked,
)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 4]))


@checked
def total(reward: Annotated[Tensor, Finite(where="mask")], mask: Tensor):
    return reward.sum()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: {"x": freed(torch.ones(2, 4))}, Finite()),
        (lambda: {"x": freed(torch.nn.Parameter(torch.ones(2, 4)))}, Finite()),
        (lambda: {"x": freed(torch.ones(3, 4)[1:])}, Finite()),
        (lambda: {"x": [torch.ones(1), freed(torch.ones(3))]}, Finite()),
        (lambda: {"x": jagged(freed(torch.ones(4)))}, Finite()),
        (lambda: {"x": torch.ones(2, 4), "y": freed(torch.ones(2, 4))}, Finite(where="y")),
        (lambda: {"x": torch.ones(2, 4), "y": freed(torch.ones(2, 4))}, Close("y", atol=0)),
        (lambda: {"x": freed(torch.ones(2, dtype=torch.int32))}, Groups()),
        (lambda: {"x": freed(torch.ones(2))}, Holds(lambda value, batch: value > 0, "it is positive")),
    ],
)
def test_a_tensor_whose_storage_was_freed_is_refused(make, rule, backend, monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", backend)
    with pytest.raises(ContractError, match="storage has been freed") as caught:
        check(make(), fields={"x": rule})
    assert caught.value.path == "x"


def test_offsets_whose_storage_was_freed_are_refused():
    @checked
    def attend(positions: Annotated[Tensor, Positions("cuts")], cuts: Annotated[Tensor, Offsets()]): ...

    with pytest.raises(ContractError, match="storage"):
        attend(torch.arange(4), freed(torch.tensor([0, 4])))


def test_the_zeros_that_autograd_keeps_in_no_memory_are_read():
    total(torch._efficientzerotensor(2, 3), torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore:.*MaskedTensors")
def test_masked_and_fake_tensors_are_refused():
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    for tensor, words in ((masked, "MaskedTensor"), (FakeTensorMode().from_tensor(torch.ones(2)), "Fake")):
        with pytest.raises(ContractError, match=f"cannot apply to a {words}"):
            total(tensor, torch.ones(2))


def test_a_run_on_fake_tensors_says_that_it_skips_the_rules():
    with FakeTensorMode(), pytest.warns(ContractWarning, match="skipped under FakeTensorMode"):
        assert total(torch.ones(2, 3), torch.ones(2, 3)).shape == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_says_that_it_skips_the_rules():
    ones = torch.ones(2, 3)
    with pytest.warns(ContractWarning, match="skipped while torch.jit traces"):
        traced = torch.jit.trace(lambda x, mask: total(x, mask), (ones, ones), check_trace=False)  # noqa: PLW0108
    assert traced(ones * math.inf, ones) == math.inf

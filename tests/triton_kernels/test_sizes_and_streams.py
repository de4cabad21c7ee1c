"""The rule, hash and ragged kernels on more than 2**31 elements, and on a side stream.

Without a GPU the same tests run at a small size and with no stream, so that they are known to be sound.
"""

import contextlib

import pytest
import torch
from rollouts import refused

from batchpact.contracts import (
    Close,
    Finite,
    Mask,
    Padded,
    Positions,
    Within,
    check_shards,
    fingerprint,
    ragged,
)

pytestmark = pytest.mark.triton


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    return "triton"


@pytest.fixture
def ones(device):
    """Rows of an odd number of bytes. On a GPU, the last few lie past 2**31 of them."""
    if device.type == "cpu":
        return torch.ones(3, 35, dtype=torch.uint8)
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free GPU memory")
    return torch.ones(2**15 + 3, 2**16 + 1, dtype=torch.uint8, device=device)


def test_a_rule_finds_a_fault_in_the_last_entry(ones):
    last = len(ones) - 1
    batch, healthy = {"x": ones}, {"twin": ones[:1].clone().expand_as(ones)}
    rules = [Within(0, 1), Mask("right"), Close("twin", atol=0)]
    check_shards([batch | healthy], fields={"x": rules})
    ones[-1, -1] = 2
    for rule in rules:
        with refused(f"row {last}", "x", 0):
            check_shards([batch | healthy], fields={"x": rule})


def test_a_hash_sees_the_last_entry(ones):
    def hashes(value):
        return fingerprint({"x": value})._tracks[""].fields["x"].hashes.tolist()

    ones[-1, -1] = 2
    usual, odd = hashes(ones[-2:].cpu())
    assert hashes(ones) == [usual] * (len(ones) - 1) + [odd]
    as_one_row = hashes(ones.view(1, -1))
    ones[-1, -1] = 1
    assert hashes(ones.view(1, -1)) != as_one_row


def test_rows_are_unpadded_selected_and_padded_to_their_last_entry(ones):
    ones[-1, -2:], ones[-1, 0] = 2, 0
    t = ragged.from_padded(ones, ones, dim=1)
    assert t.values().shape == (ones.numel() - 1,)
    assert torch.equal(ragged.to_padded(t, side="left"), ones)
    backwards = ragged.select(t, slice(None, None, -1))
    assert torch.equal(ragged.to_padded(backwards, side="left")[[0, -1]], ones[[-1, 0]])


@contextlib.contextmanager
def written_late(target, source):
    """Fill `target` on a side stream, after a long sleep. A kernel on another stream would run first."""
    if target.is_cpu:
        target.copy_(source)
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        target.copy_(source)
        yield
    stream.synchronize()


def test_each_kernel_is_ordered_on_the_current_stream(device):
    healthy = torch.tensor([[0.0, 1, 2], [0, 1, 0]], device=device)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]], device=device)
    offsets = torch.tensor([0, 2, 6], device=device)
    rules = {"x": [Finite(), Positions("mask")]}

    def jagged(offsets):
        return torch.nested.nested_tensor_from_jagged(healthy.view(-1), offsets)

    for source, call in [
        (healthy, lambda x: check_shards([{"x": x, "mask": mask}], fields=rules)),
        (healthy, lambda x: fingerprint({"x": x}, fields={"x": Padded(1)})),
        (mask, lambda mask: ragged.from_padded(healthy, mask, dim=1).values().tolist()),
        (offsets, lambda offsets: ragged.select(jagged(offsets), [1, 0]).values().tolist()),
        (offsets, lambda offsets: ragged.to_padded(jagged(offsets)).tolist()),
    ]:
        expected = call(source)  # and the kernels are built before the sleep begins
        with written_late(target := torch.full_like(source, 7), source):
            assert call(target) == expected

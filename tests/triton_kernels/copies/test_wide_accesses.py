"""Rows of any width move in aligned 16-byte accesses, which stay inside the rows and never overlap."""

import pytest
import torch
from accesses import only_the_last_programs, sanitized
from launches import triton_launches
from tensor_bits import bits, noise
from traffic import counted_traffic

from batchpact.contracts import ragged, select
from batchpact.triton_kernels.backend import interpreting
from batchpact.triton_kernels.copies import Concat, ConcatPadded, PadRuns, Runs, TakeRuns, run, take

pytestmark = pytest.mark.triton


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    return "triton"


def alone(size, skew, device):
    """Bytes that begin `skew` past a multiple of 16. On a CPU, their storage holds nothing else."""
    tensor = noise(size + skew, dtype=torch.uint8, seed=size).to(device)[skew:]
    return torch.from_numpy(tensor.numpy()) if tensor.is_cpu else tensor


def test_every_shift_between_source_and_target(device):
    # Each piece ends 1 further into a word, while its source begins 2 further.
    pieces = [
        alone(size, 2 * n % 16, device) for n, size in enumerate([65] * 16 + [1, 15, 16, 17, 31, 46, 47])
    ]
    with sanitized():
        [out] = run([Concat(pieces)])
    assert bits(out) == bits(torch.cat(pieces))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, 7), (torch.int16, -2), (torch.double, -0.1)], ids=str
)
def test_rows_of_odd_width_are_stored_in_wide_accesses(device, dtype, value):
    x = noise(2, 4003, dtype=dtype, device=device)[:, : 4003 // dtype.itemsize | 1]
    width = x.shape[1]
    t = ragged.pack([x[0], x[1, 1000 // dtype.itemsize :]], dim=1)
    mask = torch.arange(width, device=device) >= torch.tensor([[2], [4]], device=device)
    for call in (
        lambda: run([Concat([x, x], 1)])[0],
        lambda: run([ConcatPadded([x, x[:, : width // 2 | 1]], 1, value, "left")])[0],
        lambda: ragged.select(t, [1, 0]).values(),
        lambda: ragged.to_padded(t, value),
        lambda: ragged.from_padded(x, mask, dim=1).values(),
    ):
        with sanitized() as sanitizer:
            out = call()
        assert sanitizer.stored[16] > 0.97 * out.nbytes or not interpreting()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BATCHPACT_BACKEND", "torch")
            assert bits(out) == bits(call())


def test_a_large_select_uploads_its_indices_once_and_leaves_torch_for_odd_rows(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    monkeypatch.setattr(take, "ODD_ROWS_BYTES", 3000)
    with counted_traffic() as traffic:
        batch = {str(n): noise(2, n, dtype=torch.uint8, device="cuda") for n in (1025, 1027, 1040, 4 << 20)}
        out = traffic.of(lambda: select(batch, [1, 0, 1]))
        assert (traffic.launches, traffic.waits, traffic.uploads) == (["_take_runs_kernel"] * 2, [], [24])
        assert all(torch.equal(out[name], x[[1, 0, 1]]) for name, x in batch.items())


def test_second_derivatives_and_gradients_that_torch_must_move(device):
    x = torch.arange(10.0, device=device).view(2, 5).requires_grad_()
    runs = Runs(torch.tensor([[0, 2, 0], [0, 2, 5]], device=device), 2, 5)
    out = PadRuns(x, runs, 1, 4, side="left").run()
    [first] = torch.autograd.grad(out.pow(3).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(first.sum(), x, retain_graph=True)[0], 6 * x)
    weights = torch.stack([out.detach(), -out.detach()])
    assert torch.equal(torch.autograd.grad(out, x, weights, is_grads_batched=True)[0], torch.stack([x, -x]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")
def test_the_sanitizer_sees_a_read_past_the_end_and_a_byte_written_twice(backend):
    x = alone(100, 0, "cpu")
    with sanitized(), pytest.raises(Exception, match="outside every tensor"):
        TakeRuns(x, Runs(torch.tensor([[1, 0], [0, 100]]), 1, 100), 0).run()
    with sanitized(), pytest.raises(AssertionError, match="writes a byte twice"):
        TakeRuns(x, Runs(torch.tensor([[0, 0, 0, 0], [0, 9, 5, 20]]), 3, 20), 0).run()


def test_the_ends_of_outputs_of_more_than_2_to_the_32_bytes(device):
    # Pages that are never touched take no memory, and the interpreter runs only the last programs.
    size, tail = 2**32 + 4099, noise(99, dtype=torch.uint8, device=device)
    x = torch.empty(size, dtype=torch.uint8, device=device)
    x[-99:] = tail
    t = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 3, size], device=device))
    short = ragged.pack([tail, tail], dim=1)
    with only_the_last_programs(2), triton_launches() as launches:
        for call in (
            lambda: run([Concat([x[:3], x])])[0],
            lambda: ragged.select(t, [1]).values(),
            lambda: ragged.to_padded(short, length=size // 2, side="left"),
        ):
            assert torch.equal(call().view(-1)[-99:], tail)
    assert len(launches) == 5

"""Outputs are ordinary tensors, and unusual inputs take a route that suits them."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from batchpact.triton_kernels.copies import Concat, ConcatPadded, Pad, Take, check_fill, run
from batchpact.triton_kernels.copies.memory import HUGE_BYTES
from batchpact.triton_kernels.copies.segments import Table

ORDER = np.array([1, 0], np.int64)


@pytest.mark.parametrize("forced", ["", "cpu"])
@pytest.mark.parametrize(
    "job",
    [
        lambda x: Concat([x[1:], x[:1]]),
        lambda x: Take(x, ORDER),
        lambda x: Take(x, ORDER, np.ones_like(ORDER)),
        lambda x: Take(x.flip(0), ORDER[1:], ORDER[:1] + 1),
    ],
    ids=["concat", "index", "runs", "one run"],
)
def test_a_large_output_is_an_ordinary_tensor(monkeypatch, forced, job):
    monkeypatch.setenv("BATCHPACT_BACKEND", forced)
    x = torch.arange(HUGE_BYTES // 8).view(2, -1)
    [out] = run([job(x)])
    saved = io.BytesIO()
    torch.save(out, saved)
    saved.seek(0)
    assert out.untyped_storage().nbytes() == out.nbytes
    assert torch.equal(torch.load(saved), x.flip(0))
    assert torch.equal(pickle.loads(pickle.dumps(out)), x.flip(0))
    assert torch.equal(out.resize_(3, x.shape[1])[:2].add_(1), x.flip(0) + 1)
    assert out.share_memory_().is_shared()


@pytest.mark.parametrize("job", [lambda x: Concat([x, x]), lambda x: Take(x, np.tile(ORDER, 2))])
def test_large_jobs_pass_gradients(monkeypatch, job):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    x = torch.ones(2, HUGE_BYTES // 8, requires_grad=True)
    run([job(x)])[0].sum().backward()
    assert x.grad.eq(2).all()


def test_meta_and_real_tensors_mix_in_one_call(backend):
    x = torch.ones(2, 3)
    shadow, real = run([Pad(x.to("meta"), ORDER * 2, 0, 4), Take(x, ORDER)])
    assert (shadow.shape, shadow.is_meta) == ((2, 4, 3), True)
    assert torch.equal(real, x)


def test_what_is_more_than_its_bytes_goes_through_torch(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")

    class Tagged(torch.Tensor):
        pass

    def flip(x):
        return run([Take(x, ORDER)])[0]

    x = torch.tensor([1.0, 2.0])
    assert type(flip(x.as_subclass(Tagged))) is Tagged
    assert torch.equal(run([Concat([x.to_sparse()] * 2)])[0].to_dense(), x.repeat(2))
    assert torch.vmap(flip)(x[None]).tolist() == [[2, 1]]
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(flip(forward_ad.make_dual(x, x * 10))).tangent.tolist() == [20, 10]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_records_the_copy(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    traced = torch.jit.trace(lambda x: run([Concat([x, x])])[0], torch.ones(2), check_trace=False)
    assert traced(torch.tensor([2.0, 3.0])).tolist() == [2, 3, 2, 3]


def test_jobs_share_one_contiguous_copy_of_an_awkward_input():
    table, x = Table(), torch.ones(3, 4).T
    first, second = (table.source(x, 0).tensor for _ in range(2))
    assert first is second and first.is_contiguous()


def test_freed_storage_is_not_read(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    x = torch.ones(2)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        run([Concat([x])])


def test_dense_jobs_compile_to_one_graph():
    def jobs(a, b):
        return run([Concat([a, a]), ConcatPadded([a, b], 1, -1, "left"), Take(a, ORDER)])

    a, b = torch.randn(2, 3), torch.randn(1, 2)
    torch.testing.assert_close(torch.compile(jobs, backend="eager", fullgraph=True)(a, b), jobs(a, b))


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        (torch.bool, [True, 0, 1], [2, -100, 0.5]),
        (torch.uint8, [255, 3.0], [-1, 256]),
        (torch.int64, [-100, 2**63 - 1], [0.5, 2**63, float("nan"), float("inf"), 1j, "0", None]),
        (torch.float16, [0.1, float("nan"), -float("inf")], [-1e9, 10**400, 1j]),
        (torch.float8_e4m3fn, [448, float("nan")], [500, float("inf")]),
        (torch.float32, [1e30, 2**63], [10**30]),
        (torch.complex64, [1j, 2], ["0", 1e60j]),
    ],
)
def test_a_fill_value_is_never_truncated(dtype, held, refused):
    for value in held:
        check_fill(value, dtype)
    for value in refused:
        with pytest.raises(ValueError, match="fill value"):
            check_fill(value, dtype)

"""Every job on every backend, against the same job done by slicing."""

import random

import numpy as np
import pytest
import torch
from launches import triton_launches
from tensor_bits import DTYPES, bits, noise

from batchpact.triton_kernels.copies import Concat, ConcatPadded, Pad, Take, Unpad, run


def ints(*values):
    return np.array(values, np.int64)


def padded(tensor, dim, width, value, side):
    shape = [*tensor.shape]
    shape[dim] = width - shape[dim]
    pieces = [tensor, tensor.new_full(shape, value)]
    return torch.cat(pieces if side == "right" else pieces[::-1], dim)


def by_slicing(job):
    match job:
        case Concat(tensors, dim):
            return torch.cat(tensors, dim)
        case ConcatPadded(tensors, dim, value, side):
            width = max(tensor.shape[dim] for tensor in tensors)
            return torch.cat([padded(tensor, dim, width, value, side) for tensor in tensors])
        case Take(tensor, starts, lengths, dim):
            runs = zip([0, *starts], [0, *([1] * len(starts) if lengths is None else lengths)], strict=True)
            return torch.cat([tensor.narrow(dim, start, length) for start, length in runs], dim)
        case Pad(values, lengths, dim, width, value, side):
            return torch.stack(
                [padded(row, dim, width, value, side) for row in values.split([*lengths], dim)]
            )
        case Unpad(tensor, rows, starts, lengths, dim):
            runs = zip(rows, starts, lengths, strict=True)
            return torch.cat([tensor[row].narrow(dim - 1, start, size) for row, start, size in runs], dim - 1)


def check(jobs):
    before = [[bits(tensor) for tensor in job.inputs] for job in jobs]
    for job, out in zip(jobs, run(jobs), strict=True):
        assert bits(out) == bits(by_slicing(job)), job
        assert out.device == job.inputs[0].device
    assert [[bits(tensor) for tensor in job.inputs] for job in jobs] == before


def one_of_each(x, value=1):
    """Jobs over a tensor of shape (2, 3, 5)."""
    return [
        Concat([x, x[:1]]),
        ConcatPadded([x[..., :2], x], 2, value, "left"),
        Take(x, ints(3, 0), ints(2, 4), 2),
        Pad(x, ints(3, 0), 1, 4, value),
        Unpad(x, ints(1, 0), ints(1, 2), ints(4, 1), 2),
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(device, dtype):
    x = noise(2, 3, 5, dtype=dtype, device=device)
    check([*one_of_each(x, 1 - 2j if dtype.is_complex else 1), Take(x.flatten(), ints(7))])


LAYOUTS = {
    "transposed": lambda x: x[:30].view(5, 3, 2).permute(2, 1, 0),
    "cut columns": lambda x: x[:42].view(2, 3, 7)[..., 1:6],
    "cut middle": lambda x: x[:40].view(2, 4, 5)[:, 1:],
    "every other row": lambda x: x[:60].view(4, 3, 5)[::2],
    "every other element": lambda x: x[:60].view(2, 3, 10)[..., ::2],
    "expanded": lambda x: x[:10].view(2, 1, 5).expand(2, 3, 5),
    "one value": lambda x: x[3].expand(2, 3, 5),
    "unaligned": lambda x: x[1:31].view(2, 3, 5),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_input(device, layout):
    check(one_of_each(LAYOUTS[layout](noise(60, dtype=torch.int16, device=device))))


def test_lazily_conjugated_and_negated_views(device):
    z = torch.randn(2, 3, 5, dtype=torch.complex64, device=device)
    assert z.conj().imag.is_neg()
    check([Concat([z.conj(), z]), Take(z.conj().imag, ints(1)), Take(z.flatten()[:1].conj().imag, ints(0))])


def test_every_alignment_of_source_and_width(device):
    raw = noise(4, 96, dtype=torch.uint8, device=device)
    shifted = [Take(raw, ints(start), ints(32), 1) for start in (0, 1, 2, 4, 8, 16)]
    narrow = [Take(raw, ints(0), ints(width), 1) for width in (1, 2, 4, 8, 24)]
    check([*shifted, *narrow, Take(noise(4, 33, dtype=torch.uint8, device=device), ints(0), ints(32), 1)])


@pytest.mark.parametrize(("lines", "width"), [(1, 4100), (3, 2051), (3, 2048), (2, 2050), (700, 3), (700, 6)])
def test_segments_of_several_tiles(device, lines, width):
    x = noise(lines, width + 2, device=device)
    check([Take(x, ints(2), ints(width), 1), Pad(x[:, :2], ints(2), 1, width + 2, -7)])


def test_empty_rows_and_no_rows(device):
    x = noise(2, 3, device=device)
    nothing = ints()
    check([Concat([x[:0], x, x[:0]]), Concat([x[:0]]), Take(x, nothing), Take(x, ints(2, 0), ints(0, 0))])
    check(
        [ConcatPadded([x[:, :0], x[:0]], 1, 9), Pad(x[:0], ints(0, 0), 0, 2, 9), Pad(x[:, :0], ints(2), 0, 3)]
    )
    outputs = run([Pad(x[:0], nothing, 0, 4), Unpad(x, nothing, nothing, nothing, 1)])
    assert [out.shape for out in outputs] == [(0, 4, 3), (0,)]


def test_offsets_beyond_32_bits(device):
    # Pages that are never touched take no memory.
    far = 2**32 + 64
    x = torch.empty(far + 8, dtype=torch.uint8, device=device)
    x[:8], x[far:] = 1, 2
    taken, lines = run(
        [Take(x, ints(far, 0), ints(3, 2)), Take(x.as_strided((2, 8), (far, 1)), ints(1), ints(2), 1)]
    )
    assert taken.tolist() == [2, 2, 2, 1, 1]
    assert lines.tolist() == [[1, 1], [2, 2]]


def random_job(rng, device):
    def tensor(shape):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
        steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
        margins = [rng.choice([0, 0, 1]) for _ in shape]
        sizes = [size * step + margin for size, step, margin in zip(shape, steps, margins, strict=True)]
        base = noise(*[sizes[axis] for axis in order], dtype=dtype, device=device, seed=rng.getrandbits(32))
        base = base.permute(np.argsort(order).tolist())
        return base[tuple(slice(margin, None, step) for margin, step in zip(margins, steps, strict=True))]

    def varied(*axes):
        return tensor([rng.randint(0, 4) if axis in axes else size for axis, size in enumerate(shape)])

    dtype, side = rng.choice(DTYPES), rng.choice(["left", "right"])
    shape = [rng.choice([1, 1, 2, 3, 8]) for _ in range(rng.randint(2, 4))]
    dim, inner = rng.randrange(len(shape)), rng.randrange(1, len(shape))
    kind = rng.choice([Concat, ConcatPadded, Take, Pad, Unpad])
    size = shape[inner if kind is Unpad else dim]
    starts = ints(*(rng.randint(0, size) for _ in range(2)))
    lengths = ints(*(rng.randint(0, size - start) for start in starts))
    if kind is Concat:
        return Concat([varied(dim), varied(dim)], dim)
    if kind is ConcatPadded:
        return ConcatPadded([varied(0, inner), varied(0, inner)], inner, 1, side)
    if kind is Take:
        return Take(tensor(shape), starts, lengths, dim)
    if kind is Pad:
        return Pad(tensor(shape), ints(starts[0], size - starts[0]), dim, size + rng.randint(0, 2), 1, side)
    return Unpad(tensor(shape), ints(*(rng.randrange(shape[0]) for _ in starts)), starts, lengths, inner)


def test_random_jobs(backend, device):
    rng = random.Random(0)
    check([random_job(rng, device) for _ in range(40 if backend == "triton" else 400)])


def test_random_jobs_with_no_backend_forced(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    rng = random.Random(1)
    for _ in range(300):
        check([random_job(rng, "cpu")])


def test_gradients_equal_those_of_slicing(device):
    x = torch.randn(2, 3, 5, device=device, requires_grad=True)
    jobs = [*one_of_each(x * 1), Take(x, ints(1, 1, 0))]
    for job, out in zip(jobs, run(jobs), strict=True):
        weights = torch.randint(1, 9, out.shape, device=device).float()
        ours, expected = (
            torch.autograd.grad(result, x, weights, retain_graph=True)[0] for result in (out, by_slicing(job))
        )
        assert torch.equal(ours, expected), job


def test_a_gradient_of_zeros_that_have_no_memory(device):
    x = torch.randn(2, 3, 5, device=device, requires_grad=True)
    for out in run(one_of_each(x)):
        assert not torch.autograd.grad(out.sgn().sum(), x)[0].any()


def test_batched_gradients(device):
    x = torch.randn(2, 3, 5, device=device, requires_grad=True)
    for job in one_of_each(x):
        [out], plain = run([job]), by_slicing(job)
        weights = torch.randint(1, 9, (2, *out.shape), device=device).float()
        ours, expected = (torch.autograd.grad(y, x, weights, is_grads_batched=True)[0] for y in (out, plain))
        assert torch.equal(ours, expected), job


def test_second_derivatives(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    x = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: tuple(run(one_of_each(x))), x, fast_mode=True)


def test_outputs_of_one_launch_have_separate_graphs(device):
    a, b = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    first, second, constant = run([Concat([a * a]), Concat([b * b]), Concat([a.detach()])])
    first.mul_(3).sum().backward()
    assert b.grad is None
    second.sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), constant.requires_grad) == ([6, 6], [2, 2], False)


def test_many_jobs_are_one_launch_of_the_forced_backend(backend, device):
    with triton_launches() as launches:
        run(one_of_each(noise(2, 3, 5, device=device)))
    assert launches == (["_copy_segments_kernel"] if backend == "triton" else [])


X = torch.zeros(2, 4)
BAD_JOBS = {
    "index past the end": (Take(X, ints(0, 2)), IndexError, r"run 1 \(start 2, length 1\)"),
    "negative index": (Take(X, ints(-1)), IndexError, "start -1"),
    "run past the end": (Take(X, ints(3), ints(2), 1), IndexError, "axis of size 4"),
    "negative length": (Take(X, ints(0, 1), ints(1, -1)), IndexError, "length -1"),
    "wrapping sum": (Take(X, ints(0, 1), ints(1, 2**63 - 1)), IndexError, "run 1"),
    "one long run": (Take(torch.zeros(1 << 16), ints(1), ints(1 << 16)), IndexError, "length 65536"),
    "short table": (Take(X, ints(0, 1), ints(1)), ValueError, "2 starts, but 1 lengths"),
    "int32 table": (Take(X, np.zeros(1, np.int32)), ValueError, "int64"),
    "no such axis": (Take(X, ints(0), None, 2), IndexError, "axis 2"),
    "lengths short of the values": (Pad(X, ints(1, 2), 1, 4), IndexError, "sum to 3"),
    "row wider than the output": (Pad(X, ints(1, 3), 1, 2), IndexError, "length 3"),
    "no such side": (Pad(X, ints(4), 1, 4, 0, "both"), ValueError, "'both'"),
    "no such row": (Unpad(X, ints(2), ints(0), ints(1), 1), IndexError, "start 2"),
    "too few rows": (Unpad(X, ints(), ints(0), ints(1), 1), ValueError, "0 rows"),
    "nothing to join": (Concat([]), ValueError, "no tensors"),
    "other shape": (Concat([X, X.T]), ValueError, "tensor 1"),
    "other dtype": (Concat([X, X.long()]), ValueError, "int64"),
    "other device": (Concat([X, X.to("meta")]), ValueError, "meta"),
    "padding the rows' axis": (ConcatPadded([X], 0), IndexError, "axis 0"),
    "lossy fill": (ConcatPadded([X.long()], 1, 0.5), ValueError, "can't hold"),
}


@pytest.mark.parametrize("fault", BAD_JOBS)
def test_a_bad_job_raises_before_any_kernel_runs(backend, fault):
    job, error, message = BAD_JOBS[fault]
    with triton_launches() as launches, pytest.raises(error, match=message):
        run([Concat([X]), job])
    assert not launches


@pytest.mark.parametrize("fault", [name for name in BAD_JOBS if isinstance(BAD_JOBS[name][0], Take)])
def test_a_bad_gather_raises_where_torch_would_serve_it(monkeypatch, fault):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    job, error, message = BAD_JOBS[fault]
    with pytest.raises(error, match=message):
        run([job])

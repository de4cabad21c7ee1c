"""The numba and Triton kernels give the torch reference's verdict and first row."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

from batchpact.triton_kernels.rules import (
    DTYPES,
    NO_ROW,
    Kind,
    Operand,
    Side,
    Task,
    bounds_in,
    judge,
    reference,
)

ODD_FLOATS = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 6e-8, -6e-8, 0.5, 65504.0, -1.0, 2.0]


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def backend(request, monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", request.param)
    return request.param


def on(device, task):
    def moved(operand):
        parts = operand and (operand.values, operand.starts, operand.stops)
        return parts and Operand(*(part.to(device) for part in parts if part is not None))

    return dataclasses.replace(
        task, subject=moved(task.subject), mask=moved(task.mask), other=moved(task.other)
    )


def verdicts(tasks, device):
    found = judge([on(device, task) for task in tasks], device).tolist()
    return [[row, has_a_one * (row == NO_ROW)] for row, has_a_one, *_ in found]


def operand(rng, rows, is_ragged):
    """The rows, each (tokens, lines), in some dtype, with some strides, and perhaps with one odd entry."""
    dtype = rng.choice(list(DTYPES))
    values = torch.cat(rows)[None] if is_ragged else torch.stack(rows)
    if values.numel() and rng.random() < 0.3:
        odd = rng.choice(ODD_FLOATS if dtype.is_floating_point else [-1, 0, 1, 2, 127, -128])
        values.view(-1)[rng.randrange(values.numel())] = odd
    values = values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)
    order = rng.sample(range(3), 3)
    values = values.permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
    if not is_ragged:
        return Operand(values)
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    if rng.random() < 0.1:
        offsets[rng.randrange(len(offsets))] += rng.choice([-(10**12), -1, 1, 10**12])
    return Operand(values, offsets[:-1], offsets[1:])


def random_task(rng, widest):
    is_ragged, lines, kind = rng.random() < 0.4, rng.choice([1, 1, 3]), rng.choice(list(Kind))
    width, side = rng.choice([0, 1, 5, 5, 9, widest]), rng.choice(list(Side))
    masks = []
    for _ in range(rng.randint(1, 3)):
        length = rng.randint(0, width) if is_ragged else width
        start, stop = sorted(rng.randint(0, length) for _ in range(2))
        masks.append(torch.zeros(length, lines, dtype=torch.float64))
        masks[-1][0 if side is Side.RIGHT else start : None if side is Side.LEFT else stop] = 1
    if kind is Kind.POSITIONS:
        rows = [mask.cumsum(0) - 1 for mask in masks]
    else:
        rows = masks if kind is Kind.MASK else [torch.full_like(mask, rng.randint(0, 2)) for mask in masks]
    subject = operand(rng, rows, is_ragged)
    mask = rng.choice(
        [
            None,
            operand(rng, masks, is_ragged),
            operand(rng, [mask[:, :1] for mask in masks], is_ragged),
            operand(rng, [torch.ones(1, 1, dtype=torch.float64) * rng.randint(0, 1) for _ in masks], False),
        ]
    )
    if kind is Kind.CLOSE:
        other = operand(rng, [row + (rng.random() < 0.2) for row in rows], is_ragged)
        return Task(kind, subject, mask, other, high=rng.choice([0, 0.1, 0.2, 1, 1e30]))
    low, high = rng.choice(
        [(0, 2), (-math.inf, 0), (-1e308, 1e308), (0.2, 0.8), (1e-30, math.inf), (-1, 200)]
    )
    low, high = bounds_in(subject.values.dtype, low, high)
    return Task(kind, subject, mask, None, low, high, side, kind is Kind.MASK and rng.random() < 0.3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy subtracts infinities
def test_random_tasks(backend, device):
    rng = random.Random(0)
    is_interpreted = backend == "triton" and device.type == "cpu"
    tasks = [
        random_task(rng, 600 if is_interpreted else 2500) for _ in range(150 if is_interpreted else 3000)
    ]
    expected = reference.judge(tasks).tolist()
    assert {(kind, passes) for kind in Kind for passes in (False, True)} == {
        (task.kind, row == NO_ROW) for task, (row, _) in zip(tasks, expected, strict=True)
    }
    for task, found, right in zip(tasks, verdicts(tasks, device), expected, strict=True):
        assert found == right, task


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_value_of_a_narrow_float_is_read_as_torch_reads_it(backend, device, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    numbers, nans = (Operand(every[each].view(1, -1, 1)) for each in (~every.isnan(), every.isnan()))
    tasks = [
        Task(Kind.CLOSE, numbers, None, Operand(numbers.values.double())),
        Task(Kind.RANGE, numbers, None, None, -math.inf, math.inf),
        *(Task(Kind.RANGE, Operand(nans.values[:, [at]]), None, None, -math.inf, math.inf) for at in (0, -1)),
    ]
    assert [row for row, _ in verdicts(tasks, device)] == [NO_ROW, NO_ROW, 0, 0]


@pytest.mark.parametrize("shape", [(3000, 3, 1), (3, 20000, 1), (3, 200, 130)])
def test_the_first_of_two_faults_is_found_in_short_rows_and_long_ones(backend, device, shape):
    values = torch.zeros(shape)
    values[-1, 0, 0] = values[-2, -1, -1] = 2
    assert verdicts([Task(Kind.RANGE, Operand(values), None, None, 0.0, 1.0)], device) == [[shape[0] - 2, 0]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.bool, torch.bfloat16])
def test_the_cpu_finds_a_fault_on_either_side_of_a_block_s_edge(monkeypatch, dtype):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    torch.manual_seed(0)
    tasks, edges = [], [0, 1, 62, 63, 64, 65, 127, 128]
    for width, cut, spoilt in itertools.product((127, 128, 129), edges, edges):
        ones, scattered = torch.arange(width)[None] < cut, torch.rand(1, width) < 0.7
        fault = torch.arange(width) == spoilt
        tasks += [Task(Kind.MASK, Operand((ones ^ fault).to(dtype)), side=side) for side in Side]
        tasks += [Task(Kind.MASK, Operand((~ones ^ fault).to(dtype)), side=side) for side in Side]
        for mask in (ones, scattered):
            counts, kept = (mask.cumsum(1) - 1 + fault).to(dtype), Operand(mask.to(dtype))
            wrong = Operand(fault[None].to(dtype))
            tasks += [Task(Kind.POSITIONS, Operand(counts), kept), Task(Kind.RANGE, wrong, kept)]
            tasks += [Task(Kind.CLOSE, wrong, kept, Operand(torch.zeros(1, width)))]
    assert verdicts(tasks, torch.device("cpu")) == reference.judge(tasks).tolist()


def test_threads_agree_on_the_first_row(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    values = torch.zeros(300, 1 << 14, 1, dtype=torch.int8)
    values[[150, 290], 5] = 1
    tasks = [Task(Kind.RANGE, Operand(values)), Task(Kind.MASK, Operand(values))]
    assert verdicts(tasks, values.device) == [[150, 0], [NO_ROW, 1]]


@pytest.mark.parametrize(
    ("dtype", "given", "right"),
    [
        (torch.float32, (0, 0.1), (0, torch.tensor(0.1).item())),
        (torch.float16, (-1e9, 1e9), (-65504, 65504)),
        (torch.float16, (1e-30, math.inf), (2**-24, math.inf)),
        (torch.uint8, (-3.5, 1000), (0, 255)),
        (torch.int64, (0.5, 2**62 + 1), (1, 2**62 + 1)),
        (torch.int8, (200, math.inf), (1, 0)),
    ],
)
def test_bounds_in_a_dtype(dtype, given, right):
    assert bounds_in(dtype, *given) == right

"""Operations that leave offsets on the device give what the host gives: the same bits, or the same error."""

import pickle
import random

import numpy as np
import pytest
import torch
from accesses import sanitized
from launches import triton_launches
from tensor_bits import DTYPES, assert_rows, bits, noise
from traffic import counted_traffic

from batchpact.contracts import ContractError, ragged
from batchpact.triton_kernels.copies import survey_kernels

pytestmark = pytest.mark.triton


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    return "triton"


@pytest.fixture
def _small_blocks(monkeypatch, device):
    """So that a few rows take several steps in the interpreter. A GPU keeps the builds that users get."""
    if device.type == "cpu":
        monkeypatch.setitem(survey_kernels.SURVEY_OPTIONS, "BLOCK", 4)
        monkeypatch.setitem(survey_kernels.MASK_OPTIONS, "BLOCK", 4)


def described(result):
    if isinstance(result, list):
        sharing = [[part._offsets is other._offsets for other in result] for part in result]
        return [*map(described, result), sharing]
    if not result.is_nested:
        return bits(result), result.is_contiguous()
    sizes = [size if isinstance(size, int) else None for size in result.shape]
    extremes = result._maybe_min_seqlen, result._maybe_max_seqlen
    return described(result._values), bits(result._offsets), result._lengths, sizes, extremes


def outcome(call):
    try:
        return described(call())
    except ContractError as error:
        return vars(error), str(error)


def on_the_host(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHPACT_BACKEND", "torch")
        return call()


def check(call):
    """The kernels serve the call, keep within its tensors, and give the host's result."""
    with sanitized(), triton_launches() as launches:
        found = call()
    assert described(found) == described(on_the_host(call))
    assert "_survey_kernel" in launches
    return launches


def jagged(values, offsets, lengths=None, dim=1, dtype=torch.int64):
    offsets, lengths = (
        None if numbers is None else torch.tensor(numbers, dtype=dtype, device=values.device)
        for numbers in (offsets, lengths)
    )
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=dim)


def random_tensor(rng, device):
    lengths = [rng.choice([0, 1, 2, 2, 19]) for _ in range(rng.randint(0, 6))]
    before, after = rng.choice([((), ()), ((2,), ()), ((), (3,)), ((2,), (2,))])
    total, step = sum(lengths), rng.choice([1, 1, 2])
    values = noise(*before, total * step + 1, *after, dtype=rng.choice(DTYPES), device=device)
    values = values[(slice(None),) * len(before) + (slice(1, None, step),)]
    dim, dtype = len(before) + 1, rng.choice([torch.int64, torch.int32])
    if rng.random() < 0.3:
        starts = [rng.randint(0, total - length) for length in lengths]
        return jagged(values, [*starts, total], lengths, dim, dtype)
    return jagged(values, np.cumsum([0, *lengths]).tolist(), None, dim, dtype)


def random_picks(rng, rows, device):
    listed = [rng.randrange(-rows, rows) for _ in range(rng.randint(0, 6) if rows else 0)]
    flags = [rng.random() < 0.6 for _ in range(rows)]
    return rng.choice(
        [
            listed,
            torch.tensor(listed, dtype=torch.int64, device=device),
            torch.tensor(listed * 2, dtype=torch.int32, device=device)[::2],
            torch.tensor(flags, dtype=torch.bool, device=device),
            np.array(flags, bool),
            slice(rng.choice([None, 1, -2]), rng.choice([None, 4]), rng.choice([None, 2, -1, 2**70])),
        ]
    )


def random_parts(rng, rows, device):
    sizes = np.diff([0, *sorted(rng.randint(0, rows) for _ in range(rng.randint(0, 2))), rows])
    return rng.choice([rng.randint(1, 3), sizes.tolist(), torch.tensor(sizes, device=device)])


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("operation", ["select", "split", "to_padded"])
def test_random_calls(device, operation):
    rng = random.Random(operation)
    for _ in range(14):
        t, options = random_tensor(rng, device), {}
        if operation == "to_padded":
            argument, options = 1, {"length": rng.choice([None, 40]), "side": rng.choice(["left", "right"])}
        else:
            argument = (random_picks if operation == "select" else random_parts)(rng, t.shape[0], device)
        check(lambda: getattr(ragged, operation)(t, argument, **options))  # noqa: B023


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double],
    ids=str,
)
def test_masks_of_every_width_with_and_without_gaps(device, dtype):
    x = noise(3, 9, 2, dtype=torch.int16, device=device).transpose(1, 2)
    gaps = torch.tensor([[1, 0, 0, 1, 1, 1, 0, 0, 1], [0] * 9, [0, 1, 1, 1, 0, 1, 1, 1, 1]], device=device)
    solid = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0, 0], [1] * 9, [0] * 9], device=device)
    for kept in (solid, gaps):
        mask = kept.to(dtype).T.contiguous().T
        if dtype.is_floating_point:
            mask[kept == 0] = -0.0
        elif dtype is not torch.bool:
            mask *= torch.iinfo(dtype).min or 128  # only the top bit is set
        launches = check(lambda: ragged.from_padded(x, mask, dim=2))  # noqa: B023
        assert ("_list_runs_kernel" in launches) == (kept is gaps)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_a_mask_that_keeps_nothing(device, shape):
    x = torch.zeros(shape, device=device)
    check(lambda: ragged.from_padded(x, x, dim=1))


def test_rows_of_several_tiles_beside_many_empty_ones(device):
    lengths = [0] * 40 + [9001, 3, 0, 17000] + [0] * 40
    t = jagged(noise(sum(lengths), dtype=torch.uint8, device=device), np.cumsum([0, *lengths]).tolist())
    check(lambda: ragged.select(t, slice(None, None, -1)))
    few = ragged.select(t, [43, 41])
    for side in ("left", "right"):
        check(lambda: ragged.to_padded(few, 7, length=17005, side=side))  # noqa: B023


@pytest.mark.usefixtures("_small_blocks")
def test_parts_with_equal_lengths_can_be_combined(device):
    lengths = [1, 1, 1, 1, 2, 0] + [1, 1, 1, 1, 0, 2] * 2
    t = jagged(torch.arange(18.0, device=device), np.cumsum([0, *lengths]).tolist())
    first, second, third = ragged.split(t, 3)
    assert (third - second).values().tolist() == [6] * 6
    assert first.offsets() is not second.offsets()
    assert len(pickle.dumps(first)) == len(pickle.dumps(on_the_host(lambda: ragged.split(t, 3))[0]))


BROKEN = {
    "not from 0": ([1, 2, 5], None),
    "shifted": ([1, 2, 6], None),
    "falling": ([0, 1, 1, 1, 1, 1, 4, 3, 5], None),
    "short": ([0, 2, 4], None),
    "far past the values": ([0, 2, 1 << 40], None),
    "negative": ([0, -(1 << 40), 5], None),
    "wrapping": ([0, 2**63 - 1, -2, 5], None),
    "no rows": ([0], None),
    "a row past the values": ([0, 3, 5], [1, 3]),
    "a negative start": ([0, -1, 5], [1, 1]),
    "a negative length": ([0, 3, 5], [1, -1]),
    "a wrapping end": ([0, 3, 5], [1, 2**63 - 1]),
}


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("fault", BROKEN)
def test_broken_offsets_raise_the_hosts_error_even_in_a_row_not_picked(device, fault):
    t = jagged(torch.zeros(5, device=device), *BROKEN[fault])
    for call in (lambda: ragged.select(t, slice(1)), lambda: ragged.split(t, 1), lambda: ragged.to_padded(t)):
        with sanitized(), pytest.raises(ContractError) as caught:
            call()
        assert (vars(caught.value), str(caught.value)) == on_the_host(lambda: outcome(call))  # noqa: B023


def test_bad_arguments_raise_the_hosts_error(device):
    def on_device(*numbers, dtype=None):
        return torch.tensor(numbers, dtype=dtype, device=device)

    t, x = jagged(torch.zeros(5, device=device), [0, 2, 5]), torch.zeros(1, 2, device=device)
    huge = jagged(torch.zeros(1, device=device).expand(2**30), [0, 2**30], dtype=torch.int32)
    overlapping = jagged(huge.values(), [0, 0, 0], [2**30] * 2, dtype=torch.int32)
    endless = jagged(torch.zeros(2**62, 0, device=device), [0, 2**62])
    for operation, *arguments in [
        *((ragged.select, t, on_device(0, index)) for index in (2, -3, 1 << 40, -(2**63), 0.0)),
        (ragged.select, t, on_device(2**64 - 1, dtype=torch.uint64)),
        (ragged.select, t, on_device(1, 0, dtype=torch.uint8)),
        *((ragged.select, t, picks) for picks in (on_device(True), on_device([0]), on_device(0)[0])),
        *((ragged.select, t, picks) for picks in ([2], slice(0, 1, 0), slice("a"), None)),
        (ragged.select, huge, [0, 0]),
        (ragged.select, overlapping, []),
        (ragged.select, endless, [0] * 4),
        *((ragged.split, t, on_device(*sizes)) for sizes in ([1], [3, -1], [-1, 3], [1, 2], [1.0, 1.0], [])),
        (ragged.split, t, on_device(2**63 - 1, 2**63 - 1, 4)),
        *((ragged.split, t, parts) for parts in (0, [1], 1.5)),
        *((lambda t, n: ragged.to_padded(t, length=n), t, length) for length in (2, -1, 3.0)),
        (lambda t: ragged.to_padded(t, side="top"), t),
        (ragged.to_padded, t, 1j),
        *(
            (lambda mask: ragged.from_padded(x, mask, dim=1), on_device([1.0, entry]))
            for entry in (0.5, -1, torch.nan, -torch.inf, 1e-45)
        ),
    ]:
        with sanitized(), pytest.raises(ContractError) as caught:
            operation(*arguments)
        expected = on_the_host(lambda: outcome(lambda: operation(*arguments)))  # noqa: B023
        assert (vars(caught.value), str(caught.value)) == expected


def gradient_cases(device):
    mask = torch.tensor([[1, 0, 1], [0, 1, 1]], device=device)
    return [
        lambda x: ragged.select(jagged(x, [0, 2, 6], dim=2), [1, 0, 1]).values(),
        lambda x: ragged.split(jagged(x, [1, 0, 6], [3, 2], dim=2), 2)[0].values(),
        lambda x: ragged.to_padded(jagged(x, [0, 2, 6], dim=2), 3, side="left"),
        lambda x: ragged.to_padded(jagged(x, [1, 0, 6], [3, 2], dim=2)),
        lambda x: ragged.from_padded(x.view(2, 2, 3), mask, dim=2).values(),
    ]


def test_gradients_are_the_hosts(device):
    def gradients(case):
        return torch.autograd.grad(case(x).pow(3).sum(), x)[0].tolist()

    x = torch.arange(12.0, device=device).view(2, 6).requires_grad_()
    for case in gradient_cases(device):
        assert gradients(case) == on_the_host(lambda: gradients(case))  # noqa: B023
        assert not torch.autograd.grad(case(x).sgn().sum(), x)[0].any()


def test_a_write_to_the_offsets_or_indices_does_not_reach_the_backward_pass(device):
    x, order = torch.ones(3, device=device, requires_grad=True), torch.tensor([1], device=device)
    t = jagged(x, [0, 1, 3])
    out = ragged.select(t, order)
    loss = out.values().sum()
    order.zero_()
    t.offsets().data[1] = 2
    loss.backward()
    assert x.grad.tolist() == [0, 1, 1]


def test_what_is_more_than_its_bytes_is_left_to_torch(device):
    x, mask = torch.ones(1, 2, device=device), torch.tensor([[0, 1]], device=device)
    with triton_launches() as launches:
        ragged.from_padded(x.as_subclass(type("Tagged", (torch.Tensor,), {})), mask, dim=1)
    assert not launches


def test_inference_mode(device):
    rows = [noise(length, device=device) for length in (2, 3)]
    with torch.inference_mode():
        t = ragged.pack(rows, dim=1)
        inside = ragged.select(t, [1, 0])
    assert not inside.offsets().is_inference()
    assert_rows(ragged.select(inside, [1, 0]), rows, 1)


@pytest.mark.parametrize("holes", [False, True])
def test_nothing_that_crosses_to_or_from_the_host_grows_with_the_rows(holes):
    device = torch.device("cuda")

    def costs(rows):
        offsets = torch.arange(rows + 1, device=device)
        values = torch.zeros(rows, 0, device=device)  # no bytes to copy, which the interpreter is slow at
        lengths = offsets.diff() if holes else None
        t = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
        order, sizes = offsets[:-1].flip(0), torch.tensor([1, rows - 1], device=device)
        flags, x, mask = order % 2 == 0, values.view(rows // 8, 8, 0), (order % 2).view(-1, 8)
        for call in (
            lambda: ragged.select(t, order),
            lambda: ragged.select(t, flags),
            lambda: ragged.select(t, slice(None, None, 2)),
            lambda: ragged.split(t, 2),
            lambda: ragged.split(t, [1, rows - 1]),
            lambda: ragged.split(t, sizes),
            lambda: ragged.to_padded(t),
            lambda: ragged.from_padded(x, mask, dim=1),
        ):
            traffic.of(call)
            yield len(traffic.waits), sum(traffic.uploads + traffic.downloads)

    with counted_traffic() as traffic:
        few = list(costs(8))
        assert few == list(costs(64))
    assert all(waits == 1 and crossed > 0 for waits, crossed in few)

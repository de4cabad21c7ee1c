"""Every backend against the definition of the hash, worked out with Python's integers."""

import itertools

import numpy as np
import pytest
import torch
from accesses import sanitized

from batchpact.triton_kernels.hashes import Runs, hash_rows

DTYPES = (torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128)


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def defined_hash(row, axis=0):
    """The axes of the row before `axis` count its lines."""
    if not row.numel():
        return 0
    flat = torch.empty(row.numel(), dtype=row.dtype)
    flat.view(row.shape).copy_(row)
    lines = [line.tobytes() for line in flat.view(torch.uint8).view(row.shape[:axis].numel(), -1).numpy()]
    total = len(lines[0]) * 0xBB67AE8584CAA73B
    for number, line in enumerate(lines):
        for index, start in enumerate(range(0, len(line), 8), start=1):
            word = int.from_bytes(line[start : start + 8], "little")
            total += mix(word + index * 0x9E3779B97F4A7C15 + number * 0x6A09E667F3BCC909)
    return total % 2**64


def numbers(shape, dtype, device, low=0):
    return torch.randint(low, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)


def hashes(runs):
    return hash_rows([runs])[0].tolist()


def test_dense_rows_of_any_dtype_width_and_stride(device):
    tensors = [numbers((3, 37), dtype, device) for dtype in DTYPES]
    tensors += [
        numbers(shape, torch.uint8, device)
        for shape in [(600,), (2, 8), (9, 300), (2, 17001), (0, 3), (2, 0)]
    ]
    cube = numbers((4, 5, 6), torch.int16, device)
    tensors += [cube[1:, 1:4], cube[:, :, 1:], cube[::2], cube.transpose(0, 2), cube[:1].expand(3, 5, 6)]
    tensors += [cube[:, 1, 1], cube.float().requires_grad_(), (cube * 1j).conj(), (cube * 1j).conj().imag]
    for tensor, found in zip(tensors, hash_rows(list(map(Runs.dense, tensors))), strict=True):
        assert found.tolist() == [defined_hash(row) for row in tensor.detach()], (tensor.dtype, tensor.shape)


@pytest.mark.parametrize(
    ("shape", "dim"), [((1500,), 0), ((1500, 3), 0), ((3, 1500), 1), ((2, 2, 1500, 2), 2)]
)
def test_packed_rows_start_at_any_byte(device, shape, dim):
    offsets = np.array([0, 1, 1, 4, 13, 21, 38, 1499, 1500])
    values = numbers(shape, torch.uint8, device)
    rows = [values.narrow(dim, start, stop - start) for start, stop in itertools.pairwise(offsets.tolist())]
    assert hashes(Runs.packed(values, offsets, dim)) == [defined_hash(row, dim) for row in rows]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("dtype", "padding", "written"),
    [
        (torch.int64, -100, -100),
        (torch.bool, False, False),
        (torch.int16, 256, 256),
        (torch.uint32, 7000, 7000),
        (torch.float32, 0.0, -0.0),
        (torch.bfloat16, -0.0, 0.0),
        (torch.float8_e5m2, 0.0, -0.0),
        (torch.float16, float("nan"), -float("nan")),
        (torch.complex64, 0, 0),
    ],
)
def test_padding_is_left_out_but_the_same_value_inside_a_row_is_not(device, side, dtype, padding, written):
    lengths, rows = [0, 1, 5, 19], []
    tensor = torch.full((4, 2, 19, 3), written).to(dtype)
    for row, length in zip(tensor, lengths, strict=True):
        rows.append(row[:, :length] if side == "right" else row[:, 19 - length :])
        # One entry of one line is enough to keep a position.
        rows[-1][1, ::2, 1] = numbers(((length + 1) // 2,), dtype, "cpu", low=1)
    runs = Runs.dense(tensor.to(device), 2, torch.tensor(padding).to(dtype), side)
    assert hashes(runs) == [defined_hash(row, 1) for row in rows]


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.triton)], indirect=True)
def test_no_load_reaches_past_a_tensor_that_ends_inside_a_word(device):
    for width in (33, 39, 40, 43):
        tensor = numbers((3, width), torch.uint8, device, low=1)
        with sanitized():
            found = hashes(Runs.dense(tensor))
        assert found == [defined_hash(row) for row in tensor]


def test_offsets_cannot_reach_outside_the_values():
    with pytest.raises(IndexError, match="outside the 4 entries"):
        Runs.packed(torch.ones(4), np.array([0, 5]))


def test_a_tensor_whose_memory_was_freed_is_refused():
    for tensor in (torch.ones(4, 5), torch.ones(5, 4).T, torch.nn.Parameter(torch.ones(4, 5))):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage freed"):
            Runs.dense(tensor)
        with pytest.raises(ValueError, match="storage freed"):
            Runs.packed(tensor, np.array([0, 4]))


def test_threads_and_steps_change_no_bit(monkeypatch):
    tensor = numbers((37, 1 << 16), torch.int64, "cpu")
    monkeypatch.setenv("BATCHPACT_BACKEND", "torch")
    expected = hashes(Runs.dense(tensor))
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert hashes(Runs.dense(tensor)) == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
def test_rows_that_hardly_differ_collide_as_rarely_as_random_numbers(monkeypatch, dtype):
    """All 2**18 masks of 18 entries. No whole hashes are equal, and each half collides about 8 times."""
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    masks = (torch.arange(1 << 18)[:, None] >> torch.arange(18) & 1).to(dtype)
    [found] = hash_rows([Runs.dense(masks)])
    assert np.diff(np.sort(found)).all()
    for half in found.view(np.uint32).reshape(-1, 2).T:
        assert np.count_nonzero(np.diff(np.sort(half)) == 0) <= 20

import math

import numpy as np
import pytest
import torch
from rollouts import plain, refused
from torch import ones, tensor

from batchpact.contracts import ContractError, Reduced, collate, concat, split

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")


def reduced(how, values):
    return concat([{"x": ones(1), "t": value} for value in values], fields={"t": Reduced(how)})["t"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([tensor(1.0).bfloat16()] * 512, tensor(512.0).bfloat16()),
        ([tensor(2.0**24), tensor(1.0), tensor(1.0)], tensor(2.0**24 + 2)),
        ([np.float16([2048]), np.float16([1]), np.float16([1])], np.float16([2050])),
        ([np.float16(2048), 1, 1.0], np.float16(2050)),
        ([tensor(n, dtype=torch.int8) for n in (100, 100, -100)], tensor(100, dtype=torch.int8)),
        ([tensor(2**62), tensor(2**62 - 1)], tensor(2**63 - 1)),
        ([np.uint64([2**63]), np.uint64([2**63 - 1])], np.uint64([2**64 - 1])),
        ([tensor(7, dtype=torch.uint16)] * 2, tensor(14, dtype=torch.uint16)),
        ([tensor(math.inf).half()] * 2, tensor(math.inf).half()),
        ([tensor(1j)] * 2, tensor(2j)),
        ([np.ma.array([1, 2], mask=[0, 1])] * 2, np.ma.array([2, 4], mask=[0, 1])),
        ([2**70, 1], 2**70 + 1),
    ],
)
def test_a_sum_is_rounded_once_and_keeps_its_dtype(values, expected):
    total = reduced("sum", values)
    assert (type(total), plain(total)) == (type(expected), plain(expected))


@pytest.mark.parametrize(
    "value",
    [
        tensor(2**30, dtype=torch.int32),
        tensor([0, 2**62]),
        tensor(-(2**62) - 1),
        tensor(200, dtype=torch.uint8),
        tensor(40_000.0).half(),
        tensor(256.0).to(torch.float8_e4m3fn),
        np.int32([2**30]),
        np.int32(2**30),
        np.uint64([2**63]),
        np.float16(40_000),
    ],
)
def test_a_sum_that_does_not_fit_raises(value):
    with refused("does not fit", "t"):
        reduced("sum", [value, value])


def test_collate_adds_as_concat_does():
    assert collate([{"t": tensor(1.0).bfloat16()}] * 512, fields={"t": Reduced("sum")})["t"] == 512


@pytest.mark.parametrize(("how", "gradient"), [("sum", 1), ("mean", 0.5)])
def test_gradients_flow_through_the_wide_dtype(how, gradient):
    leaf = ones((), dtype=torch.bfloat16, requires_grad=True)
    reduced(how, [ones((), dtype=torch.bfloat16), leaf]).backward()
    assert leaf.grad == gradient


@pytest.mark.parametrize(("how", "expected"), [("sum", 4), ("mean", 2), ("min", 1), ("max", 3)])
def test_float8_reduces_and_splits(how, expected):
    result = reduced(how, [tensor(n).to(torch.float8_e4m3fn) for n in (1.0, 3.0)])
    assert (result.dtype, result.item()) == (torch.float8_e4m3fn, expected)
    assert split({"x": ones(2), "t": result}, 2, fields={"t": Reduced(how)})[0]["t"].item() == expected


@pytest.mark.parametrize("how", ["sum", "mean", "min"])
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
)
def test_an_unusual_layout_reduces_or_is_named(how, convert):
    values = [convert(torch.eye(2)), convert(torch.eye(2))]
    try:
        result = reduced(how, values)
        parts = split({"x": ones(2), "t": result}, 2, fields={"t": Reduced(how)})
    except ContractError as error:
        assert error.path == "t"
    else:
        assert parts[0]["t"].to_dense().equal(torch.eye(2) * (2 if how == "sum" else 1))

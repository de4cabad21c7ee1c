"""Odd inputs get the right result or a ContractError, and never torch's or NumPy's own error."""

import contextlib
import dataclasses
from typing import Annotated

import pytest
import torch
from jaxtyping import Float, Int
from rollouts import refused
from torch import Tensor

from batchpact.contracts import (
    Close,
    Finite,
    Groups,
    Offsets,
    Rows,
    check,
    check_shards,
    concat,
    repeat,
    split,
)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")])
@pytest.mark.parametrize(
    "hint", [Tensor, Float[Tensor, "b t"], Annotated[Float[Tensor, "b t"], Finite()] | Int[Tensor, " b"]]
)
def test_a_strided_nested_tensor_is_refused(hint, mode):
    shard = {"x": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])}
    with mode, refused("strided", "x", 0):
        check_shards([shard, shard], fields={"x": hint})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_check_counts_a_strided_nested_tensor_s_rows_in_a_class_that_may_be_one_sample():
    cls = dataclasses.make_dataclass("Item", [("x", Tensor), ("texts", list[str]), ("step", int)])
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    check(cls(nested, ["a", "b"], 1))
    with refused("x has 2, texts has 1", "x"):
        check(cls(nested, ["a"], 1))


def test_sparse_offsets_are_refused():
    with refused("sparse", "cuts", 0):
        concat([{"cuts": torch.tensor([0, 2]).to_sparse()}], fields={"cuts": Offsets()})


def test_a_shard_of_no_rows_may_be_sparse():
    assert concat([{"x": torch.ones(0).to_sparse()}, {"x": torch.ones(1)}])["x"].tolist() == [1]


def test_an_empty_list_has_no_axis_for_rows():
    with refused("cannot line", "x", 0):
        concat([{"x": torch.ones(2, 3), "y": []}], fields={"x": Close("y", atol=1), "y": Rows(dim=1)})


def test_a_batch_of_no_rows_is_split_between_groups():
    batch, fields = {"uid": torch.arange(0), "id": torch.arange(0)}, {"uid": Groups(), "id": Groups(2)}
    assert [part["uid"].tolist() for part in split(batch, 2, fields=fields)] == [[], []]


@pytest.mark.parametrize(("interleave", "rows"), [(None, [0, 1, 0, 1]), (2, [0, 0, 1, 1])])
def test_interleave_goes_by_its_truth(interleave, rows):
    assert repeat(torch.arange(2), 2, interleave=interleave).tolist() == rows

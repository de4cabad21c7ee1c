"""What a schema and a Fill make of the rows' values."""

import dataclasses
import itertools
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import BFloat16, Bool, Float, Float16, Float64, Int, Int32, Shaped, UInt8
from numpy.typing import NDArray
from rollouts import plain, refused
from tensordict import NonTensorData, TensorDict, tensorclass
from torch import Tensor, ones, tensor

from batchpact.contracts import Fill, Packed, Padded, Ragged, RowIds, collate, ragged


def objects(*cells):
    return np.fromiter(cells, dtype=object)


def column(hint, cells):
    """`...` stands for a row that lacks the field."""
    schema = TypedDict("Batch", {"mask": Int[Tensor, "b t"], "x": hint})  # noqa: UP013
    rows = [{"mask": [1, 1, 1]} | ({} if cell is ... else {"x": cell}) for cell in cells]
    return collate(rows, schema=schema)["x"]


@pytest.mark.parametrize(
    ("hint", "cells", "expected"),
    [
        (Float64[Tensor, " b"], [1e-50, 0.1, 2**53], tensor([1e-50, 0.1, 2**53], dtype=torch.float64)),
        (Float[np.ndarray, " b"], [1e-50, 0.1], np.array([1e-50, 0.1])),
        (Float[Tensor, " b"], [np.float64(1), 1e-50], tensor([1, 1e-50], dtype=torch.float64)),
        (Float[Tensor, " b"], [tensor(1.0).double(), 0.1], tensor([1, 0.1], dtype=torch.float64)),
        (BFloat16[Tensor, " b"], [0.5, 1e-50], tensor([0.5, 0]).bfloat16()),
        (Int32[Tensor, "b 2"], [[1, 2], [3, 2**31 - 1]], tensor([[1, 2], [3, 2**31 - 1]]).int()),
        (Int32[np.ndarray, " b"], [1, 2], np.int32([1, 2])),
        (Bool[Tensor, "b 2"], [[1, 0]], tensor([[True, False]])),
        (Annotated[Int32[Tensor, "b n"], Padded(1, -1)], [[1], []], tensor([[1], [-1]]).int()),
        (Tensor, [1, 0.5], tensor([1, 0.5])),
        (np.ndarray, [1, 0.1], np.array([1, 0.1])),
        (np.ndarray, [1, None], objects(1, None)),
        (np.ndarray, [[1], [2]], objects([1], [2])),
        (np.ndarray, [{"a": 1}, {"b": 2}], objects({"a": 1}, {"b": 2})),
        (Shaped[np.ndarray, " b"], ["a", "bc"], objects("a", "bc")),
        (NDArray[np.object_], [1, 2], objects(1, 2)),
        (NDArray[np.float32], [1, 2], np.float32([1, 2])),
        (NDArray[np.str_], ["a", "bc"], np.array(["a", "bc"])),
        (Annotated[np.ndarray, RowIds()], ["a", "b"], objects("a", "b")),
    ],
)
def test_the_declared_array_is_built_directly(hint, cells, expected):
    assert plain(column(hint, cells)) == plain(expected)


@pytest.mark.parametrize(
    ("hint", "value"),
    [(Float, 1e-50), (Float, 1e50), (Float16, 70_000), (Int32, 2**31), (UInt8, -1), (Int, 0.5), (Bool, 2)],
)
def test_a_number_that_would_change_names_its_row(hint, value):
    with refused("is not a value of", "x", 1):
        column(hint[Tensor, "b 2"], [[1, 1], [value, 1], [1, 1]])


@pytest.mark.parametrize(
    ("hint", "cell", "expected"),
    [
        (Annotated[Float[Tensor, " b"], Fill(0)], 1, tensor([0.0])),
        (Annotated[Float64[Tensor, "b 2"], Fill(0.1)], [1, 2], tensor([[0.1, 0.1]], dtype=torch.float64)),
        (Annotated[Int[Tensor, "b t"], Fill(-1)], tensor([1, 2, 3]), tensor([[-1, -1, -1]])),
        (Annotated[Int[Tensor, "b t"], Padded(1), Fill(-1)], [1, 2, 3], tensor([[-1, -1, -1]])),
        (Annotated[Tensor, Fill(0.5)], 1, tensor([0.5])),
        (Annotated[np.ndarray, Fill(0.1)], 1, np.array([0.1])),
        (Annotated[np.ndarray, Fill(None)], 1, objects(None)),
        (Annotated[object, Fill(tensor(0.5))], 1, tensor([0.5])),
        (Annotated[object, Fill({})], {"a": 1}, [{}]),
    ],
)
def test_a_fill_is_the_same_whether_or_not_another_row_has_the_field(hint, cell, expected):
    for others in ([], [...], [None], [cell]):
        assert plain(column(hint, [..., *others])[:1]) == plain(expected)


def test_a_ragged_or_nested_field_that_no_row_has():
    hint = Annotated[Float[Tensor, "b 4 n"], Ragged(2), Fill(None)]
    assert plain(column(hint, [..., ...])) == plain(ragged.pack([ones(4, 0)] * 2, dim=2))

    class Scores(TypedDict):
        format: Float[Tensor, " b"]

    for other in (..., {"format": 0}):
        assert plain(column(Annotated[Scores, Fill(0)], [..., other])) == plain({"format": torch.zeros(2)})


def test_a_padded_fill_does_not_depend_on_the_order_of_the_rows():
    for others in itertools.permutations([{"x": [1]}, {"x": [1, 2]}]):
        assert collate([{}, *others], fields={"x": [Padded(1, -1), Fill(0)]})["x"][0].tolist() == [0, 0]


@dataclasses.dataclass
class Sample:
    tokens: Annotated[Int[Tensor, " n"], Padded(1, -1)]
    text: str


class SampleTuple(NamedTuple):
    tokens: Annotated[Tensor, Padded(1, -1)]
    text: str


@pytest.mark.parametrize("cls", [Sample, SampleTuple])
def test_rows_may_be_records_with_markers_of_their_own(cls):
    rows = [cls(tensor([1]), "a"), cls(tensor([2, 3]), "b")]
    assert plain(collate(rows)) == plain({"tokens": tensor([[1, -1], [2, 3]]), "text": ["a", "b"]})
    assert collate(rows, fields={"tok*": Ragged(1)})["tokens"].is_nested


@pytest.mark.tensordict
def test_rows_of_tensordict_are_unwrapped():
    @tensorclass
    class Row:
        x: Tensor
        text: str

    for make in (
        lambda text: TensorDict({"x": ones(2), "text": text}),
        lambda text: {"x": ones(2), "text": NonTensorData(text)},
        lambda text: Row(ones(2), text),
    ):
        assert plain(collate([make("a"), make("b")])) == plain({"x": ones(2, 2), "text": ["a", "b"]})


def test_verl_takes_the_columns():
    from verl import DataProto

    class Prompts(TypedDict):
        input_ids: Tensor
        raw_prompt: np.ndarray
        extra_info: np.ndarray

    rows = [{"input_ids": [n, n], "raw_prompt": [{"content": "hi"}], "extra_info": {"n": n}} for n in (1, 2)]
    batch = DataProto.from_single_dict(collate(rows, schema=Prompts))
    assert batch.batch["input_ids"].tolist() == [[1, 1], [2, 2]]
    assert batch[1].non_tensor_batch == {"raw_prompt": [{"content": "hi"}], "extra_info": {"n": 2}}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("fields", [{}, {"x": Ragged(1)}, {"x": Padded(1)}, {"x": Packed("cuts")}])
def test_a_tensor_that_is_not_dense_is_named(fields):
    dense = torch.eye(2)
    nested = [torch.nested.nested_tensor(list(dense), layout=each) for each in (torch.strided, torch.jagged)]
    for cell in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_mkldnn(), *nested):
        with refused("dense|jagged", "x", 1):
            collate([{"x": dense}, {"x": cell}], fields=fields)


def test_a_filled_field_has_its_rows_on_the_annotated_axis():
    hint = Annotated[Int[Tensor, "4 b t"], Fill(0)]
    for other in (..., torch.zeros(4, 3, dtype=torch.int64)):
        assert plain(column(hint, [..., other])) == plain(torch.zeros(4, 2, 3, dtype=torch.int64))


def test_an_annotation_in_fields_builds_and_fills_as_a_schema_does():
    fields = {"x": Annotated[Float64[Tensor, " b"], Fill(1e-50)]}
    for row in ({}, {"x": 1e-50}):
        assert collate([row], fields=fields)["x"].tolist() == [1e-50]


def column_of(cells, declaration):
    return collate([{"x": cell} for cell in cells], fields={"x": declaration})["x"]


def test_gradients_flow_through_lists_of_scalar_tensors():
    weight = tensor(1.0, requires_grad=True)
    padded = column_of([[weight, weight * 2], [weight * 3], [0.5]], Padded(1))
    padded.sum().backward()
    assert (padded.tolist(), padded.dtype, weight.grad) == ([[1, 2], [3, 0], [0.5, 0]], torch.float32, 6)


@pytest.mark.parametrize(
    ("cells", "hint"),
    [
        ([np.uint64(5), 1], Tensor),
        ([np.uint32(5), 1, 2.0], np.ndarray),
        ([np.uint64(5)], np.ndarray),
        ([np.uint32(5), 1], np.ndarray),
        ([np.uint32(5), 1], Tensor),
        ([2**63 + 1, 1], NDArray[np.uint64]),
    ],
)
def test_numbers_of_mixed_or_unsigned_types_keep_their_values(cells, hint):
    schema = TypedDict("Batch", {"x": hint})  # noqa: UP013
    assert collate([{"x": cell} for cell in cells], schema=schema)["x"].tolist() == list(map(int, cells))


def test_a_large_integer_is_not_rounded_by_a_float_beside_it():
    with refused("would round it", "x", 0):
        column_of([[2**53 + 1, 1.0]], Int[Tensor, "b n"])


def test_an_empty_list_is_a_row_of_no_boxes():
    cells = [[], [[1.0, 2.0]]]
    assert column_of(cells, Padded(1)).tolist() == [[[0, 0]], [[1, 2]]]
    assert [row.tolist() for row in column_of(cells, Ragged(1)).unbind()] == cells


def test_the_path_of_a_repeated_id_has_its_row():
    with refused("repeats", "x[2]", 2):
        column_of("aba", RowIds())


@pytest.mark.parametrize(
    ("cells", "hint", "row"),
    [
        ([1, 2**63 + 1], Int[Tensor, " b"], 1),
        ([2**63 + 1, 1], np.ndarray, 0),
        ([np.float16(5), 2049], np.ndarray, 1),
    ],
)
def test_an_integer_that_would_wrap_or_round_is_refused(cells, hint, row):
    with refused("is not a value of", "x", row):
        collate([{"x": cell} for cell in cells], schema=TypedDict("Batch", {"x": hint}))


@pytest.mark.parametrize(
    ("cell", "hint"),
    [([tensor(1.0), 2**24 + 1], Int), ([tensor(1.0).half(), 70000], Float64), ([ones(1), ones(1)], Float)],
)
def test_a_tensor_in_a_list_does_not_change_the_numbers_beside_it(cell, hint):
    assert column_of([cell], hint[Tensor, "b n"]).tolist() == [list(map(int, cell))]


def test_a_fill_does_not_widen_numpys_floats():
    schema = TypedDict("Batch", {"x": Annotated[np.ndarray, Fill(0)]})  # noqa: UP013
    assert collate([{"x": np.float32(1)}, {}], schema=schema)["x"].dtype == np.float32

import functools
import itertools
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int32
from rollouts import plain, refused
from torch import Tensor, ones, tensor

from batchpact.contracts import (
    ContractError,
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Shared,
    check,
    collate,
    ragged,
)


def test_arrays_stack_mappings_recurse_and_the_rest_become_lists():
    rows = [
        {
            "x": ones(2) * n,
            "a": np.full(2, n),
            "n": n,
            "words": ["w"] * n,
            "info": {"t": tensor(n)},
            "none": None,
        }
        for n in (1, 2)
    ]
    expected = {
        "x": tensor([[1.0, 1.0], [2.0, 2.0]]),
        "a": np.array([[1, 1], [2, 2]]),
        "n": [1, 2],
        "words": [["w"], ["w", "w"]],
        "info": {"t": tensor([1, 2])},
        "none": [None, None],
    }
    assert plain(collate(rows)) == plain(expected)


class Sample(TypedDict):
    uid: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]
    positions: Annotated[Tensor, Ragged(2)]
    labels: Annotated[Tensor, Padded(1, -100)]
    flat: Annotated[Tensor, Packed("cuts")]
    cuts: Annotated[Int32[Tensor, " b+1"], Offsets()]
    masks: list[Tensor]
    image: Annotated[list, Fill(None)]
    model: Annotated[str, Shared()]
    seconds: Annotated[float, Reduced("sum")]


def sample(n):
    tokens = torch.arange(n)
    arrays = {"positions": tokens.expand(4, n), "labels": tokens.tolist(), "flat": tokens, "masks": tokens}
    return {"uid": f"u{n}", "reward": n / 2, **arrays, "model": "m", "seconds": 1.5}


def test_every_marker():
    expected = {
        "uid": ["u2", "u1"],
        "reward": tensor([1.0, 0.5]),
        "positions": ragged.pack([torch.arange(n).expand(4, n) for n in (2, 1)], dim=2),
        "labels": tensor([[0, 1], [0, -100]]),
        "flat": tensor([0, 1, 0]),
        "cuts": tensor([0, 2, 3], dtype=torch.int32),
        "masks": [tensor([0, 1]), tensor([0])],
        "image": [None, None],
        "model": "m",
        "seconds": 3.0,
    }
    assert plain(check(collate([sample(2), sample(1)], schema=Sample), Sample)) == plain(expected)


def test_row_order_never_changes_the_keys():
    rows = [{"a": 1, "image": ones(2)}, {"video": "v", "a": 2}, {"a": 3, "w": tensor(1.0)}]
    fields = {"image": Fill(None), "video": Fill(None), "w": Fill(0.0)}
    batches = [collate(order, fields=fields) for order in itertools.permutations(rows)]
    assert {tuple(batch) for batch in batches} == {("a", "image", "video", "w")}
    expected = {
        "a": [1, 2, 3],
        "image": [ones(2), None, None],
        "video": [None, "v", None],
        "w": tensor([0.0, 0, 1]),
    }
    assert plain(batches[0]) == plain(expected)


@pytest.mark.parametrize(
    ("first", "second", "match", "path"),
    [
        ({"x": ones(2)}, {"x": ones(3)}, r"Ragged\(dim\)", "x"),
        ({"x": ones(2)}, {"x": ones(2).long()}, "dtype", "x"),
        ({"x": ones(2)}, {"x": [1.0, 1.0]}, "list", "x"),
        ({"x": ones(2)}, {"x": None}, "Fill", "x"),
        ({"x": "a"}, {}, "Fill", "x"),
        ({"x": {"y": 1}}, {"x": {}}, "Fill", "x.y"),
        ({"x": {"y": 1}}, {"x": None}, "Fill", "x"),
        ({"x": 1}, [1], "not a mapping", ""),
    ],
)
def test_rows_that_disagree_are_named(first, second, match, path):
    with refused(match, path, 1):
        collate([first, second])


def test_rows_keeps_mappings_as_cells():
    rows = [{"extra": {"a": 1}}, {"extra": {"b": 2}}]
    assert collate(rows, fields={"extra": Rows()}) == {"extra": [{"a": 1}, {"b": 2}]}


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_as_the_collate_fn_of_worker_processes(start_method):
    fields = {"tokens": Ragged(2), "uid": RowIds()}
    rows = [{"uid": f"u{i}", "tokens": torch.arange(4 * n).reshape(4, n)} for i, n in enumerate((3, 3, 1, 2))]
    loader = torch.utils.data.DataLoader(
        [*rows, rows[0], rows[0]],
        batch_size=2,
        num_workers=1,
        collate_fn=functools.partial(collate, fields=fields),
        multiprocessing_context=start_method,
    )
    batches = iter(loader)
    for pair in (rows[:2], rows[2:]):
        assert plain(check(next(batches), fields=fields)["tokens"]) == plain(
            ragged.pack([r["tokens"] for r in pair], dim=2)
        )
    with pytest.raises(ContractError, match="'u0' repeats"):
        next(batches)


def test_python_numbers_in_one_column_get_one_dtype():
    class Scored(TypedDict):
        reward: Float[Tensor, " b"]
        tokens: Annotated[Tensor, Ragged(1)]

    for rewards in ([1, 0.5], [1, 0]):
        rows = [
            {"reward": reward, "tokens": tokens} for reward, tokens in zip(rewards, ([], [1, 2]), strict=True)
        ]
        batch = collate(rows, schema=Scored)
        assert (batch["reward"].dtype, batch["tokens"].dtype) == (torch.float32, torch.int64)
        assert batch["reward"].tolist() == rewards


def test_a_fill_in_fields_makes_a_field_of_the_schema_optional():
    class Scored(TypedDict):
        reward: Float[Tensor, " b"]
        bonus: Float[Tensor, " b"]

    batch = collate([{"reward": 1.0}], schema=Scored, fields={"bonus": Fill(0.5)})
    assert batch["bonus"].tolist() == [0.5]

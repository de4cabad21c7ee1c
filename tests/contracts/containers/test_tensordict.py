import pickle
from typing import Annotated, TypedDict

import pytest
import torch
from jaxtyping import Float
from rollouts import refused
from tensordict import NonTensorData, NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack, tensorclass
from torch import Tensor, ones, tensor

from batchpact.contracts import (
    ContractError,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Schema,
    check,
    check_shards,
    checked,
    concat,
    describe,
    ragged,
    select,
    split,
)

pytestmark = pytest.mark.tensordict


def stack(cells):
    return NonTensorStack(*map(NonTensorData, cells))


def batch(rows, **changes):
    entries = {
        "x": tensor(rows).float(),
        "positions": ragged.pack([torch.full((4, 2 + row), row) for row in rows], dim=2),
        "uid": stack([f"u{row}" for row in rows]),
        "cells": stack([[row, row] for row in rows]),
        "config": NonTensorData({"stops": [1, 2]}),
        "inner": TensorDict({"y": tensor(rows)[:, None].expand(-1, 3)}, [len(rows), 3]),
    }
    return TensorDict(entries | changes, [len(rows)])


def contents(td):
    return {
        "sizes": (td.batch_size, td["inner"].batch_size),
        "kinds": [type(td.get(key)) for key in sorted(td.keys())],
        "tensors": (
            td["x"].tolist(),
            td["inner", "y"].tolist(),
            [row.tolist() for row in td["positions"].unbind()],
        ),
        "others": (td.get("uid").tolist(), td.get("cells").tolist(), td["config"]),
    }


def test_tensors_non_tensor_data_and_nested_tensordicts():
    shards = [batch([0, 1]).lock_(), batch([2])]
    check_shards(map(describe, shards))
    merged = concat(shards)
    assert contents(merged) == contents(batch([0, 1, 2]))
    assert contents(select(merged, [2, 0])) == contents(batch([2, 0]))
    assert contents(concat(pickle.loads(pickle.dumps(split(merged, 5))))) == contents(merged)
    merged["more"] = ones(3)


def test_a_zero_row_result_keeps_its_keys():
    empty = select(batch([0, 1]), [])
    assert (empty.batch_size, set(empty.keys())) == ((0,), set(batch([0]).keys()))
    assert (empty["x"].dtype, empty.get("uid").tolist(), empty["config"]) == (
        torch.float32,
        [],
        {"stops": [1, 2]},
    )


@pytest.mark.parametrize(
    ("changes", "match", "path"),
    [
        ({"config": NonTensorData({"stops": [1, 3]})}, "2 != 3", "config.stops[1]"),
        ({"x": tensor([1])}, "dtype", "x"),
        ({"x": NonTensorData(None)}, "absent", "x"),
        ({"uid": NonTensorData("u1")}, r"per-row in one shard and shared in another(?s:.*)Rows\(\)", "uid"),
    ],
)
def test_faults(changes, match, path):
    with refused(match, path, 1):
        concat([batch([0]), batch([1], **changes)])


def test_markers_reach_non_tensor_data():
    shards = [
        batch([0], t=NonTensorData({"gen": 1})),
        batch([1, 2], t=NonTensorData({"gen": 5}), uid=NonTensorData("v")),
    ]
    merged = concat(shards, fields={"uid": Rows(), "t.*": Reduced("max")})
    assert (merged.get("uid").tolist(), merged["t"]) == (["u0", "v", "v"], {"gen": 5})


def test_device_names_and_further_batch_axes():
    shards = [TensorDict({"x": ones(1, n, 2)}, [1, n], device="cpu", names=["row", "step"]) for n in (2, 3)]
    merged = concat(shards, fields={"x": Padded(1)})
    assert (merged.batch_size, merged.names, merged.device) == ((2, 3), ["row", "step"], torch.device("cpu"))


def test_without_a_batch_size_and_stacked_lazily():
    assert concat([TensorDict({"x": ones(2)}, [])] * 2)["x"].shape == (4,)
    lazy = lazy_stack([TensorDict({"x": tensor(n)}, []) for n in range(3)])
    assert select(lazy, [2, 0])["x"].tolist() == [2, 0]
    assert concat([lazy, select(lazy, [1])])["x"].tolist() == [0, 1, 2, 1]


@tensorclass
class Step:
    x: Float[Tensor, "b 2"]
    tokens: Annotated[Tensor, Padded(1, -1)]
    name: str
    extra: Tensor | None = None


def step(rows, width, name="train", **fields):
    return Step(
        **{"x": ones(rows, 2), "tokens": ones(rows, width), "name": name, **fields}, batch_size=[rows]
    )


def test_tensorclass():
    merged = check(concat([step(1, 1), step(2, 2)]))
    assert (type(merged), merged.batch_size, merged.name, merged.extra) == (Step, (3,), "train", None)
    assert select(merged, [0]).tokens.tolist() == [[1, -1]]
    for other, match, path in [
        (step(1, 1, "eval"), "!=", "name"),
        (step(1, 1, x=ones(1, 3)), "must be 2", "x"),
    ]:
        with refused(match, path, 1):
            concat([step(1, 1), other])


class Columns(TypedDict):
    x: Float[Tensor, " b"]
    positions: Annotated[Tensor, Ragged(2)]
    uid: Annotated[list[str], RowIds()]


def test_schema_holds_an_argument_to_a_contract():
    @checked
    def f(data: Annotated[TensorDict, Schema(Columns)], weights: Float[Tensor, " b"]): ...

    f(batch([0, 1]), ones(2))
    for data, match, path in [
        (batch([0]), "b is 1", "weights"),
        (batch([0, 0]), "repeats", "data.uid[1]"),
        (batch([0, 1]).exclude("x"), "missing from Columns", "data.x"),
        (batch([0, 1], positions=ragged.pack([ones(4, 4)] * 2, dim=1)), "not at axis 2", "data.positions"),
        ({"x": ones(2)}, "dict is not TensorDict", "data"),
    ]:
        with refused(match, path):
            f(data, ones(2))


def test_an_unbatched_tensor_is_no_rows():
    def shard(*table):
        return TensorDict({"x": ones(2), "table": UnbatchedTensor(tensor(table))}, [2])

    for result, rows in ((select(shard(1, 2), [0]), 1), (concat([shard(1, 2)] * 2), 4)):
        table = result.get("table")
        assert (type(table), table.batch_size, result["table"].tolist()) == (UnbatchedTensor, (rows,), [1, 2])
    check_shards([describe(check(shard(1, 2, 3))), shard(1, 2, 3)])
    with pytest.raises(ContractError, match="2 != 3"):
        concat([shard(1, 2), shard(1, 3)])


def test_a_lazy_stack_whose_members_differ():
    full, bare = TensorDict({"x": ones(2), "image": ones(1)}), TensorDict({"x": ones(2)})
    with refused("absent in member 1", "inner.image", 1) as caught:
        concat([{"inner": lazy_stack([full, full])}, {"inner": lazy_stack([full, bare])}])
    assert (caught.value.kind, caught.value.row) == ("absent", 1)
    with refused("absent in member 0", "inner.image"):
        select(lazy_stack([TensorDict({"inner": member}) for member in (bare, full)]), [0])
    with refused("differs between the members", "x"):
        select(lazy_stack([bare, TensorDict({"x": ones(3)})]), [0])
    with refused("differs between the members", "x"):
        select(lazy_stack([bare, TensorDict({"x": "text"})]), [0])


def test_rows_on_another_axis_are_refused_unless_there_is_no_batch_size():
    entries, fields = {"x": ones(3), "positions": ones(3, 3, 2)}, {"positions": Rows(dim=1)}
    with refused("keeps the rows on axis 0", "positions"):
        select(TensorDict(entries, [3]), [1, 0], fields=fields)
    assert select(TensorDict(entries), [1, 0], fields=fields)["positions"].shape == (3, 2, 2)


def test_metrics_that_are_no_mapping_are_a_setting():
    td = TensorDict({"x": ones(2), "metrics": NonTensorData(["accuracy", "f1"])}, [2])
    assert [part["metrics"] for part in (*split(td, 2), concat([td, td]))] == [["accuracy", "f1"]] * 3


def test_padding_a_nested_field_widens_the_batch_size_around_it():
    shards = [TensorDict({"inner": TensorDict({"x": ones(2, n)}, [2, n])}, [2, n]) for n in (3, 4)]
    merged = concat(shards, fields={"inner.x": Padded(1)})
    assert merged.batch_size == merged["inner"].batch_size == (4, 4)

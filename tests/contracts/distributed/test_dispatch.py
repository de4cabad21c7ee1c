import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_batches import Image, Pair, placed, scatter_agree_gather, subgroup, traffic
from rollouts import plain, rollout

from batchpact.contracts import Fill, Padded, Ragged, Reduced, ragged
from batchpact.contracts.distributed import agree, gather, parcels, scatter

pytestmark = pytest.mark.xdist_group("ranks")


def there_and_back(batch, rank, **options):
    part = scatter(batch if rank == 0 else None, **options)
    agree(part, **options)
    return part, gather(part, **options)


def pickled_bytes(value):
    """How much of a value's parcel is pickle."""
    host = parcels.pack(value, torch.device("cpu"), torch.device("cpu")).host
    return len(host) - int.from_bytes(host[-8:].numpy().tobytes(), "little")


@pytest.mark.parametrize("rows", [0, 1, 4, 7])
def test_scatter_deals_the_rows_in_order_and_gather_puts_them_back(ranks, rows):
    last = ranks.size - 1

    def job(rank):
        part = scatter(rollout(range(rows)) if rank == last else None, src=last)
        return plain(part), plain(gather(part, dst=1))

    parts, merged = zip(*ranks.run(job), strict=True)
    assert list(parts) == [plain(rollout(own.tolist())) for own in np.array_split(range(rows), ranks.size)]
    assert list(merged) == [plain(rollout(range(rows))) if rank == 1 else None for rank in range(ranks.size)]


def test_the_source_may_choose_the_sizes(four):
    def job(rank):
        return (scatter(None) if rank else scatter(rollout(range(5)), sizes=[0, 4, 0, 1])).ids

    assert four.run(job) == [[], ["r0", "r1", "r2", "r3"], [], ["r4"]]


def test_every_dtype_arrives_bit_for_bit(ranks):
    for arrived, expected in ranks.run(lambda rank: scatter_agree_gather("cpu", rank)):
        assert arrived == expected


def test_accelerator_tensors_travel_in_a_second_buffer(four):
    def job(rank):
        # To the packer, "cpu:0" is another kind of device than the host.
        with (
            mock.patch.object(parcels, "_device_type", lambda t: "cpu:0" if t.is_floating_point() else "cpu"),
            traffic() as seen,
        ):
            arrived, expected = scatter_agree_gather("cpu", rank)
        return arrived == expected, [name for name, _ in seen].count("send")

    # The sizes and two buffers for each peer, but no empty buffer for the rank without rows.
    assert four.run(job) == [(True, 8 + 3), (True, 3), (True, 3), (True, 0)]


def test_jagged_fields_keep_their_axis_and_still_share_offsets(two):
    def job(rank):
        rows = [torch.arange(16.0).reshape(4, 4) + row for row in range(4)]
        batch = {"a": ragged.pack(rows, dim=2), "b": ragged.pack([2 * row for row in rows], dim=2)}
        return [
            (
                ragged.to_parts(b["a"])[2],
                b["a"].offsets() is b["b"].offsets(),
                plain((b["b"] - b["a"]).unbind()),
            )
            for b in there_and_back(batch, rank)
            if b
        ]

    rows = tuple(torch.arange(16.0).reshape(4, 4) + row for row in range(4))
    assert two.run(job) == [
        [(2, True, plain(rows[:2])), (2, True, plain(rows))],
        [(2, True, plain(rows[2:]))],
    ]


def test_gather_applies_the_markers(two):
    fields = {"x": Ragged(1), "y": Padded(1, -1), "bonus": Fill(0.0), "loss": Reduced("mean")}

    def job(rank):
        rows, bonus = 1 + 2 * rank, {"bonus": torch.ones(3)} if rank else {}
        tokens = torch.full((rows, 1 + rank), rank)
        return plain(gather({"x": tokens, "y": tokens, "loss": 4.0 * rank, **bonus}, fields=fields))

    expected = {
        "x": ragged.pack([torch.tensor([0]), *[torch.tensor([1, 1])] * 3], dim=1),
        "y": torch.tensor([[0, -1], *[[1, 1]] * 3]),
        "loss": 3.0,
        "bonus": torch.tensor([0.0, 1, 1, 1]),
    }
    assert two.run(job) == [plain(expected), None]


def test_a_total_is_not_counted_twice(four):
    def job(rank):
        part, merged = there_and_back(
            {"x": torch.zeros(4), "tokens": 9}, rank, fields={"tokens": Reduced("sum")}
        )
        return part["tokens"], merged and merged["tokens"]

    assert four.run(job) == [(9, 9), (0, None), (0, None), (0, None)]


@pytest.mark.parametrize(
    "make",
    [
        torch.tensor,
        np.array,
        lambda rows: Pair(list(map(str, rows)), torch.tensor(rows).float()),
        lambda rows: ({"a": torch.tensor(rows)}, {"b": list(rows)}),
    ],
    ids=["tensor", "array", "NamedTuple", "tuple of batches"],
)
def test_what_goes_in_is_the_type_that_comes_out(two, make):
    def job(rank):
        part = scatter(make([0, 1, 2]) if rank == 0 else None)
        return plain(part), plain(gather(part))

    assert two.run(job) == [(plain(make([0, 1])), plain(make([0, 1, 2]))), (plain(make([2])), None)]


def tensor_dict(rows):
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    entries = {
        "position_ids": ragged.pack([torch.full((4, 1000), row) for row in rows], dim=2),
        "inner": TensorDict({"x": torch.tensor(rows)}, batch_size=[len(rows)]),
        "text": NonTensorStack(*(NonTensorData(f"text {row}") for row in rows)),
        "temperature": NonTensorData(0.5, batch_size=[len(rows)]),
    }
    return TensorDict(entries, batch_size=[len(rows)])


def summary(batch):
    return plain(
        [batch["position_ids"], batch["inner", "x"], batch.get("text").tolist(), batch["temperature"]]
    )


@pytest.mark.tensordict
def test_a_tensordict_keeps_its_ragged_axis_even_if_consolidated(two):
    def job(rank):
        part = scatter(tensor_dict([0, 1, 2]) if rank == 0 else None)
        consolidated = part.consolidate()
        merged = gather(consolidated)
        return summary(part), None if rank else summary(merged), pickled_bytes(consolidated) < 8000

    assert two.run(job) == [
        (summary(tensor_dict([0, 1])), summary(tensor_dict([0, 1, 2])), True),
        (summary(tensor_dict([2])), None, True),
    ]


@pytest.mark.tensordict
def test_a_tensordict_part_may_have_no_rows(two):
    def job(rank):
        part, merged = there_and_back(tensor_dict([5]), rank)
        return len(part), sorted(part.keys()), None if rank else summary(merged)

    keys = ["inner", "position_ids", "temperature", "text"]
    assert two.run(job) == [(1, keys, summary(tensor_dict([5]))), (0, keys, None)]


def test_a_data_proto_keeps_its_ragged_axis_and_is_not_pickled_whole(two):
    def job(rank):
        from verl import DataProto

        def proto(rows):
            tensors = tensor_dict(rows).select("position_ids")
            return DataProto(
                tensors, {"uid": np.array([f"u{row}" for row in rows], dtype=object)}, {"step": 3}
            )

        def shown(batch):
            return type(batch), plain([batch.batch["position_ids"], batch.non_tensor_batch, batch.meta_info])

        part, merged = there_and_back(proto([0, 1, 2]), rank)
        return (
            shown(part) == shown(proto([2] if rank else [0, 1])),
            merged if rank else shown(merged) == shown(proto([0, 1, 2])),
            pickled_bytes(part) < 4000,
        )

    assert two.run(job) == [(True, True, True), (True, None, True)]


def test_any_number_of_tensors_is_two_messages_to_each_rank(four):
    def job(rank):
        batch = {
            "cells": [torch.zeros(row) for row in range(400)],
            **{str(n): torch.zeros(400) for n in range(50)},
        }
        with traffic() as seen:
            scatter(batch if rank == 0 else None)
        return sorted(name for name, _ in seen)

    assert four.run(job) == [["allgather"] * 3 + ["send"] * 6] + [["allgather"] * 3 + ["recv"] * 2] * 3


def large_values():
    grid = torch.arange(40_000.0).reshape(200, 200)
    image = grid.as_subclass(Image)
    image.source = "camera"
    frozen = grid.numpy().copy()
    frozen.setflags(write=False)
    return {
        "transposed": grid.T,
        "conjugated": torch.complex(grid, grid).conj(),
        "expanded": grid[0].expand(200, 200),
        "parameter": torch.nn.Parameter(grid),
        "subclass": image,
        "sparse": grid.to_sparse(),
        "with holes": torch.nested.narrow(grid, 1, 1, torch.full((200,), 150), layout=torch.jagged),
        "read-only array": frozen,
        "strided array": frozen[::2, ::2],
        "dates": np.arange(20_000).astype("datetime64[s]"),
        "strings": np.arange(20_000).astype(str),
        "records": np.ones(20_000, dtype=[("a", ">i4"), ("b", "f8")]),
    }


@pytest.mark.parametrize("name", large_values())
def test_the_data_of_a_cell_is_not_pickled(name):
    value = large_values()[name]
    cell = np.array([{"value": value}])
    [arrived] = parcels.unpack(parcels.pack(cell, torch.device("cpu"), torch.device("cpu")))
    arrived = arrived["value"]
    assert pickled_bytes(cell) < 1000
    assert (type(arrived), arrived.dtype) == (type(value), value.dtype)
    if isinstance(value, np.ndarray):
        assert np.array_equal(arrived, value)
        assert arrived.flags.writeable
    elif value.is_nested:
        assert plain(arrived.unbind()) == plain(value.unbind())
    else:
        assert torch.equal(arrived.to_dense(), value.to_dense())
        assert vars(arrived) == vars(value)


def test_each_field_owns_its_memory_and_is_detached_on_every_rank(two):
    def job(rank):
        weight = torch.ones(4, requires_grad=True)
        batch = {"small": 2 * weight, "large": torch.zeros(4, 10_000).long(), "cells": list(weight)}
        part, merged = there_and_back(batch, rank)
        torch.save(part, io.BytesIO())  # refuses views of one storage that differ in dtype
        tensors = [tensor for b in (part, merged) if b for tensor in (b["small"], *b["cells"])]
        return any(tensor.requires_grad for tensor in tensors), len(pickle.dumps(part["small"])) < 1000

    assert two.run(job) == [(False, True)] * 2


def test_inference_mode_is_no_obstacle(two):
    def job(rank):
        with torch.inference_mode():
            return placed(there_and_back(rollout(range(3)), rank)[1])

    assert two.run(job) == [placed(rollout(range(3))), None]


def test_the_trainers_own_messages_are_left_alone(two):
    def job(rank):
        own = torch.tensor([7 * rank, 7 * rank])
        request = dist.isend(own, 0) if rank else None
        merged = gather({"x": [rank]})
        request.wait() if rank else dist.recv(own, 1)
        return merged, own.tolist()

    assert two.run(job) == [({"x": [0, 1]}, [7, 7]), (None, [7, 7])]


def test_subgroups_work_side_by_side_and_take_global_ranks(four):
    def job(rank):
        group = [subgroup(0, 2), subgroup(1, 3)][rank % 2]
        first, last = rank % 2, rank % 2 + 2
        part = scatter({"x": [f"{rank}a", f"{rank}b"]} if rank == last else None, src=last, group=group)
        agree(part, group=group)
        return part["x"], gather(part, dst=first, group=group)

    assert four.run(job) == [
        (["2a"], {"x": ["2a", "2b"]}),
        (["3a"], {"x": ["3a", "3b"]}),
        (["2b"], None),
        (["3b"], None),
    ]


def test_a_group_of_one(two):
    def job(rank):
        group = subgroup(1)
        if rank:
            part = scatter(rollout(range(3)), src=1, group=group)
            agree(part, group=group)
            return plain(gather(part, dst=1, group=group))
        return None

    assert two.run(job) == [None, plain(rollout(range(3)))]


@pytest.mark.tensordict
def test_a_tensordict_takes_the_device_that_its_tensors_arrive_on(two):
    def job(rank):
        from tensordict import TensorDict

        # An index on the CPU stands for the sender's own GPU.
        part = scatter(TensorDict({"x": torch.ones(2)}, [2], device="cpu:7") if rank == 0 else None)
        return part.device, part["x"].device

    assert two.run(job)[1] == (torch.device("cpu"), torch.device("cpu"))

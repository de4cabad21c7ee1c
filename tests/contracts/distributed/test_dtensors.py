import pytest
import torch
import torch.distributed as dist
from rollouts import refused
from syncs import counted_syncs

from batchpact.contracts import (
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Shared,
    check_shards,
    collate,
    concat,
    describe,
    pad_to_multiple,
    ragged,
    select,
    split,
)
from batchpact.contracts.distributed import agree, gather, scatter
from batchpact.contracts.replay import PrioritizedBuffer

pytestmark = pytest.mark.xdist_group("ranks")

WHOLE = torch.arange(16.0).view(4, 4)
ROWS = {"reward": torch.ones(4)}


def spread(tensor, axis, shape=(2,)):
    """Sharded on `axis`, or replicated for None."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    places = [Replicate() if axis is None else Shard(axis)] * len(shape)
    return distribute_tensor(tensor, init_device_mesh("cpu", shape), places)


def test_operations_give_the_rows_of_the_whole_tensor(two):
    def results(x):
        batch, cut = {"x": x}, {"x": Packed("cu"), "cu": Offsets()}
        return [
            concat([batch, batch]),
            concat([batch, {"x": x[:, :2]}], fields={"x": Padded(1, -1)}),
            concat([batch | ROWS, ROWS], fields={"x": Fill(7)}),
            concat([batch | ROWS, {"x": x.clone()} | ROWS], fields={"x": Shared()}),
            select(batch, [3, 0, 0]),
            select(batch | {"cu": torch.tensor([0, 1, 4])}, [1, 0], fields=cut),
            *split(batch, [1, 3]),
            pad_to_multiple(batch, 3)[0],
            collate([batch, batch]),
            {"x": ragged.to_padded(ragged.select(ragged.pack([x, x[:2]], dim=1), [1, 0]))},
        ]

    def job(rank):
        return [
            [each["x"].full_tensor().tolist() for each in results(spread(WHOLE, axis))]
            for axis in (None, 0, 1)
        ]

    assert two.run(job) == [[[each["x"].tolist() for each in results(WHOLE)]] * 3] * 2


def test_what_cannot_work_is_refused_by_name(two):
    def job(rank):
        x = spread(WHOLE, 0)
        for other in (WHOLE, spread(WHOLE, None, (1, 2))):
            for call in (concat, check_shards, collate):
                for marker in (Fill(0), Padded(1), Ragged(1)):
                    with refused("DeviceMesh", "x", 1):
                        call([{"x": x}, {"x": other}], fields={"x": marker})
            with refused("DeviceMesh", "rows[1]"):
                ragged.pack([x, other], dim=1)
        with refused("15.0 != 16.0", "x.flat[15]", 1):
            concat([{"x": x}, {"x": spread(WHOLE + (WHOLE == 15), 0)}], fields={"x": Shared()})
        with refused("full_tensor", "x"):
            describe({"x": x}, fields={"x": Shared()})
        with refused("DTensor", "cu"), counted_syncs():
            select({"cu": spread(torch.tensor([0, 4]), None)}, [0], fields={"cu": Offsets()})
        with refused("DTensor", "mask"):
            ragged.from_padded(WHOLE, x, dim=1)
        with refused("DTensor", "x"):
            PrioritizedBuffer(8).add({"x": x})

    two.run(job)


def test_agree_reads_their_layout_and_replicas(two):
    def job(rank):
        batch = {"x": spread(WHOLE, 0), "same": spread(WHOLE, None)}
        agree(batch, fields={"same": Shared()}, same={"again": batch["same"]})

    two.run(job)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [x] * 4], ids=["rows", "cells"])
def test_one_ranks_share_is_never_sent_as_the_whole(two, hold):
    def scattered(rank):
        batch = {"x": hold(spread(WHOLE, 0))}
        scatter(None if rank else batch)

    for job in (scattered, lambda rank: gather({"x": hold(spread(WHOLE, 0))})):
        error = two.error(job)
        assert error.path == "x"
        assert "DTensor" in str(error)


def test_offsets_that_a_collective_overwrites_are_read_again(two):
    def job(rank):
        with counted_syncs():
            rows = ragged.pack(torch.arange(5).split([2, 3] if rank else [4, 1]), dim=1)
            ragged.validate(rows)
            dist.broadcast(rows.offsets(), src=0)
            return select({"x": rows}, [0])["x"].values().tolist()

    assert two.run(job) == [[0, 1, 2, 3]] * 2

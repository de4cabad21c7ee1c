"""A group may span ranks, and a bad value on one rank raises on all."""

import math

import pytest
import torch
from rank_batches import Masked, traffic

from batchpact.contracts import Finite, Groups, Mask
from batchpact.contracts.distributed import agree, gather, scatter

pytestmark = pytest.mark.xdist_group("ranks")

FIELDS = {"uid": Groups(2), "reward": Finite()}


def batch_of(ids):
    return {"uid": list(ids), "reward": torch.zeros(len(ids))}


@pytest.mark.parametrize("call", [agree, gather])
def test_groups_are_judged_on_all_ranks_rows(four, call):
    def with_ids(*ids):
        return lambda rank: call(batch_of(ids[rank]), fields=FIELDS) and None

    assert four.run(with_ids("aab", "", "bc", "cdd")) == [None] * 4
    for error in four.outcomes(with_ids("aa", "bb", "ccaa", "dd")):
        assert (error.path, error.shard, error.row) == ("uid", 2, 2)
        assert "on rank 2, row 2 has the id 'a', but is apart" in str(error)


@pytest.mark.parametrize("call", [agree, gather])
def test_a_bad_value_on_one_rank_raises_on_all(four, call):
    def job(rank):
        batch = batch_of(2 * [str(rank)])
        batch["reward"][1] = math.nan if rank == 3 else 0
        call(batch, fields=FIELDS)

    assert [(error.path, error.shard, error.row) for error in four.outcomes(job)] == [("reward", 3, 1)] * 4


def test_a_mask_needs_a_one_on_some_rank(four):
    def with_ones_on(*ranks):
        def job(rank):
            with traffic() as seen:
                agree({"mask": torch.full((2, 3), rank in ranks)}, fields={"mask": Mask(nonempty="batch")})
            return len(seen)

        return job

    assert four.run(with_ones_on(0, 1, 2, 3)) == [1] * 4
    four.run(with_ones_on(2))
    assert all("is all 0, in every row" in str(error) for error in four.outcomes(with_ones_on()))


def test_scatter_cuts_between_groups(four):
    def job(rank):
        batch = None if rank else batch_of("aaaaabccddd")
        return "".join(scatter(batch, fields={"uid": Groups()})["uid"])

    assert four.run(job) == ["aaaaa", "b", "cc", "ddd"]


def test_gather_blames_no_rank_for_a_fault_of_the_whole_batch(four):
    def job(rank):
        gather({"mask": torch.zeros(1, 3)}, dst=1, fields={"mask": Mask(nonempty="batch")})

    assert [(error.shard, "on rank" in str(error)) for error in four.outcomes(job)] == [(None, False)] * 4


def test_a_checked_named_tuple_arrives_as_a_part_of_its_batch(four):
    def job(rank):
        return scatter(None if rank else Masked(torch.tensor([[1], [0], [0], [0]]))).mask.item()

    assert four.run(job) == [1, 0, 0, 0]

"""Whatever goes wrong on one rank, every rank raises the same error and the group goes on working."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from rank_batches import AtMostThreeRows, Unloadable, subgroup
from rollouts import rollout

from batchpact.contracts import ContractError, Reduced, RowIds
from batchpact.contracts.distributed import agree, delivery, gather, scatter

pytestmark = pytest.mark.xdist_group("ranks")


def test_a_broken_batch_on_the_source(ranks):
    error = ranks.error(
        lambda rank: scatter(rollout(range(4), reward=torch.zeros(8)) if rank == 1 else None, src=1)
    )
    assert (error.path, error.shard, error.expected, error.found) == ("reward", 1, 4, 8)


def test_a_retagged_tensor_is_stopped_before_it_is_sent(two):
    def job(rank):
        batch = rollout([rank, rank + 5])
        if rank:
            batch.position_ids = torch.nested.as_nested_tensor(
                [torch.zeros(4, 2).long()] * 2, layout=torch.jagged
            )
            batch.position_ids._ragged_idx = 2
        gather(batch)

    error = two.error(job)
    assert (error.path, error.shard) == ("position_ids", 1)


@pytest.mark.parametrize(
    ("holders", "shard", "expected"),
    [((), 0, "a batch"), ((0, 2), 2, "None")],
    ids=["no batch", "two batches"],
)
def test_only_the_source_passes_a_batch(four, holders, shard, expected):
    error = four.error(lambda rank: scatter({"x": [1]} if rank in holders else None))
    assert (error.shard, error.expected) == (shard, expected)
    assert "takes the batch on rank 0" in error.problem


@pytest.mark.parametrize(
    ("sizes", "words"), [([2], "one entry per rank"), ([1, 2], "must sum to the row count"), (2, "TypeError")]
)
def test_bad_sizes(two, sizes, words):
    error = two.error(lambda rank: scatter(None if rank else {"x": [1, 2]}, sizes=sizes))
    assert error.shard == 0
    assert words in str(error)


@pytest.mark.parametrize("dst", [4, -1, "0", 0.0, None, 2**70])
def test_a_destination_that_is_no_rank(four, dst):
    error = four.error(lambda rank: gather({"x": [rank]}, dst=dst if rank == 3 else 0))
    assert (error.shard, error.expected, error.found) == (3, "one of [0, 1, 2, 3]", dst)


def test_ranks_that_name_different_sources(four):
    error = four.error(lambda rank: scatter({"x": [1]} if rank < 2 else None, src=min(rank, 1)))
    assert (error.shard, error.problem) == (
        0,
        "rank 0 called scatter(src=0), but rank 1 called scatter(src=1)",
    )


def test_ranks_that_make_different_calls(four):
    error = four.error(lambda rank: (gather if rank == 2 else agree)({"x": [rank]}))
    assert (error.shard, error.expected, error.found) == (2, "agree()", "gather(dst=0)")


def test_a_value_that_cannot_be_pickled_is_named(ranks):
    error = ranks.error(lambda rank: gather({"meta": {"cells": [threading.Lock() if rank == 1 else None]}}))
    assert (error.path, error.shard) == ("meta.cells", 1)
    assert "cannot be sent: TypeError: cannot pickle '_thread.lock' object" in error.problem


def test_a_part_that_one_rank_cannot_unpickle(four):
    error = four.error(lambda rank: scatter(None if rank else {"cells": [Unloadable(2)] * 4}))
    assert (error.shard, error.found) == (2, "ModuleNotFoundError: No module named 'reward_model'")
    assert error.problem.startswith("scatter failed on rank 2, at ")
    assert "rank_batches.py:" in error.problem


def test_a_shard_that_the_destination_cannot_unpickle(two):
    error = two.error(lambda rank: gather({"cells": [Unloadable(1)]}, dst=1))
    assert (error.shard, error.found) == (1, "ModuleNotFoundError: No module named 'reward_model'")


def test_row_ids_that_repeat_across_ranks(four):
    def job(rank):
        gather({"ids": [f"row {rank}", "shard 0" if rank % 2 else f"other {rank}"]}, fields={"ids": RowIds()})

    error = four.error(job)
    assert (error.path, error.shard) == ("ids[1]", 3)
    assert error.problem == "on rank 3, row id 'shard 0' repeats row 1 of rank 1"


def test_a_post_init_that_fails_on_the_merged_batch(ranks):
    error = ranks.error(lambda rank: gather(AtMostThreeRows(torch.zeros(2)), dst=1))
    assert (error.shard, error.found) == (1, f"OverflowError: {2 * ranks.size} rows are too many")


def test_a_reducer_that_fails_leaves_its_exception_as_the_cause(two):
    def job(rank):
        try:
            gather(
                {"x": [rank], "ratio": rank}, fields={"ratio": Reduced(lambda values: values[1] / values[0])}
            )
        except ContractError as error:
            return error.shard, error.found, type(error.__cause__)

    found = "ZeroDivisionError: division by zero"
    assert two.run(job) == [(0, found, ZeroDivisionError), (0, found, type(None))]


def test_an_error_that_cannot_itself_be_pickled_or_printed(two):
    def refuse(values):
        raise ContractError("no", path="ratio", expected=threading.Lock(), found=(1, Unloadable(1)))

    def explode(values):
        raise type("Mute", (Exception,), {"__str__": None})(threading.Lock())

    def refuse_with_a_cycle(values):
        values.append(values)
        raise ContractError("no", found=values)

    def merge(how, rank):
        gather({"x": [rank], "ratio": rank}, fields={"ratio": Reduced(how)})

    error = two.error(lambda rank: merge(refuse, rank))
    assert (error.path, error.shard, error.found) == ("ratio", 0, (1, "Unloadable(...)"))
    assert "Mute" in two.error(lambda rank: merge(explode, rank)).found
    assert "ContractError: no" in two.error(lambda rank: merge(refuse_with_a_cycle, rank)).found


@pytest.mark.parametrize("operation", ["scatter", "gather"])
def test_a_receiver_that_runs_out_of_memory(four, operation):
    def job(rank):
        full = mock.patch.object(delivery, "new_buffer", side_effect=torch.OutOfMemoryError("out of memory"))
        with full if rank == 3 else contextlib.nullcontext():
            if operation == "scatter":
                scatter(None if rank else {"x": torch.zeros(4)})
            else:
                gather({"x": torch.zeros(1)}, dst=3)

    error = four.error(job)
    assert error.shard == 3
    assert "OutOfMemoryError" in error.found


def test_the_default_source_is_not_in_every_subgroup(four):
    def job(rank):
        group = subgroup(1, 3)
        if rank % 2:
            scatter({"x": [1, 2]} if rank == 1 else None, group=group)

    error = four.error(job, ranks=[1, 3])
    assert (error.expected, error.found) == ("one of [1, 3]", 0)
    assert "global rank" in error.fix


def test_a_merge_in_a_subgroup_names_global_ranks(four):
    def job(rank):
        group = subgroup(1, 3)
        if rank % 2:
            gather(rollout([0]), dst=1, group=group)

    error = four.error(job, ranks=[1, 3])
    assert (error.shard, error.problem) == (3, "on rank 3, row id 'r0' repeats row 0 of rank 1")


def test_a_rank_outside_the_group_is_told_so_and_holds_up_nobody(four):
    def job(rank):
        try:
            return agree({}, group=subgroup(1, 3))
        except ValueError as error:
            return str(error).partition(":")[0]

    assert four.run(job) == ["rank 0 is not in this group", None, "rank 2 is not in this group", None]


def test_a_list_of_ranks_is_no_group(two):
    def job(rank):
        with pytest.raises(TypeError) as caught:
            agree({}, group=[0, 1])
        return str(caught.value)

    assert two.run(job) == ["group must be a ProcessGroup or None, not a list"] * 2


@pytest.mark.parametrize("operation", [agree, scatter, gather])
def test_without_a_process_group(operation):
    with pytest.raises(RuntimeError, match="init_process_group"):
        operation({"x": [1]})

import functools
import os
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from rank_batches import Pair, Unloadable, subgroup, traffic
from rollouts import Sampling, rollout

from batchpact.contracts import ContractError, Fill, Reduced, RowIds, Shared, ragged
from batchpact.contracts.distributed import agree, gather, scatter

pytestmark = pytest.mark.xdist_group("ranks")


def healthy(rank):
    rows = rank + 1
    return {
        "ids": [f"{rank}/{row}" for row in range(rows)],
        "reward": torch.zeros(rows),
        "position_ids": ragged.pack([torch.zeros(4, 4)] * rows, dim=2),
        "sampling": Sampling([0, 1]),
    }


FIELDS = {"ids": RowIds()}
# Each fault: how it changes a batch of n rows, the path of its error, and words of the message.
FAULTS = {
    "missing key": (lambda n: {"reward": None}, "reward", "absent in rank {odd}"),
    "dtype": (lambda n: {"reward": torch.zeros(n).double()}, "reward", "dtype is float64 in rank {odd}"),
    "row shape": (lambda n: {"reward": torch.zeros(n, 1)}, "reward", "row shape is (1,) in rank {odd}"),
    "ragged axis": (
        lambda n: {
            "position_ids": torch.nested.as_nested_tensor([torch.zeros(4, 4)] * n, layout=torch.jagged)
        },
        "position_ids",
        "ragged axis is 1 in rank {odd}",
    ),
    "shared value": (lambda n: {"sampling": Sampling([0, 2])}, "sampling.sde_indices[1]", "and {odd} differ"),
    "row count": (lambda n: {"reward": torch.zeros(n + 1)}, "reward", "on rank {odd}, has"),
    "blank id": (lambda n: {"ids": [" "] * n}, "ids[0]", "on rank {odd}, row id ' ' is blank"),
}


def test_a_healthy_agree_is_one_small_collective(ranks):
    def job(rank):
        batch = rollout(range(10 * rank, 11 * rank + 1), seconds=float(rank))
        before = torch.distributed.group.WORLD._get_sequence_number_for_group()
        with traffic() as seen:
            result = agree(batch, same={"micro_batches": 4, "sigmas": torch.arange(1000.0)})
        return result, seen, torch.distributed.group.WORLD._get_sequence_number_for_group() - before

    assert ranks.run(job) == [(None, [("allgather", 48)], 1)] * ranks.size


def test_a_rank_without_rows_costs_no_more(four):
    def job(rank):
        part = scatter(rollout(range(2)) if rank == 0 else None)
        with traffic() as seen:
            agree(part)
        return len(part.ids), len(seen)

    assert four.run(job) == [(1, 1), (1, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize("check", [agree, gather])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("pool", "odd"), [("two", 1), ("four", 0), ("four", 2)])
def test_every_rank_raises_the_same_error_which_names_the_odd_rank(request, pool, odd, fault, check):
    change, path, words = FAULTS[fault]

    def job(rank):
        check(healthy(rank) | (change(rank + 1) if rank == odd else {}), fields=FIELDS)

    error = request.getfixturevalue(pool).error(job)
    assert (error.path, error.shard) == (path, odd)
    assert words.format(odd=odd) in str(error)


@pytest.mark.parametrize("check", [agree, gather])
@pytest.mark.parametrize("odd", [0, 3])
def test_a_key_that_only_one_rank_has_is_that_ranks_fault(four, odd, check):
    error = four.error(
        lambda rank: check(healthy(rank) | ({"extra": [0] * (rank + 1)} if rank == odd else {}))
    )
    assert (error.path, error.shard) == ("extra", odd)
    assert f"present in rank {odd}" in error.problem
    assert error.expected.startswith("a missing key")


def test_another_container_is_refused(four):
    def job(rank):
        pair = Pair([str(rank)], torch.zeros(1))
        agree(pair._asdict() if rank == 0 else pair)

    error = four.error(job)
    assert (error.shard, error.expected, error.found) == (0, "Pair", "dict")


@pytest.mark.parametrize(("pool", "odd", "model"), [("two", 1, 0), ("four", 0, 1), ("four", 3, 0)])
def test_another_micro_batch_count_is_refused(request, pool, odd, model):
    def job(rank):
        agree(healthy(rank), same={"step": 7, "micro_batches": 3 if rank == odd else 2})

    error = request.getfixturevalue(pool).error(job)
    assert (error.path, error.shard, error.expected, error.found) == ("micro_batches", odd, 2, 3)
    assert error.problem == f"is 3 on rank {odd}, but 2 on rank {model}"


def test_values_in_same_are_compared_by_structure(four):
    def job(rank):
        agree({}, same={"sigmas": torch.tensor([float("nan"), 0.25 if rank == 2 else 0.5])})

    error = four.error(job)
    assert (error.path, error.shard, error.expected, error.found) == ("sigmas.flat[1]", 2, 0.5, 0.25)


def test_a_name_that_one_rank_leaves_out_of_same_is_refused(four):
    error = four.error(lambda rank: agree({}, same=None if rank == 1 else {"seed": None}))
    assert (error.path, error.shard, error.found) == ("seed", 1, "not given")


def test_differences_that_concat_accepts_are_accepted(four):
    fields = {"ids": RowIds(), "bonus": Fill(0.0), "seconds": Reduced("max")}

    def job(rank):
        batch = {"ids": ["same on every rank"], "reward": torch.zeros(1), "seconds": float(rank)}
        extra = {"bonus": torch.ones(1)} if rank == 1 else {}
        return agree({} if rank == 3 else batch | extra, fields=fields)

    assert four.run(job) == [None] * 4


def test_large_shared_values_are_compared_by_digest(two):
    def job(rank):
        sigmas = torch.zeros(100_000)
        sigmas[-1] = rank
        agree({"reward": torch.zeros(1), "sigmas": sigmas}, fields={"sigmas": Shared()})

    error = two.error(job)
    assert (error.path, error.shard) == ("sigmas", 1)


def test_agree_raises_in_any_mode(two):
    def job(rank):
        with mock.patch.dict(os.environ, BATCHPACT_MODE=["off", "warn"][rank]):
            agree({"step": rank})

    assert two.error(job).path == "step"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda: {"batch": None}, "NoneType is not a known kind of batch"),
        (lambda: {"fields": {"ids": "RowIds"}}, "TypeError: fields must map paths to markers"),
        (lambda: {"schema": 3}, "TypeError: schema must be a class"),
        (lambda: {"same": [4]}, "TypeError: same must map names to values"),
        (lambda: {"same": {"lock": threading.Lock()}}, "TypeError: cannot pickle"),
        (lambda: {"batch": {"lock": threading.Lock()}}, "cannot be compared across processes"),
    ],
)
def test_a_bad_argument_on_one_rank_reaches_all(four, arguments, words):
    error = four.error(lambda rank: agree(**{"batch": healthy(rank), **(arguments() if rank == 2 else {})}))
    assert error.shard == 2
    assert words in str(error)


def test_a_signature_that_cannot_be_unpickled_raises_on_all(two):
    error = two.error(lambda rank: agree({}, same={"model": frozenset([Unloadable(0)] * rank)}))
    assert (error.shard, error.found) == (0, "ModuleNotFoundError: No module named 'reward_model'")


def test_of_several_broken_ranks_the_first_is_named(four):
    error = four.error(lambda rank: agree(healthy(rank) if rank == 0 else None))
    assert error.shard == 1


def test_errors_in_a_subgroup_name_global_ranks(four):
    def job(rank):
        group = subgroup(1, 2, 3)
        if rank:
            agree(
                {"reward": torch.zeros(1, dtype=torch.float64 if rank == 1 else torch.float32)}, group=group
            )

    error = four.error(job, ranks=[1, 2, 3])
    assert (error.shard, error.problem) == (1, "dtype is float64 in rank 1, but float32 in rank 2")


def test_generators_and_functions_agree_by_what_they_hold(two):
    def job(rank):
        def values(n):
            return (
                random.Random(n),
                np.random.default_rng(n),
                functools.partial(max, n),
                random.Random(n).random,
            )

        agree({"x": torch.ones(1), **dict(zip("abcd", values(1), strict=True))}, same={"all": values(1)})
        for value in values(rank):
            for batch, same in (({"value": value}, None), ({}, {"value": value})):
                with pytest.raises(ContractError, match=r"^value"):
                    agree({"x": torch.ones(1), **batch}, same=same)

    assert two.run(job) == [None, None]

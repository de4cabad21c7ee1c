"""Groups behind a wrapper, as slime makes them so that it can free NCCL's memory between phases."""

import pytest
import torch
import torch.distributed as dist

from batchpact.contracts.distributed import agree, gather, scatter

pytestmark = pytest.mark.xdist_group("ranks")


def wrapped(group):
    class Reloadable(dist.ProcessGroup):
        def __init__(self):
            super().__init__(dist.get_rank(group), dist.get_world_size(group))
            self.group = group

        def __getattr__(self, name):
            return getattr(self.group, name)

    return Reloadable()


def test_all_calls_work_through_a_wrapper_before_and_after_a_reload(four):
    def job(rank):
        group, seen = wrapped(dist.new_group([1, 3])), []
        for _ in range(2):
            if rank % 2:
                part = scatter({"x": torch.arange(4)} if rank == 3 else None, src=3, group=group)
                agree(part, group=group)
                merged = gather(part, dst=1, group=group)
                seen.append((part["x"].tolist(), merged and merged["x"].tolist()))
                dist.barrier(group.group)
                dist.destroy_process_group(group.group)
            group.group = dist.new_group([1, 3])
        return seen

    assert four.run(job) == [[], [([0, 1], [0, 1, 2, 3])] * 2, [], [([2, 3], None)] * 2]


def test_a_disagreement_reaches_every_rank_through_a_wrapper(two):
    error = two.error(lambda rank: agree({"step": rank}, group=wrapped(dist.group.WORLD)))
    assert (error.path, error.shard) == ("step", 1)


@pytest.mark.parametrize("fault", ["emptied", "destroyed"])
def test_a_group_that_is_gone_is_not_taken_for_the_default_one(two, fault):
    def job(rank):
        group = wrapped(dist.new_group([0, 1]))
        dist.barrier()
        dist.destroy_process_group(group.group)
        if fault == "emptied":
            group.group = None
        agree({}, group=group)

    error = two.error(job)
    assert (error.path, error.kind) == ("group", "argument")

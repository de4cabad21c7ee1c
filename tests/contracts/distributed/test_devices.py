import functools

import pytest
import torch
from rank_batches import break_the_last_rank, scatter_agree_gather
from rank_pool import RankPool

from batchpact.contracts.distributed.link import wire_devices


@pytest.mark.parametrize(
    ("config", "bound", "host_wire", "device_wire"),
    [
        ("cpu:gloo,cuda:gloo", None, "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "cuda:3", "cpu", "cpu"),
        ("cuda:nccl", None, "cuda", "cuda"),
        ("cuda:nccl", "cuda:3", "cuda:3", "cuda:3"),
        ("cpu:gloo,cuda:nccl", None, "cpu", "cuda"),
        ("xpu:xccl", None, "xpu", "xpu"),
    ],
)
def test_bytes_travel_from_a_device_that_the_backend_serves(config, bound, host_wire, device_wire):
    assert wire_devices(config, bound and torch.device(bound)) == (
        torch.device(host_wire),
        torch.device(device_wire),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "gloo"])
def test_gpu_and_host_fields_arrive_where_they_belong_and_errors_reach_all(backend, tmp_path):
    # NCCL needs a GPU for each rank.
    pool = RankPool(2 if backend == "gloo" else min(torch.cuda.device_count(), 4), tmp_path, backend)
    try:
        for device in ("cuda", "cpu"):
            for arrived, expected in pool.run(functools.partial(scatter_agree_gather, device)):
                assert arrived == expected
        error = pool.error(functools.partial(break_the_last_rank, "cuda"))
        assert (error.path, error.shard) == ("reward", pool.size - 1)
    finally:
        pool.stop()

"""The bytes that one rank of a ShardedBuffer hands to gloo for other ranks, in a sample and an update."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from harness import Result

from batchpact.contracts.replay import ShardedBuffer

RANKS, CAPACITY, BATCH, ROW_BYTES, ROUNDS = 4, 1 << 14, 256, 1024, 20


@contextlib.contextmanager
def bytes_sent() -> Iterator[list[int]]:
    sent: list[int] = []

    def gathered(outputs: Any, own: torch.Tensor, **_: Any) -> int:
        return own.nbytes * (RANKS - 1)

    def exchanged(output: Any, own: torch.Tensor, incoming: Any = None, counts: Any = None, **_: Any) -> int:
        kept = counts[dist.get_rank()] if counts else 1
        return own[kept:].nbytes

    def posted(operations: list[dist.P2POp]) -> int:
        return sum(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)

    def spy(name: str, size: Any) -> Any:
        real = getattr(dist, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            sent.append(size(*args, **kwargs))
            return real(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    with spy("all_gather", gathered), spy("all_to_all_single", exchanged), spy("batch_isend_irecv", posted):
        yield sent


def measure(rank: int, store: str) -> list[float]:
    """Mean bytes of a sample and of an update, first in slot order and then shuffled."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    rng, means = np.random.default_rng(rank), []
    buffer: ShardedBuffer[Any] = ShardedBuffer(CAPACITY)
    buffer.add({"state": torch.ones(CAPACITY, ROW_BYTES // 4)}, rng.uniform(0.01, 10, CAPACITY))
    buffer.sample(1)  # the first also compares the ranks' contracts
    for shuffle in (False, True):
        totals = np.zeros(2)
        for _ in range(ROUNDS):
            with bytes_sent() as sampling:
                _, draw = buffer.sample(BATCH, shuffle=shuffle)
            with bytes_sent() as updating:
                buffer.update(draw.indices, rng.uniform(0.01, 10, BATCH), stamps=draw.stamps)
            totals += sum(sampling), sum(updating)
        means += (totals / ROUNDS).tolist()
    dist.destroy_process_group()
    return means


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        store = Path(folder, "store").as_uri()
        means = np.mean(pool.starmap(measure, [(rank, store) for rank in range(RANKS)], chunksize=1), axis=0)
    for order, (sample, update) in zip(("in slot order", "shuffled"), means.reshape(2, 2), strict=True):
        yield Result(
            f"sharded replay, {RANKS} ranks, {BATCH} rows of 1 KiB each, {order}: sent by a rank",
            "",
            sample / BATCH,
            "bytes a drawn row",
            detail=f"{sample:,.0f} bytes for a sample, and {update:,.0f} for its update",
        )

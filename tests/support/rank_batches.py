"""What the ranks of a RankPool must be able to import: batch classes, and jobs that need no cloudpickle."""

import contextlib
import dataclasses
import functools
from typing import Annotated, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from jaxtyping import Float
from rollouts import rollout
from torch import Tensor

from batchpact.contracts import Mask, RowIds, checked, ragged
from batchpact.contracts.distributed import agree, gather, scatter

AWKWARD_DTYPES = [
    torch.bool,
    torch.int16,
    torch.uint16,
    torch.uint64,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
]


class Pair(NamedTuple):
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]


@dataclasses.dataclass
class AtMostThreeRows:
    reward: Float[Tensor, " b"]
    rows: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.rows = len(self.reward)
        if self.rows > 3:
            raise OverflowError(f"{self.rows} rows are too many")


@dataclasses.dataclass(frozen=True)
class Unloadable:
    """Pickles anywhere, and fails to unpickle on one rank."""

    rank: int

    def __reduce__(self):
        return _load, (self.rank,)


def _load(rank):
    if dist.get_rank() == rank:
        raise ModuleNotFoundError("No module named 'reward_model'")
    return Unloadable(rank)


class Image(Tensor):
    """A subclass with an attribute, as torchvision's are."""


@functools.cache
def subgroup(*ranks):
    return dist.new_group(list(ranks))


@contextlib.contextmanager
def traffic():
    """Record what reaches the process group: the name of each operation, and the bytes that it was given."""
    seen = []

    def spy(name):
        real = getattr(dist.ProcessGroup, name)

        def method(group, tensors, *args, **kwargs):
            given = args[0] if name == "allgather" else tensors
            seen.append((name, sum(t.nbytes for t in given) if isinstance(given, list) else None))
            return real(group, tensors, *args, **kwargs)

        return mock.patch.object(dist.ProcessGroup, name, method)

    with contextlib.ExitStack() as stack:
        for name in ("allgather", "allreduce", "broadcast", "send", "recv"):
            stack.enter_context(spy(name))
        yield seen


def mixed_batch(rows, device):
    """Fields on `device` beside fields on the host, with dtypes that NCCL has no name for."""
    rows = list(rows)
    numbers = torch.tensor(rows, dtype=torch.float32)
    return {
        "rollout": rollout(rows, device),
        "on_host": numbers,
        "cells": [torch.full((row,), row, device=device if row % 2 else "cpu") for row in rows],
        **{str(dtype): numbers.to(dtype).to(device) for dtype in AWKWARD_DTYPES},
    }


def placed(value):
    """A batch as plain values, with the bytes and the device of each tensor."""
    if isinstance(value, Tensor) and value.is_nested:
        values, offsets, dim = ragged.to_parts(value)
        return placed(values), placed(offsets), dim
    if isinstance(value, Tensor):
        raw = value.cpu().reshape(-1).view(torch.uint8).tolist() if value.numel() else []
        return str(value.device), value.dtype, tuple(value.shape), raw
    if dataclasses.is_dataclass(value):
        return placed(vars(value))
    if isinstance(value, dict):
        return {key: placed(item) for key, item in value.items()}
    return list(map(placed, value)) if isinstance(value, list) else value


def scatter_agree_gather(device, rank):
    """What arrived and what should have, after a scatter and after a gather. The last rank gets no rows."""
    size = dist.get_world_size()
    sizes = [3] * (size - 1) + [0] if size > 1 else [3]
    whole = mixed_batch(range(sum(sizes)), device)
    part = scatter(whole if rank == 0 else None, sizes=sizes)
    agree(part)
    merged = gather(part, dst=size - 1)
    own = mixed_batch(range(3 * rank, 3 * rank + sizes[rank]), device)
    return placed([part, merged]), placed([own, whole if rank == size - 1 else None])


def break_the_last_rank(device, rank):
    is_last = rank == dist.get_world_size() - 1
    gather(rollout([rank], device, **({"reward": torch.zeros(2, device=device)} if is_last else {})))


@checked
class Masked(NamedTuple):
    mask: Annotated[Tensor, Mask(nonempty="batch")]

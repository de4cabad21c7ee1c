"""Batches for the buffer's tests. Each row is a function of its number, so any sample can be predicted."""

import dataclasses
import enum
import functools
import io
from typing import Annotated, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import Fill, Offsets, Packed, Padded, Ragged, Reduced, RowIds, Shared, ragged
from batchpact.contracts.replay import PrioritizedBuffer
from batchpact.contracts.replay.plain import checksum


class Mode(enum.Enum):
    GREEDY = 1
    SAMPLE = 2


class Sampling(NamedTuple):
    mode: Mode
    stops: list[str]


@dataclasses.dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]
    input_ids: Annotated[Int[Tensor, "b seq"], Ragged(1)]
    position_ids: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)]
    log_probs: Annotated[Float[Tensor, " tokens"], Packed("cu_seqlens")]
    cu_seqlens: Annotated[Int[Tensor, " b+1"], Offsets()]
    mask: Annotated[Tensor, Padded(1, side="left")]
    extras: dict
    sampling: Annotated[Sampling, Shared()]
    seconds: Annotated[float, Reduced("mean")]


def rollout(numbers, *, ids=None, width=None, seconds=1.5):
    """The mask of row `n` is `1 + n // 4` wide, so rows 0 to 3 make one batch, 4 to 7 another, and so on."""
    numbers = list(numbers)
    tokens = [torch.arange(n % 3) + n for n in numbers]
    width = width or 1 + max(numbers) // 4
    return Rollout(
        ids=ids or [f"row{n}" for n in numbers],
        reward=torch.tensor(numbers, dtype=torch.bfloat16),
        input_ids=ragged.pack(tokens, dim=1),
        position_ids=ragged.pack([row + torch.arange(4)[:, None] for row in tokens], dim=2),
        log_probs=-torch.cat(tokens).float(),
        cu_seqlens=torch.tensor([0, *map(len, tokens)]).cumsum(0).int(),
        mask=torch.stack([torch.arange(width) >= width - 1 - n // 4 for n in numbers]),
        extras={
            "pixels": np.array([[n, n + 1] for n in numbers], np.uint8),
            "source": np.array(["x" * n for n in numbers]),
            "cells": [{"turns": [n, b"\xff"], 7: (np.float32(n), {n})} if n % 2 else None for n in numbers],
            "absent": None,
            "sigmas": torch.tensor(0.5),
        },
        sampling=Sampling(Mode.SAMPLE, ["</s>"]),
        seconds=seconds,
    )


def used(**options):
    """The buffer that the stored samples were saved from."""
    buffer = PrioritizedBuffer(10, **{"seed": 5, **options})
    for first in (0, 4, 8):
        buffer.add(rollout(range(first, first + 4)), [1, 2, 3, 4])
    buffer.sample(3)
    return buffer


def contents(value):
    """Types, dtypes and values, in a form that == compares exactly."""
    if isinstance(value, Tensor) and value.is_nested:
        return "jagged", value._ragged_idx, [contents(row) for row in value.unbind()]
    if isinstance(value, Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype.kind, value.dtype.kind in "US" or value.itemsize, contents(value.tolist())
    if hasattr(value, "batch_size") and hasattr(value, "to_dict"):
        return type(value), list(value.batch_size), contents(value.to_dict())
    if dataclasses.is_dataclass(value):
        return type(value), contents(vars(value))
    if isinstance(value, dict):
        return type(value), {key: contents(item) for key, item in value.items()}
    return type(value), [contents(item) for item in value] if isinstance(value, list | tuple) else value


def reloaded(buffer, fresh):
    """`fresh`, with the state of `buffer` after a trip through `torch.load(weights_only=True)`."""
    stream = io.BytesIO()
    torch.save(buffer.state_dict(), stream)
    fresh.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    return fresh


def as_version_1(state):
    """A buffer's state without what version 2 adds: the markers' arguments, and their checksum."""
    assert state["version"] == 2
    old = {key: value for key, value in state.items() if key != "markers"}
    return old | {
        "version": 1,
        "checksum": checksum([old["sampler"]["checksum"], old["kinds"], old["batches"]]),
    }


def per_row(batch, *, scale):
    return batch["lengths"] * scale


def with_arguments():
    """Markers with each kind of argument, made afresh as by a new process, and a batch for them."""
    fields = {
        "left": Padded(1, -1, "left"),
        "lengths": Fill(torch.tensor(0)),
        "tokens": [Packed(lengths=functools.partial(per_row, scale=2)), Fill(0.5)],
        "cells": Fill({"tags": {"a", "b", "c"}, "mode": Mode.GREEDY}),
        "peak": Reduced(max),
    }
    left = np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]])
    return fields, {
        "left": left,
        "lengths": torch.tensor([1, 0]),
        "tokens": torch.ones(2),
        "cells": [1, 2],
        "peak": 1,
    }

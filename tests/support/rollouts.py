"""A batch with every marker, and a way to compare batches, for the tests of contracts."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import ContractError, Offsets, Packed, Ragged, Reduced, RowIds, Shared, ragged


@dataclasses.dataclass
class Sampling:
    sde_indices: list[int]
    temperature: float = 1.0


@dataclasses.dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]
    input_ids: Annotated[Int[Tensor, "b seq"], Ragged(1)]
    position_ids: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)]
    log_probs: Annotated[Float[Tensor, " tokens"], Packed("cu_seqlens")]
    cu_seqlens: Annotated[Int[Tensor, " b+1"], Offsets()]
    images: list[str | None]
    sampling: Annotated[Sampling, Shared()]
    seconds: Annotated[float, Reduced("max")]


def rollout(rows, device="cpu", **changes):
    """A batch whose every value follows from the row's number, so any selection can be predicted."""
    rows = list(rows)
    tokens = [torch.arange(1 + row % 5, device=device) + 100 * row for row in rows]
    lengths = [len(row) for row in tokens]
    flat = torch.cat([torch.zeros(0, dtype=torch.int64, device=device), *tokens])
    offsets = torch.tensor(np.cumsum([0, *lengths]), device=device)
    batch = Rollout(
        ids=[f"r{row}" for row in rows],
        reward=torch.tensor(rows, dtype=torch.float32, device=device),
        input_ids=ragged.from_parts(flat, offsets, 1),
        position_ids=ragged.from_parts(flat + torch.arange(4, device=device)[:, None], offsets.clone(), 2),
        log_probs=-flat.float(),
        cu_seqlens=offsets.int(),
        images=[f"image {row}" if row % 2 else None for row in rows],
        sampling=Sampling([0, 1]),
        seconds=1.0,
    )
    return dataclasses.replace(batch, **changes)


def plain(value):
    """A batch as nested built-in values, with its types, dtypes and ragged axes."""
    if isinstance(value, Tensor) and value.is_nested:
        values, offsets, dim = value._values, value._offsets, value._ragged_idx
        return "jagged", dim, plain(values), offsets.tolist()
    if isinstance(value, Tensor) and value.is_meta:
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        cells = [plain(cell) for cell in value] if value.dtype == object else value.tolist()
        return str(value.dtype), tuple(value.shape), cells
    if dataclasses.is_dataclass(value):
        return type(value).__name__, {
            f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return type(value).__name__, {key: plain(value[key]) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(item) for item in value]
    return value


@contextlib.contextmanager
def refused(match, path, shard=None):
    with pytest.raises(ContractError, match=match) as caught:
        yield caught
    assert (caught.value.path, caught.value.shard) == (path, shard), str(caught.value)

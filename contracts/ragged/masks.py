"""Find the runs of positions that a padding mask keeps."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Ints, mesh_of
from ..base.errors import ContractError, not_local

# The mask is scanned this many entries at a time, which bounds the scratch memory and keeps it in cache.
BLOCK = 1 << 18


def kept_runs(mask: Tensor) -> tuple[Ints, Ints, Ints]:
    """The row, start and length of each run of non-zero entries in a 2-D mask, in order."""
    if mesh_of(mask) is not None:
        raise not_local("serve as a mask", "mask")
    mask = mask.detach()
    # A blank column after each row ends its last run.
    stride = mask.shape[1] + 1
    edges = _edges_on_host(mask) if mask.is_cpu else _edges_on_device(mask)
    rows, starts = np.divmod(edges[::2], stride)
    return rows, starts, edges[1::2] - edges[::2]


def _edges_on_host(mask: Tensor) -> Ints:
    rows, width = mask.shape
    step = max(1, BLOCK // (width + 1))
    scratch = np.zeros(min(step, rows) * (width + 1) + 1, np.bool_)
    found = [np.empty(0, np.int64)]
    for first in range(0, rows, step):
        part = mask[first : first + step]
        block = (_as_flags(part) if part.is_floating_point() or part.is_complex() else part).numpy(force=True)
        flat = scratch[: len(block) * (width + 1) + 1]
        flat[1:].reshape(len(block), width + 1)[:, :width] = block  # the cast makes non-zero True
        found.append(np.flatnonzero(flat[1:] != flat[:-1]) + first * (width + 1))
    return np.concatenate(found)


def _edges_on_device(mask: Tensor) -> Ints:
    framed = torch.nn.functional.pad(_as_flags(mask), (1, 1))
    return (framed[:, 1:] != framed[:, :-1]).flatten().nonzero().flatten().cpu().numpy()


def _as_flags(mask: Tensor) -> Tensor:
    flags = mask.bool()
    if (mask.is_floating_point() or mask.is_complex()) and not torch.equal(flags.to(mask.dtype), mask):
        raise ContractError(
            "a floating-point mask holds only 0 and 1",
            "argument",
            path="mask",
            fix="an additive attention mask keeps the positions where it is 0: pass mask == 0",
        )
    return flags

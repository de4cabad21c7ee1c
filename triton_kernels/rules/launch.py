"""Give a call's tasks to the backend that serves their device."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import backend_for, forced_backend
from ..copies.memory import addressable
from . import reference
from .table import table_of
from .tasks import Operand, Task

# Loading numba takes most of a second, so torch serves a program that only judges a few small batches.
_entries_left_to_torch = 1 << 18
_ENTRIES_PER_TASK = 1 << 10


def judge(tasks: Sequence[Task], device: torch.device) -> Tensor:
    """For each task a row that starts with the first bad row or NO_ROW, and whether a sound mask has a 1.

    On a GPU this is one launch on the current stream, and nothing waits for it.
    """
    operands: set[Operand | None] = set()
    for task in tasks:
        operands.update((task.subject, task.mask, task.other))
    tensors = [operand.values for operand in operands if operand]
    kernel = _choose_kernel(device, tensors) if addressable(tensors) else None
    if kernel is None:
        return reference.judge(tasks)
    # Cutting the verdicts out of the table would cost a GPU a further launch.
    table: Tensor = kernel(table_of(tasks), device)
    return table


def _choose_kernel(device: torch.device, tensors: list[Tensor]) -> Callable[..., Any] | None:
    global _entries_left_to_torch  # noqa: PLW0603
    forced = forced_backend()
    backend = backend_for(device, forced)
    if backend == "triton":
        from .gpu import judge_table

        return judge_table
    if backend == "cpu" and not forced and _entries_left_to_torch > 0:
        _entries_left_to_torch -= sum(tensor.numel() + _ENTRIES_PER_TASK for tensor in tensors)
        if _entries_left_to_torch > 0:
            return None
    return _numba_kernel(forced == "cpu") if backend == "cpu" else None


@functools.cache
def _numba_kernel(required: bool) -> Callable[..., Any] | None:
    try:
        from .cpu import judge_table
    except ImportError as error:  # numba refuses a NumPy newer than itself
        if required:
            raise
        warnings.warn(f"numba does not load, so batchpact judges values with torch: {error}", stacklevel=2)
        return None
    return judge_table

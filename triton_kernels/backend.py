"""Choose which implementation of a kernel serves a device."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import Literal, cast, get_args

import torch

Backend = Literal["triton", "cpu", "torch"]


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def forced_backend() -> Backend | None:
    """The backend that BATCHPACT_BACKEND names, if any."""
    name = os.environ.get("BATCHPACT_BACKEND")
    if not name:
        return None
    if name not in get_args(Backend):
        raise ValueError(f"BATCHPACT_BACKEND is {name!r}; use one of {', '.join(get_args(Backend))}")
    return cast(Backend, name)


def choose_backend(device: torch.device) -> Backend:
    """The backend for tensors on `device`."""
    if torch.compiler.is_compiling():
        return "torch"
    if forced := forced_backend():
        return forced
    if device.type == "cuda" and _installed("triton"):
        return "triton"
    if device.type == "cpu" and _installed("numba"):
        return "cpu"
    return "torch"

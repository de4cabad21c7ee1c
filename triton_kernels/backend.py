"""Choose which implementation of a kernel serves a device."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from typing import Literal, cast, get_args

import torch

Backend = Literal["triton", "cpu", "torch"]

_PACKAGES = {"triton": "triton", "cpu": "numba"}
_VARIABLE = "BATCHPACT_BACKEND"
_KEY = os.fsencode(_VARIABLE) if os.supports_bytes_environ else _VARIABLE
CPU = torch.device("cpu")


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def forced_backend() -> Backend | None:
    """The backend that BATCHPACT_BACKEND names, if any."""
    environ = os.environ
    # Every small call asks. A miss costs two exceptions in `os.environ`, and none in the dict behind it.
    if _KEY not in getattr(environ, "_data", (_KEY,)):
        return None
    if not (name := environ.get(_VARIABLE)):
        return None
    if name not in get_args(Backend):
        raise ValueError(f"BATCHPACT_BACKEND is {name!r}; use one of {', '.join(get_args(Backend))}")
    return cast(Backend, name)


def interpreting() -> bool:
    """Whether Triton runs kernels on the host, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def device_type(device: torch.device) -> str:
    """`device.type`, which torch formats anew each time, at a cost that shows in a small call on the CPU."""
    return "cpu" if device is CPU or device == CPU else device.type


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording the work for `device`. It will replay none of the host's."""
    return device_type(device) == "cuda" and torch.cuda.is_current_stream_capturing()


def choose_backend(device: torch.device) -> Backend:
    """The backend for tensors on `device`."""
    return "torch" if torch.compiler.is_compiling() else backend_for(device, forced_backend())


def backend_for(device: torch.device, forced: Backend | None) -> Backend:
    """A forced backend serves the devices that it can reach."""
    if forced == "torch":
        return "torch"
    if forced and not _installed(_PACKAGES[forced]):
        package = _PACKAGES[forced]
        raise ImportError(f"BATCHPACT_BACKEND={forced} needs {package}: pip install {package}")
    if device_type(device) == "cpu":
        if forced == "triton" and interpreting():
            return "triton"
        return "cpu" if _installed("numba") else "torch"
    # The interpreter would follow a GPU's addresses on the host.
    if device.type == "cuda" and forced != "cpu" and _installed("triton") and not interpreting():
        return "triton"
    return "torch"

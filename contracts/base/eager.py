"""Keep the operations out of compiled graphs, since they work on the host, and out of autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_is_autocasting = torch._C._is_any_autocast_enabled


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, applied only when compiling: it imports the compiler, which takes seconds."""

    def uncast(*args: P.args, **kwargs: P.kwargs) -> R:
        # Autocast makes torch.cat and torch.stack refuse every float narrower than float32 but its own.
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_compiling():
            return (uncast if _is_autocasting() else function)(*args, **kwargs)
        uncompiled: Callable[P, R] = torch.compiler.disable(uncast)  # type: ignore[no-untyped-call]
        return uncompiled(*args, **kwargs)

    return call

"""Compile with numba, through its cache on disk where that works."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def compile_loop(function: Callable[..., Any], signature: str, *, nogil: bool = False) -> Callable[..., Any]:
    compiled: Callable[..., Any]
    try:
        compiled = numba.njit(signature, nogil=nogil, cache=True)(function)
    # A cache that can't be written raises OSError or RuntimeError, and a damaged one whatever pickle does.
    # A fault in the function itself is raised again below.
    except Exception:
        compiled = numba.njit(signature, nogil=nogil)(function)
    return compiled

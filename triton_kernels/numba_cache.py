"""Compile with numba, through its cache on disk where that works."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def compile_loop(function: Callable[..., Any], signature: str, *, nogil: bool = False) -> Callable[..., Any]:
    compiled: Callable[..., Any]
    try:
        compiled = numba.njit(signature, nogil=nogil, cache=True)(_named_by_sources(function))
    # A cache that can't be written raises OSError or RuntimeError, and a damaged one whatever pickle does.
    # A fault in the function itself is raised again below.
    except Exception:
        compiled = numba.njit(signature, nogil=nogil)(function)
    return compiled


def _named_by_sources(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy whose name, and so its cache file, changes with any module in its folder.

    numba watches only the function's own file, but compiles in the helpers and constants of the others.
    """
    sources = sorted(Path(function.__code__.co_filename).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    named = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    named.__qualname__ = f"{function.__qualname__}_{digest[:16]}"
    return named

"""The segment copy in numba."""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .segments import (
    ENTRIES,
    IS_FILL,
    LINES,
    PATTERN_BYTES,
    SOURCE,
    SOURCE_PITCH,
    TARGET,
    TARGET_PITCH,
    WIDTH,
    Ints,
)

# A thread costs about as much as copying this many bytes. The sum of both costs is least when the thread
# count is the square root of their ratio.
THREAD_COST_BYTES = 2 << 20


@intrinsic  # type: ignore[untyped-decorator]
def _memcpy(_typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def _store(_typing: Any, target: Any, value: Any) -> Any:
    """Write an integer of any width at an address of any alignment."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.PointerType(args[1].type)), align=1)

    return numba.void(numba.int64, value), emit


def _copy_bytes(table: Ints, begin: int, end: int) -> None:
    """Move the bytes `[begin, end)`, counted through all the segments."""
    for segment in range(table.shape[1]):
        width = table[WIDTH, segment]
        size = table[LINES, segment] * width
        first = table[ENTRIES, segment] - size
        # Threads meet on a multiple of the pattern, which is never inside an element.
        position = max(begin - first, 0) & -PATTERN_BYTES
        stop = size if end - first >= size else (end - first) & -PATTERN_BYTES
        if begin - first >= size or position >= stop:
            continue
        source, source_pitch = table[SOURCE, segment], table[SOURCE_PITCH, segment]
        line, column = divmod(position, width) if position else (0, 0)
        while position < stop:
            count = min(width - column, stop - position)
            target = table[TARGET, segment] + line * table[TARGET_PITCH, segment] + column
            if table[IS_FILL, segment]:
                for pair in range(count // PATTERN_BYTES):
                    _store(target + pair * PATTERN_BYTES, source)
                    _store(target + pair * PATTERN_BYTES + 8, source_pitch)
                # Only elements of 8 bytes or fewer leave a tail, and their pattern's halves are equal.
                for byte in range(count & -PATTERN_BYTES, count):
                    _store(target + byte, numba.uint8(source >> (byte % 8 * 8)))
            else:
                _memcpy(target, source + line * source_pitch + column, count)
            position += count
            line, column = line + 1, 0


_SIGNATURE = "void(int64[:, ::1], int64, int64)"
try:
    _copy_bytes_kernel = numba.njit(_SIGNATURE, nogil=True, cache=True)(_copy_bytes)
except (RuntimeError, OSError):  # there is nowhere to write the cache
    _copy_bytes_kernel = numba.njit(_SIGNATURE, nogil=True)(_copy_bytes)


def copy_segments(table: Ints, device: torch.device) -> None:
    """Copy on up to `torch.get_num_threads()` threads of our own, as numba's pools don't survive fork."""
    total = int((table[LINES] * table[WIDTH]).cumsum(out=table[ENTRIES])[-1])
    shares = max(1, min(torch.get_num_threads(), math.isqrt(total // THREAD_COST_BYTES)))
    own, *others = itertools.pairwise(total * share // shares for share in range(shares + 1))
    started = []
    try:
        for begin, end in others:
            thread = threading.Thread(target=_copy_bytes_kernel, args=(table, begin, end))
            thread.start()
            started.append(thread)
        _copy_bytes_kernel(table, *own)
    finally:
        # The tensors must not be freed under a thread that is still writing.
        for thread in started:
            thread.join()

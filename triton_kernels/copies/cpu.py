"""The segment copy in numba."""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..numba_cache import compile_loop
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
# With its source, a copy this large outgrows a core's share of the cache. Storing past the cache saves
# reading the target, which is about what it costs a caller who reads the output at once.
STREAMING_BYTES = 3 << 20
CACHE_LINE = 64
# The hardware takes about this far to notice a new stream of reads.
PREFETCH_BYTES = 2048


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


@intrinsic  # type: ignore[untyped-decorator]
def _stream_cache_line(_typing: Any, target: Any, source: Any) -> Any:
    """Copy to an aligned cache line, with a non-temporal store."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = ir.PointerType(ir.VectorType(cgutils.int8_t, CACHE_LINE))
        target, source = (builder.inttoptr(address, pointer) for address in args)
        store = builder.store(builder.load(source, align=1), target, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))

    return numba.void(numba.int64, numba.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def _fence(_typing: Any) -> Any:
    """Make non-temporal stores visible to other threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), emit


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_typing: Any, address: Any) -> Any:
    """A hint, which can't fault."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        read, nearest_cache, data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        builder.call(prefetch, [builder.inttoptr(args[0], cgutils.voidptr_t), read, nearest_cache, data])

    return numba.void(numba.int64), emit


@register_jitable  # type: ignore[untyped-decorator]
def _fill(target: int, count: int, low: int, high: int) -> None:
    for pair in range(count // PATTERN_BYTES):
        _store(target + pair * PATTERN_BYTES, low)
        _store(target + pair * PATTERN_BYTES + 8, high)
    # Only elements of 8 bytes or fewer leave a tail, and their pattern's halves are equal.
    for byte in range(count & -PATTERN_BYTES, count):
        _store(target + byte, numba.uint8(low >> (byte % 8 * 8)))


@register_jitable  # type: ignore[untyped-decorator]
def _stream(target: int, source: int, count: int) -> None:
    head = min(-target % CACHE_LINE, count)
    tail = count - (count - head) % CACHE_LINE
    _memcpy(target, source, head)
    for offset in range(head, tail, CACHE_LINE):
        _stream_cache_line(target + offset, source + offset)
    _memcpy(target + tail, source + tail, count - tail)


def _copy_bytes(table: Ints, begin: int, end: int, streaming: bool) -> None:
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
        following = min(segment + 1, table.shape[1] - 1)
        ahead_bytes = 0 if table[IS_FILL, following] else min(table[WIDTH, following], PREFETCH_BYTES)
        while position < stop:
            count = min(width - column, stop - position)
            target = table[TARGET, segment] + line * table[TARGET_PITCH, segment] + column
            if table[IS_FILL, segment]:
                _fill(target, count, source, source_pitch)
            elif streaming and count >= 4 * CACHE_LINE:
                if line < table[LINES, following]:
                    ahead = table[SOURCE, following] + line * table[SOURCE_PITCH, following]
                    for offset in range(0, ahead_bytes, CACHE_LINE):
                        _prefetch(ahead + offset)
                _stream(target, source + line * source_pitch + column, count)
            else:
                _memcpy(target, source + line * source_pitch + column, count)
            position += count
            line, column = line + 1, 0
    _fence()


_copy_bytes_kernel = compile_loop(_copy_bytes, "void(int64[:, ::1], int64, int64, boolean)", nogil=True)


def copy_segments(table: Ints, device: torch.device) -> None:
    """Copy on up to `torch.get_num_threads()` threads of our own, as numba's pools don't survive fork."""
    total = np.add.accumulate(table[LINES] * table[WIDTH], out=table[ENTRIES]).item(-1)
    shares = max(1, min(torch.get_num_threads(), math.isqrt(total // THREAD_COST_BYTES)))
    streaming, started = total >= STREAMING_BYTES, []
    if shares == 1:
        _copy_bytes_kernel(table, 0, total, streaming)
        return
    own, *others = itertools.pairwise(total * share // shares for share in range(shares + 1))
    try:
        for begin, end in others:
            thread = threading.Thread(target=_copy_bytes_kernel, args=(table, begin, end, streaming))
            thread.start()
            started.append(thread)
        _copy_bytes_kernel(table, *own, streaming)
    finally:
        # The tensors must not be freed under a thread that is still writing.
        for thread in started:
            thread.join()

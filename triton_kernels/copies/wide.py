"""Copy or fill one run of bytes in aligned 16-byte accesses, wherever it begins and ends.

A run's body is stored in aligned words. Where source and target are out of step, each word is shifted
together from two aligned words of the source. The few bytes at either end move singly, so no byte outside
the run is read or written, and neighbouring runs can't race.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import triton
import triton.language as tl

# What one program moves at most. Finding its place costs it a search, which this spreads thin.
TILE_BYTES = 16 << 10
# One warp a program, so that a short run idles few threads. There is no floating point here, but Triton 3.9
# warns unless fusion is set.
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}
# Four words, and so up to eight loads in flight, for each of 32 threads.
_WORDS = tl.constexpr(128)
# An end holds at most 15 bytes up to the source's word, and 15 more up to the target's.
_EDGE = tl.constexpr(32)


@triton.jit
def _edges(head, words, size):
    """The places of the bytes before and after the body, and which of those places are in use."""
    lane = tl.arange(0, 2 * _EDGE)
    place = tl.where(lane < _EDGE, lane, head + words * 16 + lane - _EDGE)
    return place, place < tl.where(lane < _EDGE, head, size)


@triton.jit
def _halves(address):
    """Pointers to both halves of each of the first words at an aligned address."""
    first_ptr = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)
    return first_ptr + (tl.arange(0, _WORDS)[:, None] * 2 + tl.arange(0, 2)[None, :])


@triton.jit
def _shifted(word, following, shift):
    """The 16 bytes that begin `shift` bytes into each `word`."""
    a, b = tl.split(word)
    c, d = tl.split(following)
    low, middle, high = tl.where(shift < 8, a, b), tl.where(shift < 8, b, c), tl.where(shift < 8, c, d)
    # A shift by 64 is undefined, so the shift to the left takes two steps.
    right, left = ((shift & 7) * 8).to(tl.uint64), (63 - (shift & 7) * 8).to(tl.uint64)
    return tl.join((low >> right) | (middle << 1 << left), (middle >> right) | (high << 1 << left))


@triton.jit
def copy_run(source, target, size):
    """Copy `size` bytes, from 0 to a tile's worth, between two int64 addresses."""
    size = size.to(tl.int32)
    skip = ((0 - source) & 15).to(tl.int32)
    shift = ((source - target) & 15).to(tl.int32)
    head = tl.minimum(skip + shift, size)
    words = tl.maximum(((size - skip) >> 4) - tl.minimum(shift, 1), 0)
    place, is_edge = _edges(head, words, size)
    edge = tl.load(source.to(tl.pointer_type(tl.uint8)) + place, mask=is_edge)
    done = words * 0
    while done < words:
        live = tl.arange(0, _WORDS)[:, None] < words - done
        source_ptrs = _halves(source + (skip + done * 16))
        data = tl.load(source_ptrs, mask=live)
        if shift != 0:
            data = _shifted(data, tl.load(source_ptrs + 2, mask=live), shift)
        tl.store(_halves(target + (head + done * 16)), data, mask=live)
        done += _WORDS
    # Stored last, so that the body's loads don't wait for this one.
    tl.store(target.to(tl.pointer_type(tl.uint8)) + place, edge, mask=is_edge)


@triton.jit
def fill_run(low, high, target, size):
    """Fill `size` bytes with a pattern of two int64 halves, which repeats at each multiple of 16."""
    size = size.to(tl.int32)
    head = tl.minimum(((0 - target) & 15).to(tl.int32), size)
    words = (size - head) >> 4
    place, is_edge = _edges(head, words, size)
    byte = ((target & 15).to(tl.int32) + place) & 15
    edge = tl.where(byte < 8, low, high) >> ((byte & 7) * 8).to(tl.int64)
    tl.store(target.to(tl.pointer_type(tl.uint8)) + place, edge.to(tl.uint8), mask=is_edge)
    pattern = tl.where(tl.arange(0, 2)[None, :] == 0, low, high).to(tl.uint64)
    done = words * 0
    while done < words:
        live = tl.arange(0, _WORDS)[:, None] < words - done
        tl.store(_halves(target + (head + done * 16)), pattern, mask=live)
        done += _WORDS

"""Compare two buffers of one type and length by their bits, a block at a time."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from .per_dumps import Buffer, DumpError

# Large enough that reading runs at the speed of the disk, small enough to unpack around a lone difference.
_BLOCK_ENTRIES = 1 << 14
_SIGN = 1 << 31
_INFINITY = 0x7F80_0000


@dataclass(frozen=True)
class Entry:
    value: float
    bits: str

    @classmethod
    def read(cls, raw: bytes, code: str) -> Entry:
        (value,) = struct.unpack(f"<{code}", raw)
        # Nine digits tell any two float32s apart.
        return cls(float(f"{value:.9g}") if code == "f" else value, f"0x{raw[::-1].hex()}")

    def as_json(self) -> dict[str, object]:
        return {"value": self.value if math.isfinite(self.value) else str(self.value), "bits": self.bits}

    def __str__(self) -> str:
        return f"{self.value} ({self.bits})" if isinstance(self.value, float) else str(self.value)


@dataclass(frozen=True)
class Difference:
    index: int
    a: Entry
    b: Entry


@dataclass
class Spread:
    """How many entries differ, and by how much at most: in ulps for floats, where neither is NaN."""

    differing: int = 0
    max_distance: int = 0
    with_nan: int = 0


def _differing_blocks(a: Buffer, b: Buffer, entries: range) -> Iterator[tuple[int, bytes, bytes]]:
    with a.path.open("rb") as file_a, b.path.open("rb") as file_b:
        file_a.seek(entries.start * a.width)
        file_b.seek(entries.start * a.width)
        for start in entries[::_BLOCK_ENTRIES]:
            size = min(_BLOCK_ENTRIES, entries.stop - start) * a.width
            block_a, block_b = file_a.read(size), file_b.read(size)
            if len(block_a) != size or len(block_b) != size:
                raise DumpError(f"{(a if len(block_a) != size else b).path} shrank while it was being read")
            if block_a != block_b:
                yield start, block_a, block_b


def first_difference(a: Buffer, b: Buffer, entries: range) -> Difference | None:
    for start, block_a, block_b in _differing_blocks(a, b, entries):
        index = operator.indexOf(map(operator.ne, block_a, block_b), True) // a.width
        raw = slice(index * a.width, (index + 1) * a.width)
        return Difference(start + index, Entry.read(block_a[raw], a.code), Entry.read(block_b[raw], a.code))
    return None


def _is_plain(block: bytes) -> bool:
    """Whether the float32s are all far from NaN and not negative, so that their bits count ulps."""
    top_bytes = block[3::4]
    return top_bytes.isascii() and 0x7F not in top_bytes


def _rank(bits: int) -> int:
    """Neighbouring floats have neighbouring ranks, -0.0 and 0.0 included."""
    return _SIGN - 1 - bits if bits & _SIGN else bits


def spread(a: Buffer, b: Buffer, entries: range) -> Spread:
    result = Spread()
    for _, block_a, block_b in _differing_blocks(a, b, entries):
        layout = f"<{len(block_a) // a.width}{a.code.replace('f', 'I')}"
        words_a, words_b = struct.unpack(layout, block_a), struct.unpack(layout, block_b)
        if a.code == "f" and not (_is_plain(block_a) and _is_plain(block_b)):
            pairs = [(x, y) for x, y in zip(words_a, words_b, strict=True) if x != y]
            gaps = [_rank(x) - _rank(y) for x, y in pairs if max(x & ~_SIGN, y & ~_SIGN) <= _INFINITY]
            result.differing += len(pairs)
            result.with_nan += len(pairs) - len(gaps)
        else:
            gaps = list(filter(None, map(operator.sub, words_a, words_b)))
            result.differing += len(gaps)
        result.max_distance = max(result.max_distance, max(gaps, default=0), -min(gaps, default=0))
    return result


def is_reordering(a: Buffer, b: Buffer) -> bool:
    """Whether both hold the same entries, by sums of 64-bit hashes: sorting would need them all in memory."""
    balance = 0
    for _, block_a, block_b in _differing_blocks(a, b, range(a.entries)):
        balance += sum(map(hash, struct.iter_unpack(f"{a.width}s", block_a)))
        balance -= sum(map(hash, struct.iter_unpack(f"{a.width}s", block_b)))
    return balance == 0

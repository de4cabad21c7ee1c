"""Read small integer tensors on the host, without waiting for a GPU twice for the same numbers.

A copy of a device tensor is trusted while the tensor's version counter stands. A copy of a CPU tensor is
compared with the tensor's memory, since writes through NumPy or `.data` leave the counter alone.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Ints

INTEGER_DTYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)

# A window on memory that does not own it. ctypes would be slow to make a new class for each length.
_Memory = ctypes.c_char * (sys.maxsize // 2)


class HostCopy:
    """A tensor's numbers, and what it takes to tell that they are still current."""

    __slots__ = ("address", "array", "dtype", "lengths", "memory", "owner", "shape", "snapshot", "version")

    address: int
    shape: torch.Size
    dtype: torch.dtype
    version: int
    memory: memoryview
    snapshot: bytes | None

    def __init__(self, array: Ints) -> None:
        array.setflags(write=False)
        self.array = array
        # The rows' lengths, once the numbers have been checked as offsets.
        self.lengths: Ints | None = None
        self.owner: weakref.ref[Tensor] | None = None


# By id(tensor). Single dict operations are atomic, and a lost race only repeats a read.
_copies: dict[int, HostCopy] = {}
_prefetched: contextvars.ContextVar[dict[int, HostCopy] | None] = contextvars.ContextVar(
    "batchpact_prefetched", default=None
)


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _to_host(tensors: Sequence[Tensor]) -> list[Ints]:
    """Fetch tensors, from however many devices, with one transfer to the host."""
    device = tensors[0].device
    flat = [tensor.reshape(-1).to(device, torch.int64) for tensor in tensors]
    joined = torch.cat(flat).cpu().numpy()
    pieces = np.split(joined, np.cumsum([len(piece) for piece in flat[:-1]], dtype=np.int64))
    return [piece.reshape(tensor.shape).copy() for piece, tensor in zip(pieces, tensors, strict=True)]


def current_copy(tensor: Tensor) -> HostCopy | None:
    copy = _copies.get(id(tensor))
    if copy is None or tensor.data_ptr() != copy.address:
        return None
    if tensor.shape != copy.shape or tensor.dtype is not copy.dtype:
        return None
    if copy.snapshot is None:
        return copy if tensor._version == copy.version else None
    # startswith is a memcmp that accepts any buffer.
    return copy if tensor.is_contiguous() and copy.snapshot.startswith(copy.memory) else None


def is_at_hand(tensor: Tensor) -> bool:
    """Whether reading the tensor's numbers would wait for no device."""
    return _on_host(tensor) or current_copy(tensor) is not None


def remember(tensor: Tensor, array: Ints) -> HostCopy:
    """Note that `tensor` holds `array`, which becomes read-only."""
    copy, key = HostCopy(array), id(tensor)
    on_host = _on_host(tensor)
    if type(tensor) is not Tensor or not (tensor.is_contiguous() if on_host else not tensor.is_inference()):
        _copies.pop(key, None)
        return copy
    copy.address, copy.shape, copy.dtype = tensor.data_ptr(), tensor.shape, tensor.dtype
    if on_host:
        copy.memory = memoryview(_Memory.from_address(copy.address))[: tensor.nbytes]
        copy.snapshot = copy.memory.tobytes()
    else:
        copy.snapshot, copy.version = None, tensor._version
    forget = _copies.pop
    copy.owner = weakref.ref(tensor, lambda _: forget(key, None))
    _copies[key] = copy
    return copy


def host_copy(tensor: Tensor) -> HostCopy:
    if copy := current_copy(tensor):
        return copy
    if _on_host(tensor):
        return remember(tensor, tensor.to(torch.int64, copy=True).numpy())
    if (prefetched := _prefetched.get()) and (copy := prefetched.get(id(tensor))):
        return copy
    return remember(tensor, _to_host([tensor])[0])


@contextlib.contextmanager
def prefetch(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Fetch in one transfer every device integer tensor that has no current copy.

    Inference tensors have no version counter, so their copies last only for the block, which must not
    write to them.
    """
    outer = _prefetched.get() or {}
    missing = {
        id(tensor): tensor
        for tensor in tensors
        if not (_on_host(tensor) or tensor.is_meta or id(tensor) in outer)
        and tensor.dtype in INTEGER_DTYPES
        and not current_copy(tensor)
    }
    if not missing:
        yield
        return
    arrays = _to_host(list(missing.values()))
    copies = {
        key: remember(tensor, array) for (key, tensor), array in zip(missing.items(), arrays, strict=True)
    }
    # `missing` keeps the tensors alive, and so their ids taken, until the block ends.
    token = _prefetched.set(outer | {key: copy for key, copy in copies.items() if copy.owner is None})
    try:
        yield
    finally:
        _prefetched.reset(token)

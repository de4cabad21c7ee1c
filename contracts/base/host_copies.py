"""Read small integer tensors on the host, waiting for a GPU once in a call.

A collective, a custom kernel and a write through NumPy or `.data` all leave a tensor's version counter alone.
So a copy of a CPU tensor is compared with the tensor's memory, and a copy of a device tensor lasts for one
`prefetch` block. The counter is believed only where nothing can be read: on the meta device, and while a CUDA
graph is being captured.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.backend import capturing
from ...triton_kernels.copies import Ints, is_freed, mesh_of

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
_prefetched: contextvars.ContextVar[Mapping[int, HostCopy]] = contextvars.ContextVar(
    "batchpact_prefetched", default=types.MappingProxyType({})
)


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _to_host(tensors: Sequence[Tensor]) -> list[Ints]:
    """Fetch tensors, from however many devices, with one transfer to the host."""
    if len(tensors) == 1:
        return [tensors[0].to("cpu", torch.int64, copy=True).numpy()]
    device = tensors[0].device
    flat = [tensor.reshape(-1).to(device, torch.int64) for tensor in tensors]
    joined = torch.cat(flat).cpu().numpy()
    pieces = np.split(joined, np.cumsum([len(piece) for piece in flat[:-1]], dtype=np.int64))
    return [piece.reshape(tensor.shape).copy() for piece, tensor in zip(pieces, tensors, strict=True)]


def current_copy(tensor: Tensor) -> HostCopy | None:
    if not _on_host(tensor):
        if copy := _prefetched.get().get(id(tensor)):
            return copy
        if not (tensor.is_meta or capturing(tensor.device)):
            return None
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
    return remember(tensor, _to_host([tensor])[0])


@contextlib.contextmanager
def prefetch(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Fetch in one transfer every device integer tensor that has no current copy.

    The copies last for the block, which must not write to these tensors.
    """
    missing = {
        id(tensor): tensor
        for tensor in tensors
        if not (is_at_hand(tensor) or tensor.is_meta)
        and tensor.dtype in INTEGER_DTYPES
        and mesh_of(tensor) is None
        and not is_freed(tensor)
    }
    if not missing:
        yield
        return
    arrays = _to_host(list(missing.values()))
    copies = {
        key: remember(tensor, array) for (key, tensor), array in zip(missing.items(), arrays, strict=True)
    }
    # `missing` keeps the tensors alive, and so their ids taken, until the block ends.
    token = _prefetched.set({**_prefetched.get(), **copies})
    try:
        yield
    finally:
        _prefetched.reset(token)

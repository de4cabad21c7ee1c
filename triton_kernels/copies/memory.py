"""Allocate outputs, and send host tables to a device."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from ..backend import backend_for, capturing, device_type, forced_backend

# Below two huge pages, a buffer may hold no aligned one.
HUGE_BYTES = 4 << 20
# A GPU copies about this much in the few microseconds that the host takes to plan for one tensor.
GPU_BYTES_PER_TENSOR = 8 << 20

# index_select lacks these dtypes for some shapes.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def allocate(shape: Sequence[int], like: Tensor) -> Tensor:
    """`torch.empty`. Filling a large tensor is bound by page faults, so those ask for huge pages."""
    out = like.new_empty(shape)
    if out.nbytes >= HUGE_BYTES and out.is_cpu and (madvise := _madvise()):
        skip = -out.data_ptr() % mmap.PAGESIZE
        madvise(out.data_ptr() + skip, out.nbytes - skip, getattr(mmap, "MADV_HUGEPAGE"))  # noqa: B009
    return out


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy of `array` on `device`, made without waiting for a GPU's queued work."""
    if (kind := device_type(device)) != "cuda":
        copy = torch.from_numpy(array.copy())
        return copy if kind == "cpu" else copy.to(device)
    if capturing(device):
        raise RuntimeError(
            "this operation takes indices or offsets from the host, which a CUDA graph can't replay: "
            "call it outside the capture"
        )
    # torch reuses pinned memory only once the stream has passed the copy.
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu", pin_memory=True)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def mesh_of(value: object) -> Any:
    """A DTensor's device mesh, else None. Importing DTensor to ask would take a second."""
    return (
        getattr(value, "device_mesh", None)
        if type(value) is not Tensor and isinstance(value, Tensor)
        else None
    )


def home_of(tensor: Tensor) -> Any:
    """What tensors must have in common to be joined: a device, or a DTensor's mesh."""
    return tensor.device if type(tensor) is Tensor or (mesh := mesh_of(tensor)) is None else mesh


def is_spread(tensor: Any) -> bool:
    """Whether this is a DTensor of which each rank holds only a share."""
    return mesh_of(tensor) is not None and not all(place.is_replicate() for place in tensor.placements)


def beside(model: object, tensor: Tensor) -> Tensor:
    """A tensor that every rank made alike, as one that torch will combine with `model`."""
    mesh = mesh_of(model)
    return tensor if mesh is None else type(model).from_local(tensor, mesh)  # type: ignore[attr-defined]


def addressable(tensors: Sequence[Tensor]) -> bool:
    """Whether copying these tensors' bytes copies all there is to them, backward gradients apart."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._is_tracing():
        return False
    may_be_dual = forward_ad._current_level >= 0
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            return False
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return False
        # Autograd hands out zeros that have no memory, as the gradient of sgn for one.
        # For batched gradients it hands out wrappers, which have none either.
        if tensor._is_zerotensor() or not torch._C._has_storage(tensor):
            return False
        if may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            return False
    return True


def triton_reaches(tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors lie on one device, where a Triton kernel may now be given their addresses."""
    device = tensors[0].device
    return (
        backend_for(device, forced_backend()) == "triton"
        and all(tensor.device == device for tensor in tensors)
        and addressable(tensors)
        and not capturing(device)
    )


def need_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """torch's, for the dtypes that it leaves out too."""
    try:
        return tensor.index_select(dim, index)
    except RuntimeError:
        if (dtype := tensor.dtype) not in _SIGNED:
            raise
    return tensor.view(_SIGNED[dtype]).index_select(dim, index).view(dtype)

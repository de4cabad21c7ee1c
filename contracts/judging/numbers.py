"""Tensors, arrays, lists and plain numbers, as tensors that the rule kernels can read."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.masked import MaskedTensor

from ...triton_kernels.copies import is_freed, mesh_of
from ...triton_kernels.rules import DTYPES
from ..values import MAX_DEPTH, is_lazy, show, tensor_view

_NUMBERS = (numbers.Real, np.bool_)
_HOST = torch.device("cpu")


class NotNumbersError(Exception):
    """Its argument says what the value is instead."""


class FreedError(NotNumbersError):
    """A tensor has its shape but no memory, as after offloading. Whatever read it would crash."""


def cells_of(value: Any) -> Sequence[Any] | None:
    """The items of a list or an array of objects. None for any other value."""
    if isinstance(value, Tensor):  # the commonest value, and slow to tell from a Sequence
        return None
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object and value.ndim else None
    return value if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) else None


def are_numbers(cells: Sequence[Any]) -> bool:
    return all(issubclass(cls, _NUMBERS) or cls is type(None) for cls in set(map(type, cells)))


def without_none(value: Any, number: float, depth: int = 0) -> Any:
    """The same lists, with this number for each None among numbers."""
    if (cells := cells_of(value)) is None or depth > MAX_DEPTH:
        return value
    if are_numbers([cell for cell in cells if getattr(cell, "ndim", 1)]):  # 0-d tensors count too
        return [number if cell is None else cell for cell in cells]
    return [without_none(cell, number, depth + 1) for cell in cells]


def as_tensor(value: Any, *, may_flatten: bool = False, depth: int = 0) -> Tensor:
    """A view where there can be one. None among numbers is NaN.

    With `may_flatten`, lists of unequal shapes are laid end to end, and a mapping stands for its values.
    """
    if isinstance(value, Tensor):
        return readable(value)
    if may_flatten and isinstance(value, Mapping):
        value = [each for each in value.values() if each is not None]
    if (cells := cells_of(value)) is None:
        if isinstance(value, np.ndarray) and value.dtype != object:
            return _of_array(value)
        if isinstance(value, _NUMBERS):
            return _of_numbers([value])[0]
        raise NotNumbersError(f"{show(value)}, whose data is elsewhere" if is_lazy(value) else show(value))
    if are_numbers(cells):
        return _of_numbers(cells)
    if depth > MAX_DEPTH:
        raise NotNumbersError(f"lists that nest more than {MAX_DEPTH} levels deep")
    parts = alike(
        [as_tensor(np.nan if c is None else c, may_flatten=may_flatten, depth=depth + 1) for c in cells]
    )
    if len({part.shape for part in parts}) == 1:
        return torch.stack(parts)
    if not may_flatten:
        raise NotNumbersError("lists of unequal shapes inside one row")
    return torch.cat([part.reshape(-1) for part in parts])


def alike(parts: list[Tensor]) -> list[Tensor]:
    """The tensors on one device and of one dtype. One that is empty has no say in the dtype."""
    dtypes = {part.dtype for part in parts if part.numel()}
    is_whole = not any(dtype.is_floating_point or dtype is torch.uint64 for dtype in dtypes)
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else torch.int64 if is_whole else torch.float64
    device = farthest(parts)
    return [part.to(device, dtype) for part in parts]


def farthest(tensors: Sequence[Tensor]) -> torch.device:
    """Where tensors meet: on a device if one is there, since the way back to the host is a wait."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return _HOST


def require_memory(tensor: Tensor) -> None:
    if is_freed(tensor) and not tensor._is_zerotensor():  # autograd keeps some zeros in no memory
        raise FreedError(f"{show(tensor)}, whose storage has been freed")


def readable(tensor: Tensor) -> Tensor:
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise NotNumbersError(show(tensor) if tensor.is_nested else f"a {tensor.layout} tensor")
    if tensor.is_meta:
        raise NotNumbersError("a tensor on the meta device")
    if type(tensor) is not Tensor:
        if mesh_of(tensor) is not None:
            raise NotNumbersError("a DTensor; check its .to_local()")
        if isinstance(tensor, (FakeTensor, MaskedTensor)):
            raise NotNumbersError(f"a {type(tensor).__name__}")
    require_memory(tensor)
    if tensor.requires_grad or tensor.is_neg() or forward_ad._current_level >= 0:
        tensor = tensor.detach().resolve_neg()
    if tensor.dtype in DTYPES:
        return tensor
    if tensor.is_quantized:
        return tensor.dequantize()
    if not tensor.is_floating_point() or "x2" in str(tensor.dtype):  # the latter packs two in a byte
        raise NotNumbersError(show(tensor))
    return tensor.to(torch.bfloat16)  # it holds every float of 8 bits


def _of_array(array: np.ndarray[Any, Any]) -> Tensor:
    if np.ma.is_masked(array):
        raise NotNumbersError("an array with masked entries")
    if array.dtype.kind not in "biuf":
        raise NotNumbersError(show(array))
    return tensor_view(array.astype(np.float64) if array.dtype.itemsize > 8 else array)


def _of_numbers(cells: Sequence[Any]) -> Tensor:
    array = np.array(cells)
    try:
        # NumPy takes floats for integers of which only some need an unsigned type.
        if array.dtype.kind == "f" and all(type(cell) is int and cell >= 0 for cell in cells) and len(cells):
            array = np.array(cells, np.uint64)
        return _of_array(array.astype(np.float64) if array.dtype == object else array)
    except OverflowError:
        raise NotNumbersError("a number beyond float64") from None

"""Turn the arguments of replay calls into what the kernels take, and explain the ones they refuse."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...triton_kernels.sum_tree import Longs, Vector, arithmetic, as_bits, on_host
from ..base.errors import ContractError
from ..base.rows import whole_number
from ..values import show

Integers = Tensor | NDArray[np.integer[Any]] | Sequence[int]
Reals = Tensor | NDArray[np.floating[Any]] | NDArray[np.integer[Any]] | Sequence[float]


def integer(name: str, value: Any, low: int, high: int) -> int:
    try:
        if low <= (value := whole_number(value)) <= high:
            return int(value)
    except TypeError:
        pass
    raise _bad_scalar(name, value, f"an integer from {low} to {high}")


def real(name: str, value: Any, low: float, high: float) -> float:
    if type(value) is not float and isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    is_real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if is_real and low <= value <= high:
        return float(value)
    raise _bad_scalar(name, value, f"a number from {low:g} to {high:g}")


def one_of(name: str, value: Any, *choices: object) -> Any:
    if type(value) is type(choices[0]) and value in choices:
        return value
    expected = " or ".join(map(repr, choices))
    raise ContractError("is not a valid value", "argument", path=name, expected=expected, found=show(value))


def _bad_scalar(name: str, value: object, expected: str) -> ContractError:
    found = repr(value) if isinstance(value, numbers.Number | None) else type(value).__name__
    return ContractError("is not a valid value", "argument", path=name, expected=expected, found=found)


class _Kind(NamedTuple):
    description: str
    numpy_kinds: str
    numpy_dtype: type
    # What the kernels read on a GPU. Any other dtype becomes the first.
    torch_dtypes: tuple[torch.dtype, ...]


_INTEGERS = _Kind("integers", "iu", np.int64, (torch.int64,))
_REALS = _Kind(
    "real numbers", "fiu", np.float64, (torch.float64, torch.float32, torch.float16, torch.bfloat16)
)


def integers(name: str, value: Integers, device: torch.device, length: int | None = None) -> Vector:
    return _as_vector(name, value, _INTEGERS, device, length)


def priorities(value: Reals, device: torch.device, length: int) -> Vector:
    return _as_vector("priorities", value, _REALS, device, length)


def _as_vector(name: str, value: Any, vector: _Kind, device: torch.device, length: int | None) -> Vector:
    """What is on a GPU stays there. The rest is copied to an int64 array, reals as the bits of a float64."""
    stays_on_gpu = isinstance(value, Tensor) and value.is_cuda and device.type == "cuda"
    if stays_on_gpu:
        is_real = not (value.is_complex() or value.dtype == torch.bool)
        kind = "f" if value.is_floating_point() else "i" if is_real else "?"
    else:
        value = _as_array(name, value, vector)
        kind = value.dtype.kind
    if value.ndim != 1 or length not in (None, len(value)):
        expected = "one dimension" if length is None else f"shape ({length},)"
        fix = "flatten it" if value.ndim > 1 else "give a sequence with one entry for each slot"
        raise ContractError(
            "has the wrong shape",
            "argument",
            path=name,
            expected=expected,
            found=f"shape {tuple(value.shape)}",
            fix=fix,
        )
    if kind not in vector.numpy_kinds and len(value):
        raise ContractError(
            "has the wrong dtype", "argument", path=name, expected=vector.description, found=str(value.dtype)
        )
    if stays_on_gpu:
        dtype = value.dtype if value.dtype in vector.torch_dtypes else vector.torch_dtypes[0]
        tensor: Tensor = value.detach().to(device, dtype).contiguous()
        return tensor
    array: Longs = value.astype(vector.numpy_dtype, order="C")
    return array if vector is _INTEGERS else array.view(np.int64)


def _as_array(name: str, value: Any, vector: _Kind) -> NDArray[Any]:
    try:
        if isinstance(value, Tensor):
            # NumPy has no bfloat16 or float8.
            is_narrow = value.itemsize < 4 and value.is_floating_point()
            return (value.float() if is_narrow else value).numpy(force=True)
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        expected = f"a tensor, array or list of {vector.description}"
        raise ContractError(
            f"can't be read: {error}", "argument", path=name, expected=expected, found=type(value).__name__
        ) from None


def refuse_entries(
    slots: Vector, priorities: Vector, stamps: Vector | None, *, capacity: int, added: int, limit: float
) -> NoReturn:
    """Name the first entry that made a kernel refuse a write."""
    current = arithmetic.stamp(on_host(slots), capacity, added, added % capacity)
    filled = f"0 to {min(added, capacity) - 1}" if added else "none, before any add"
    require_sound(slots, priorities, stamps, current, capacity=capacity, filled=filled, limit=limit)
    raise AssertionError("the kernel refused a sound write")


def require_sound(
    slots: Vector,
    given_priorities: Vector,
    stamps: Vector | None,
    current: Longs,
    *,
    capacity: int,
    filled: str,
    limit: float,
) -> None:
    """`current` has each slot's stamp, which is negative if it is unfilled. `filled` says which are not."""
    indices, priorities = on_host(slots), on_host(as_bits(given_priorities)).view(np.float64)
    in_range = f"0 to {limit:g}"
    bad_index = functools.partial(_refuse_any, "indices", indices)
    bad_index((indices < 0) | (indices >= capacity), "is out of range", f"0 to {capacity - 1}")
    bad_index(current < 0, "is an unfilled slot", filled, "add rows before updating them")
    bad_priority = functools.partial(_refuse_any, "priorities", priorities)
    bad_priority(np.isnan(priorities), "is NaN", in_range, "look for a diverged loss")
    bad_priority(np.isinf(priorities), "is infinite", in_range, "look for a diverged loss")
    bad_priority(priorities < 0, "is negative", in_range, "take the absolute TD error")
    bad_priority(priorities > limit, "is too large", in_range, "clamp it, or raise max_priority")
    if stamps is not None:
        given = on_host(stamps)
        foreign = ~arithmetic.was_issued(given, current, capacity)
        fix = "pass the indices and stamps of one draw, in one order"
        _refuse_any(
            "stamps", given, foreign, "doesn't belong to its index", "a stamp that its slot has had", fix
        )


def _refuse_any(
    name: str, values: Any, broken: Any, problem: str, expected: str, fix: str | None = None
) -> None:
    if broken.any():
        first, others = int(broken.argmax()), int(broken.sum()) - 1
        problem += f" (and {others} more); nothing was written" if others else "; nothing was written"
        path, found = f"{name}[{first}]", values[first].item()
        raise ContractError(problem, "argument", path=path, expected=expected, found=found, fix=fix)

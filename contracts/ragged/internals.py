"""Every use of the private parts of torch's jagged tensors. The public ones are 100 to 1,000 times slower."""

from __future__ import annotations

import functools
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets

# NestedTensor's attributes are untyped.
JaggedTensor = Any


def is_jagged(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, NestedTensor)


def tagged_dim(tensor: JaggedTensor) -> int:
    """The axis along which torch cuts the rows."""
    dim: int = tensor._ragged_idx
    return dim


def shaped_dim(tensor: JaggedTensor) -> int:
    """The ragged axis of the cached shape: the tag as it was when the tensor was made."""
    for axis, size in enumerate(tensor._size):
        if type(size) is not int:
            return axis
    return tagged_dim(tensor)


def stored_values(tensor: JaggedTensor) -> Tensor:
    """The values, for their dtype, device and shape. Gradients may not flow through them."""
    values: Tensor = tensor._values
    return values


def stored_parts(tensor: JaggedTensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """The stored values, the offsets, the lengths of a tensor with holes, and the tag."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx


def offsets_tensors(tensor: JaggedTensor) -> tuple[Tensor, ...]:
    """What must be read on the host to check `tensor`."""
    return (tensor._offsets,) if tensor._lengths is None else (tensor._offsets, tensor._lengths)


def cached_extremes(tensor: JaggedTensor) -> tuple[int | None, int | None]:
    """The shortest and longest length, where torch has them cached."""
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


def connected_values(tensor: JaggedTensor) -> Tensor:
    """The values, through which gradients reach `tensor`."""
    values: Tensor = tensor._values
    if torch.is_grad_enabled():
        with torch._C.DisableTorchFunctionSubclass():
            requires_grad = tensor.requires_grad
        if requires_grad:
            is_stale = shaped_dim(tensor) != tensor._ragged_idx
            return cast(Tensor, _RetaggedValues.apply(tensor) if is_stale else tensor.values())  # type: ignore[no-untyped-call]
    return values.detach() if values.requires_grad else values


def wrap(values: Tensor, offsets: Tensor, dim: int, shortest: int, longest: int) -> Tensor:
    """A jagged tensor over `values`, unchecked."""
    if values.is_inference() and not torch.is_inference_mode_enabled():
        # torch can't unbind an ordinary wrapper of inference values.
        with torch.inference_mode():
            return wrap(values, offsets, dim, shortest, longest)
    if values.requires_grad and torch.is_grad_enabled():
        view: Tensor = nested_view_from_values_offsets(values, offsets, dim, shortest, longest)  # type: ignore[no-untyped-call]
        return view
    tensor = NestedTensor(values, offsets, _ragged_idx=dim)
    tensor._metadata_cache = {"min_seqlen": _stored_length(shortest), "max_seqlen": _stored_length(longest)}
    return tensor


def _stored_length(length: int) -> Tensor:
    """torch keeps a length as the shape of an empty tensor, marked so that a new one recompiles nothing."""
    stored = torch.empty(length, 0)
    stored.__dict__.update(_dynamic_marks())
    return stored


@functools.cache
def _dynamic_marks() -> dict[str, Any]:
    """The attributes that the constructor sets on a stored length. Copying them saves a third of its time."""
    model = torch.empty(0, 0)
    NestedTensor(torch.empty(0), torch.zeros(1, dtype=torch.int64), _metadata_cache={"max_seqlen": model})
    return vars(model)


class _RetaggedValues(torch.autograd.Function):
    """`.values()` of a retagged tensor. Autograd wants its gradient in the stale shape, not the tag's."""

    @staticmethod
    def forward(ctx: Any, tensor: JaggedTensor) -> Tensor:
        ctx.parts = tensor._offsets, tensor._lengths, shaped_dim(tensor)
        return stored_values(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        offsets, lengths, dim = ctx.parts
        return torch.nested.nested_tensor_from_jagged(grad, offsets, lengths, jagged_dim=dim)

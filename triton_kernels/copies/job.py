"""What a job must say about itself for `run` to serve it on every backend."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .memory import need_gradients
from .segments import Table

Side = Literal["left", "right"]
Backward = Callable[[Tensor], Sequence[Tensor]]


class Copy(abc.ABC):
    """One fresh output, copied together from `inputs`."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def inputs(self) -> Sequence[Tensor]: ...

    @abc.abstractmethod
    def backward(self) -> Backward:
        """A function from the output's gradient to the inputs'. It keeps no input alive."""


class Job(Copy):
    """A copy that the host can list as segments."""

    __slots__ = ()

    @abc.abstractmethod
    def checked_shape(self) -> tuple[int, ...]:
        """The output's shape. Raises ValueError or IndexError if the job would reach outside its inputs."""

    @abc.abstractmethod
    def reference(self) -> Tensor:
        """The output, from differentiable torch operations."""

    @abc.abstractmethod
    def plan(self, out: Tensor, table: Table) -> None:
        """Add the segments that write every byte of `out`, which is contiguous and not empty."""

    def shortcut(self) -> Tensor | None:
        """The output, if it can be made faster with no table."""
        return None


def connected(copy: Copy, out: Tensor) -> Tensor:
    """The output that a kernel made for `copy`, such that gradients reach the inputs."""
    if not need_gradients(copy.inputs):
        return out
    joined: Tensor = _Copied.apply(copy, [out], *copy.inputs)  # type: ignore[no-untyped-call]
    return joined


class _Copied(torch.autograd.Function):
    """Joins one finished output to the graph. One node for a launch would tie unrelated fields together."""

    @staticmethod
    def forward(ctx: Any, copy: Copy, boxed_output: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = copy.backward()
        # Boxed, since autograd treats a returned argument as a view and forbids writing to it.
        return boxed_output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grad)


def check_axis(dim: int, ndim: int, first: int = 0) -> None:
    if not first <= dim < ndim:
        raise IndexError(f"axis {dim} is not in [{first}, {ndim})")


def check_side(side: str) -> None:
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}; use 'left' or 'right'")


def rows_end_to_end(padded: Tensor, dim: int) -> Tensor:
    """Axes 0 and `dim` as one, at `dim - 1`. `flatten` would refuse batched gradients."""
    shape = padded.shape
    return padded.movedim(0, dim - 1).reshape(resized(shape, dim, shape[0] * shape[dim])[1:])


def rows_apart(flat: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Undo `rows_end_to_end`, for a tensor that had this shape."""
    return flat.reshape(*shape[1:dim], shape[0], *shape[dim:]).movedim(dim - 1, 0)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])

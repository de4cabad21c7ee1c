"""What a job must say about itself for `run` to serve it on every backend."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor

from .segments import Table

Side = Literal["left", "right"]
Backward = Callable[[Tensor], Sequence[Tensor]]


class Job(abc.ABC):
    """One fresh output, copied together from `inputs`."""

    __slots__ = ()

    @property
    @abc.abstractmethod
    def inputs(self) -> Sequence[Tensor]: ...

    @abc.abstractmethod
    def checked_shape(self) -> tuple[int, ...]:
        """The output's shape. Raises ValueError or IndexError if the job would reach outside its inputs."""

    @abc.abstractmethod
    def reference(self) -> Tensor:
        """The output, from differentiable torch operations."""

    @abc.abstractmethod
    def plan(self, out: Tensor, table: Table) -> None:
        """Add the segments that write every byte of `out`, which is contiguous and not empty."""

    @abc.abstractmethod
    def backward(self) -> Backward:
        """A function from the output's gradient to the inputs'. It keeps no input alive."""

    def shortcut(self) -> Tensor | None:
        """The output, if one plain torch call makes it faster than a kernel would."""
        return None


def check_axis(dim: int, ndim: int, first: int = 0) -> None:
    if not first <= dim < ndim:
        raise IndexError(f"axis {dim} is not in [{first}, {ndim})")


def check_side(side: str) -> None:
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}; use 'left' or 'right'")


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])

"""Collect the copies of all fields, so that one kernel launch can serve them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ...triton_kernels import copies

Output = Sequence[Any] | Callable[[], Sequence[Any]]
"""A field's value in each part of a result, or a function that gives those once the plan has run."""


class Plan:
    gives_views = False

    def __init__(self) -> None:
        self.waits = False
        # What the fields of a result have in common.
        self.shared: dict[Hashable, Any] = {}
        self._jobs: list[copies.Job] = []
        self._copies: list[torch.Tensor] = []

    def copy(self, jobs: Sequence[copies.Job]) -> Output:
        places = slice(len(self._jobs), len(self._jobs) + len(jobs))
        self._jobs += jobs
        return self.later(lambda: self._copies[places])

    def concat(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> Output:
        if (tensors[0].nbytes + tensors[-1].nbytes) * len(tensors) < 2 * copies.direct_bytes():
            return [torch.cat(tensors, dim)]  # type: ignore[arg-type]
        return self.copy([copies.Concat(tensors, dim)])

    def later(self, output: Callable[[], Sequence[Any]]) -> Output:
        self.waits = True
        return output

    def finish(self, output: Output) -> list[Any]:
        if self._jobs:
            self._copies = copies.run(self._jobs)
        return list(output() if callable(output) else output)


def ready(output: Output) -> Sequence[Any]:
    return output() if callable(output) else output


def then(output: Output, change: Callable[[Sequence[Any]], Sequence[Any]]) -> Output:
    """`change(output)`: now if the values are there, else once they are."""
    return (lambda: change(output())) if callable(output) else change(output)

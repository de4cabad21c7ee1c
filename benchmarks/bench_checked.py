"""What `@checked` adds to a call, against what `@jaxtyped(typechecker=beartype)` adds."""

import dataclasses
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
from beartype import beartype
from harness import Result, race, speedup
from jaxtyping import Bool, Float, Int, TypeCheckError, jaxtyped
from torch import Tensor

from batchpact.contracts import ContractError, Ragged, checked, ragged

ROWS, WIDTH = 16, 128
IMPORT = (
    "import time, torch; t = time.perf_counter(); import batchpact.contracts; print(time.perf_counter() - t)"
)


def dense_function() -> Callable[..., Any]:
    def loss(
        new: Float[Tensor, "b t"],
        old: Float[Tensor, "b t"],
        advantages: Float[Tensor, " b"],
        mask: Bool[Tensor, "b t"],
    ) -> Float[Tensor, "b t"]:
        return new

    return loss


def batch_class() -> type:
    @dataclasses.dataclass
    class Batch:
        input_ids: Int[Tensor, "b t"]
        mask: Bool[Tensor, "b t"]
        log_probs: Float[Tensor, "b t"]
        values: Float[Tensor, "b t"]
        advantages: Float[Tensor, "b t"]
        reward: Float[Tensor, " b"]
        prompts: list[str]
        temperature: float

    return Batch


def jagged_function() -> Callable[..., Any]:
    def attend(
        ids: Annotated[Int[Tensor, "b seq"], Ragged(1)],
        positions: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)],
    ) -> None: ...

    return attend


def unmarked_jagged_function() -> Callable[..., Any]:
    """For jaxtyped, so that it is not charged for running our marker."""

    def attend(ids: Int[Tensor, "b seq"], positions: Int[Tensor, "b 4 seq"]) -> None: ...

    return attend


def overheads(
    work: str, make: Callable[[], Any], good: tuple, bad: tuple, target: float, make_theirs: Any = None
) -> Result:
    bare, ours, theirs = make(), checked(make()), jaxtyped(typechecker=beartype)((make_theirs or make)())
    for contender, error in ((ours, ContractError), (theirs, TypeCheckError)):
        try:
            contender(*bad)
        except error:
            continue
        raise AssertionError(f"{work}: a wrong shape passed")
    times = race({"bare": lambda: bare(*good), "ours": lambda: ours(*good), "theirs": lambda: theirs(*good)})
    return speedup(
        f"`@checked`: {work}",
        "overhead of jaxtyped + beartype",
        ours=times["ours"] - times["bare"],
        theirs=times["theirs"] - times["bare"],
        at_least=target,
    )


def run() -> Iterator[Result]:
    floats, reward = torch.rand(ROWS, WIDTH), torch.rand(ROWS)
    good = (floats, floats, reward, floats > 0.5)
    yield overheads("four tensors and a result", dense_function, good, (floats, floats[1:], *good[2:]), 20)

    good = (floats.long(), floats > 0.5, floats, floats, floats, reward, ["prompt"] * ROWS, 1.0)
    yield overheads(
        "constructing an 8-field dataclass", batch_class, good, (floats[1:].long(), *good[1:]), 15
    )

    offsets = torch.arange(ROWS + 1).cumsum(0)
    values = torch.zeros(4, int(offsets[-1]), dtype=torch.int64)
    # One offsets tensor, or jaxtyping would reject the pair.
    good = (ragged.from_parts(values[0], offsets, 1), ragged.from_parts(values, offsets, 2))
    bad = (good[0], ragged.from_parts(values[:3], offsets, 2))
    yield overheads("two jagged tensors", jagged_function, good, bad, 10, unmarked_jagged_function)

    # An installed package has its bytecode, so a checkout gets to keep its own.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env)) for _ in range(6)]
    seconds = statistics.median(runs[1:])
    yield Result("importing `batchpact.contracts` after torch", "", seconds, "s", at_most=0.3)

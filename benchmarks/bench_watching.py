"""What `batchpact run` costs: a share of a GRPO step, and memory and disk over a million calls.

A step's time varies by more than the overhead, so that is timed by itself, inside the same steps: the time
in each wrapper, less the time in the function that it wraps.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from harness import Result, duration

from batchpact.contracts import ContractWarning, watch
from batchpact.contracts.watching.wrapper import Watcher

MODEL = "distilbert/distilgpt2"
ROUNDS = 5
CALLS = 1_000_000
# In processor time and on one thread, so that other work on the machine counts for little.
clock = time.process_time


def example(name: str) -> Any:
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[1] / "examples"), *sys.path]):
        return importlib.import_module(name)


@contextlib.contextmanager
def own_time() -> Iterator[list[float]]:
    spent, wrapper = [0.0], Watcher.__call__

    def timed_wrapper(self: Watcher, function: Any, *call: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            spent[0] += clock()
            try:
                return function(*args, **kwargs)
            finally:
                spent[0] -= clock()

        timed.__wrapped__ = function
        spent[0] -= clock()
        try:
            return wrapper(self, timed, *call)
        finally:
            spent[0] += clock()

    with mock.patch.object(Watcher, "__call__", timed_wrapper):
        yield spent


def share(
    work: str, train: Callable[[], object], steps: int, *functions: str, at_most: float | None
) -> Result:
    with tempfile.TemporaryDirectory() as out, watch(*functions, mode="raise", out=out) as watching:
        train()  # loading and compiling stay out of the figure
        warm_up, rounds = sum(watching.calls.values()), []
        for _ in range(ROUNDS):
            start = clock()
            with own_time() as spent:
                train()
            rounds.append((spent[0], clock() - start))
        calls = (sum(watching.calls.values()) - warm_up) / ROUNDS
    assert calls, "nothing was watched"
    ours, total = map(statistics.median, zip(*rounds, strict=True))
    detail = f"{duration(ours / steps)} of {duration(total / steps)} a step, in {calls / steps:g} calls"
    return Result(work, "the step", 100 * ours / (total - ours), "%", at_most=at_most, detail=detail)


def trl_steps(folder: str) -> Iterator[Result]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    trl = example("trl_grpo")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    parts = {"model": AutoModelForCausalLM.from_pretrained(MODEL), "processing_class": tokenizer}
    trainer = trl.build(trl.GRPOTrainer, folder, parts, max_steps=2)
    yield share("Watching TRL's GRPOTrainer, distilgpt2", trainer.train, 2, at_most=2)
    trainer = trl.build(trl.GRPOTrainer, folder, max_steps=20)
    yield share("The same, on a GPT-2 of 4,000 weights", trainer.train, 20, at_most=None)


def own_steps(folder: str) -> Result:
    grpo = example("grpo_two_ranks")
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=0, world_size=1)
    trainer = grpo.Trainer(MODEL)

    def train() -> None:
        for _ in range(2):
            trainer.step(trainer.sample(), lambda place, value: value)

    names = "Trainer.roll_out", "Trainer.step", "Trainer.log_probs", "group_advantages", "grpo_loss"
    work = "`--watch` on five functions of `grpo_two_ranks.py`, one rank"
    try:
        return share(work, train, 2, *(f"grpo_two_ranks:{name}" for name in names), at_most=2)
    finally:
        dist.destroy_process_group()


def step(batch: object) -> None:
    pass


def million_calls(folder: str) -> Iterator[Result]:
    """Every tenth call is at fault, and sizes keep changing."""

    def after(calls: int) -> tuple[int, int]:
        for n in range(calls):
            rows, width = 2 + n % 61, 1 + n % 997
            step(
                {
                    "ids": torch.zeros(rows, width).long(),
                    "reward": torch.ones(rows - (n % 10 == 9)),
                    "uid": ["a"] * rows,
                }
            )
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return resident, sum(path.stat().st_size for path in Path(folder, "out").iterdir())

    with warnings.catch_warnings(), watch(step, out=Path(folder, "out")):
        warnings.simplefilter("ignore", ContractWarning)
        before, start = after(20_000), clock()
        memory, disk = (late - early for early, late in zip(before, after(CALLS), strict=True))
    work, against = "A million watched calls", "the first 20,000"
    each = f"{duration((clock() - start) / CALLS)} a call"
    yield Result(f"{work}: memory", against, memory / 2**20, "MiB more", at_most=1, detail=each)
    yield Result(
        f"{work}: disk", against, disk, "bytes more", at_most=1000, detail=f"{before[1]} bytes at first"
    )


def run() -> Iterator[Result]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield from million_calls(folder)  # first, while there is no model whose memory could be freed
            yield from trl_steps(folder)
            yield own_steps(folder)
    finally:
        torch.set_num_threads(threads)

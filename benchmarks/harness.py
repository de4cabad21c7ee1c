"""Time contenders side by side. Each `bench_*.py` beside this file yields `Result`s from `run()`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One measured figure and the bound it should keep."""

    work: str
    against: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)


def race(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    seconds_per_turn: float = 0.02,
    synchronize: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds per call of each contender. They take turns, so that drift hits all alike."""

    def turn(call: Callable[[], object], repeats: int) -> float:
        synchronize()
        start = clock()
        for _ in range(repeats):
            call()
        synchronize()
        return (clock() - start) / repeats

    repeats = {}
    for name, call in contenders.items():
        turn(call, 2)  # compilation and caches stay out of the figures
        repeats[name] = max(1, int(seconds_per_turn / turn(call, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(turn(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def speedup(work: str, against: str, *, ours: float, theirs: float, at_least: float | None = None) -> Result:
    """How many times faster we are, from two times in seconds."""
    detail = f"{duration(ours)} against {duration(theirs)}"
    return Result(work, against, theirs / ours, at_least=at_least, detail=detail)

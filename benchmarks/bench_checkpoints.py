"""The peak memory of a full replay buffer's checkpoint, each case in a fresh process. It needs Linux."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Result

from batchpact.contracts import ragged
from batchpact.contracts.replay import PrioritizedBuffer


def transitions(rows: int) -> dict[str, Any]:
    states = {name: torch.ones(rows, 4) for name in ("state", "next_state")}
    return states | {"action": torch.ones(rows).long(), "reward": torch.ones(rows)}


def frames(rows: int) -> dict[str, Any]:
    return {"frames": np.ones((rows, 4, 84, 84), np.uint8)}


def sequences(rows: int) -> dict[str, Any]:
    lengths = np.random.default_rng(0).integers(1, 2000, rows)
    return {"tokens": ragged.pack([torch.ones(length).long() for length in lengths], dim=1)}


# Each with its capacity, and the rows of one add.
CASES = [(transitions, 1 << 22, 4096), (frames, 1 << 14, 32), (sequences, 1 << 15, 64)]


def kilobytes(name: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{name}:\s+(\d+)", status)[0])


def peaks(make: Callable[[int], Any], capacity: int, rows: int) -> tuple[int, dict[str, float]]:
    """The buffer's resident size, and the peak during each call as a multiple of it."""

    def filled(capacity: int) -> PrioritizedBuffer[Any]:
        buffer: PrioritizedBuffer[Any] = PrioritizedBuffer(capacity)
        for _ in range(capacity // rows):
            buffer.add(make(rows))
        return buffer

    with tempfile.TemporaryDirectory() as folder:
        small = filled(8 * rows)  # so that no module or kernel is loaded within a measurement
        small._sampler.sample(20_000), small.add(make(rows)), small.save(folder), small.load(folder)
        del small
        start, buffer = kilobytes("VmRSS"), filled(capacity)
        size, ratios = kilobytes("VmRSS") - start, {}
        for name, arguments in (("save", [folder]), ("load", [folder]), ("state_dict", [])):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            getattr(buffer, name)(*arguments)
            ratios[name] = (kilobytes("VmHWM") - start) / size
    return size, ratios


def run() -> Iterator[Result]:
    for case in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            size, ratios = pool.apply(peaks, case)
        yield Result(
            f"replay `save`, then `load` over the full buffer, {case[0].__name__}: peak memory",
            "the buffer",
            max(ratios["save"], ratios["load"]),
            at_most=1.1,
            detail=f"{size >> 10} MiB; `state_dict` peaks at {ratios['state_dict']:.1f} times",
        )

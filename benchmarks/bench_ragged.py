"""Ragged operations beside verl's, on the CPU, and the memory that they take."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from harness import Result, duration, race, speedup
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as verl
from verl.workers.utils.padding import left_right_2_no_padding

from batchpact.contracts import ragged

PARTS = 8
KEY = "position_ids"


def make_rows(count: int, shortest: int, longest: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(1 << 40, (4, length), generator=generator) for length in lengths]


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(1))


def require_same_rows(ours: Tensor | list[Tensor], theirs: Tensor | list[Tensor]) -> None:
    if isinstance(ours, Tensor):
        ours, theirs = [ours], [theirs]
    for one, other in zip(ours, theirs, strict=True):
        if not (torch.equal(one.values(), other.values()) and torch.equal(one.offsets(), other.offsets())):
            raise AssertionError("the contenders disagree")


def contenders(rows: list[Tensor]) -> dict[str, tuple[Callable, Callable]]:
    """Each operation: ours, and verl's."""
    count = len(rows)
    packed, order = ragged.pack(rows, dim=2), shuffled(count)
    batch = TensorDict({KEY: packed}, batch_size=[count])
    shards = ragged.split(packed, PARTS)
    padded = ragged.to_padded(packed)
    mask = (torch.arange(padded.shape[2]) < ragged.lengths(packed)[:, None]).long()
    tokens = padded[:, 0].contiguous()
    fields = {"input_ids": tokens, "attention_mask": mask, "response_mask": mask, KEY: padded}

    # verl's function unpads the token ids along with the positions, so we do both as well.
    def unpad() -> list[Tensor]:
        return [ragged.from_padded(tokens, mask, dim=1), ragged.from_padded(padded, mask, dim=2)]

    def verl_unpad() -> list[Tensor]:
        out = left_right_2_no_padding(TensorDict(fields, batch_size=[count]))
        return [out["input_ids"], out[KEY]]

    return {
        "select": (
            lambda: ragged.select(packed, order),
            lambda: verl.index_select_tensor_dict(batch, order)[KEY],
        ),
        "split": (
            lambda: ragged.split(packed, PARTS),
            lambda: [part[KEY] for part in verl.chunk_tensordict(batch, PARTS)],
        ),
        "concat": (lambda: ragged.concat(shards), lambda: verl.concat_nested_tensors(shards)),
        "from_padded": (unpad, verl_unpad),
    }


def beside_verl(count: int, longest: int, target: float) -> Iterator[Result]:
    for name, (ours, theirs) in contenders(make_rows(count, 1, longest)).items():
        require_same_rows(ours(), theirs())
        times = race({"ours": ours, "theirs": theirs})
        yield speedup(f"ragged `{name}`, {count} rows of (4, ≤{longest})", "verl", **times, at_least=target)


def long_rows() -> Iterator[Result]:
    packed, order = ragged.pack(make_rows(128, 34135, 34135), dim=2), shuffled(128)
    batch, values = TensorDict({KEY: packed}, batch_size=[128]), packed.values().numpy()
    reused = np.zeros_like(values)
    calls = {
        "ours": lambda: ragged.select(packed, order),
        "verl": lambda: verl.index_select_tensor_dict(batch, order)[KEY],
        "a new buffer": values.copy,
        "a reused buffer": lambda: np.copyto(reused, values),
    }
    require_same_rows(calls["ours"](), calls["verl"]())
    times, work = race(calls), "ragged `select`, 128 rows of (4, 34135)"
    yield speedup(work, "verl", ours=times["ours"], theirs=times["verl"], at_least=3)
    for buffer, bound in (("a new buffer", 1.5), ("a reused buffer", None)):
        detail = f"{duration(times['ours'])} against {duration(times[buffer])}"
        ratio = times["ours"] / times[buffer]
        yield Result(f"{work}: time", f"one memcpy into {buffer}", ratio, at_most=bound, detail=detail)


def peak_growth(call: Callable[[], Tensor | list[Tensor]]) -> tuple[int, int]:
    """By how many bytes the resident set rises during `call`, and the bytes of its output."""

    def status(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    call()
    # Memory that the allocator kept from earlier work would hide what this call takes.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    out = call()
    growth = status("VmHWM") - before
    tensors = out if isinstance(out, list) else [out]
    return growth, sum((t.values() if t.is_nested else t).nbytes for t in tensors)


def peak_memory() -> Iterator[Result]:
    rows = make_rows(4096, 1, 2048)
    calls = {name: ours for name, (ours, _) in contenders(rows).items()}
    packed = ragged.pack(rows, dim=2)
    guessed = torch.nested.as_nested_tensor(make_rows(4096, 1024, 1024), layout=torch.jagged)
    calls["to_padded"] = lambda: ragged.to_padded(packed)
    calls["repack"] = lambda: ragged.repack(guessed, dim=2)
    for name, call in calls.items():
        growth, output = peak_growth(call)
        detail = f"{growth / 1e6:.1f} MB for {output / 1e6:.1f} MB"
        work = f"ragged `{name}`, 4096 rows of (4, ≤2048): peak memory"
        yield Result(work, "its output", growth / output, at_most=1.05, detail=detail)


def run() -> Iterator[Result]:
    yield from beside_verl(4096, 256, target=8)
    yield from beside_verl(128, 2048, target=3)
    yield from long_rows()
    if sys.platform == "linux":
        yield from peak_memory()

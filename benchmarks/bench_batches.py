"""Checked `concat` against TensorDict's unchecked one, what a scalar and `collate` cost, and scaling."""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Result, duration, race, speedup
from tensordict import TensorDict

from batchpact.contracts import Packed, Ragged, RowIds, Rows, Shared, collate, concat, ragged, select, split

DTYPES = [torch.float32] * 7 + [torch.int64] * 4 + [torch.bool]
CONCAT_CASES = [(8, (16, 128), 1), (64, (16, 128), 1), (8, (128, 4096), 1), (64, (128, 4096), 2)]
FIELDS = {"ids": RowIds(), "positions": Ragged(2), "flat": Packed("cuts")}


def dense_shards(count: int, shape: tuple[int, int]) -> list[TensorDict]:
    return [
        TensorDict({f"f{i}": torch.randint(2, shape).to(d) for i, d in enumerate(DTYPES)}, shape[:1])
        for _ in range(count)
    ]


def against_tensordict(count: int, shape: tuple[int, int], target: float) -> Result:
    shards = dense_shards(count, shape)
    assert (concat(shards) == torch.cat(shards)).all()
    times = race({"ours": lambda: concat(shards), "theirs": lambda: torch.cat(shards)})
    work = f"`concat`, 12 fields: {count} shards of {shape}"
    return speedup(work, "`torch.cat` of TensorDicts", **times, at_least=target)


def slowdown(
    work: str, against: str, base: Callable[[], object], call: Callable[[], object], most: float
) -> Result:
    times = race({"base": base, "call": call}, rounds=31)
    detail = f"{duration(times['call'])} against {duration(times['base'])}"
    return Result(f"{work}: time", against, times["call"] / times["base"], at_most=most, detail=detail)


def one_scalar_more() -> Result:
    flat = [dict(shard.items()) for shard in dense_shards(8, (16, 128))]
    more = [shard | {"temperature": float("0.7")} for shard in flat]
    work = "`concat` of 8 flat dicts with one scalar more"
    return slowdown(work, "the same without", lambda: concat(flat), lambda: concat(more), 1.15)


def collating() -> Result:
    tokens = [torch.arange(n) for n in np.random.default_rng(0).integers(1, 256, 4096)]
    rows, fields = [{"tokens": row} for row in tokens], {"tokens": Ragged(1)}
    assert collate(rows, fields=fields)["tokens"].values().equal(ragged.pack(tokens, dim=1).values())
    work = "`collate` of 4096 rows marked `Ragged`"
    return slowdown(
        work, "`ragged.pack`", lambda: ragged.pack(tokens, dim=1), lambda: collate(rows, fields=fields), 3
    )


def more_fields(few: int) -> Result:
    def call(count: int) -> Callable[[], object]:
        """Half are tensors, and half are settings: dicts that a path might reach into."""
        fields = {f"f{i}": Shared() if i % 2 else Rows() for i in range(count)}
        shards = [
            {name: {"a": 1} if i % 2 else torch.ones(4) for i, name in enumerate(fields)} for _ in range(4)
        ]
        return lambda: concat(shards, fields=fields)

    return slowdown(
        f"`concat` of {10 * few} fields, each named in `fields`",
        f"{few} such fields",
        call(few),
        call(10 * few),
        12,
    )


def mixed_batch(rows: int) -> dict[str, Any]:
    cuts = torch.from_numpy(np.cumsum([0, *np.random.default_rng(0).integers(1, 32, rows)]))
    total = int(cuts[-1])
    return {
        "ids": [f"row {row}" for row in range(rows)],
        "reward": torch.rand(rows),
        "positions": ragged.from_parts(torch.randint(100, (4, total)), cuts, 2),
        "flat": torch.rand(total),
        "cuts": cuts,
        "prompts": np.array(["prompt"] * rows, dtype=object),
        "temperature": 1.0,
    }


def peak_bytes(call: Callable[[], object]) -> int:
    """Python's and NumPy's peak, plus all that torch allocates, which bounds torch's peak."""
    tracemalloc.start()
    call()
    host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    return host + sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


def growth(work: str, small: Callable[[], object], large: Callable[[], object]) -> Iterator[Result]:
    """Ten times the input should cost about ten times as much, where quadratic work would cost a hundred."""
    times = race({"small": small, "large": large}, rounds=7)
    detail = f"{duration(times['small'])} to {duration(times['large'])}"
    yield Result(
        f"{work}: time", "a tenth of the input", times["large"] / times["small"], at_most=20, detail=detail
    )
    low, high = peak_bytes(small), peak_bytes(large)
    detail = f"{low / 1e6:.3g} MB to {high / 1e6:.3g} MB"
    yield Result(f"{work}: memory", "a tenth of the input", high / low, at_most=12, detail=detail)


def operations(rows: int, shards: int) -> dict[str, Callable[[], object]]:
    batch, order = mixed_batch(rows), torch.randperm(rows)
    parts = split(batch, shards, fields=FIELDS)
    assert concat(parts, fields=FIELDS)["ids"] == batch["ids"]
    return {
        "concat": lambda: concat(parts, fields=FIELDS),
        "split": lambda: split(batch, shards, fields=FIELDS),
        "select": lambda: select(batch, order, fields=FIELDS),
    }


def run() -> Iterator[Result]:
    for case in CONCAT_CASES:
        yield against_tensordict(*case)
    yield from (one_scalar_more(), collating(), more_fields(10), more_fields(100))
    small, large = operations(10_000, 8), operations(100_000, 8)
    for name in small:
        yield from growth(f"`{name}`, 10^4 to 10^5 rows", small[name], large[name])
    small, large = operations(1000, 100), operations(10_000, 1000)
    for name in ("concat", "split"):
        yield from growth(f"`{name}`, 100 to 1,000 shards", small[name], large[name])

"""Rows that move: `fingerprint` against memcpy, the growth of `check_moved`, and verl's union and repeat."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from bench_trainers import against, data_proto
from harness import Result, duration, race, speedup
from tensordict import TensorDict
from verl import DataProto

from batchpact.contracts import (
    ContractError,
    Padded,
    check_moved,
    fingerprint,
    ragged,
    repeat,
    select,
    union,
)


def hashing(name: str, values: torch.Tensor, field: torch.Tensor, fields: Any = None) -> Result:
    """The copy goes into memory that is mapped already, so it pays for no page fault."""
    out = torch.empty_like(values)
    times = race(
        {"ours": lambda: fingerprint({"x": field}, fields=fields), "theirs": lambda: out.copy_(values)}
    )
    return speedup(f"`fingerprint` of {values.nbytes >> 20} MB, {name}", "memcpy", **times, at_least=0.5)


def hashings() -> Iterator[Result]:
    tokens = torch.randint(1, 1000, (1024, 8192))
    lengths = torch.randint(1, 8192, (1024, 1))
    is_real = torch.arange(8192) < lengths
    padded, jagged = tokens * is_real, ragged.from_padded(tokens, is_real, dim=1)
    yield hashing("dense", tokens, tokens)
    yield hashing("padded", padded, padded, {"x": Padded(1)})
    yield hashing("jagged", jagged.values(), jagged)


def growth(*, is_faulty: bool) -> Result:
    def checking(rows: int) -> Any:
        before = {
            "tokens": torch.randint(1000, (rows, 16)),
            "reward": torch.randint(2, (rows,)),
            "uid": [f"prompt {row}" for row in range(rows)],
        }
        after = select(before, torch.randperm(rows)) | ({"reward": before["reward"]} if is_faulty else {})

        def check() -> None:
            with contextlib.suppress(*[ContractError] * is_faulty):
                check_moved(before, after)

        return check

    few, many = 10_000, 160_000
    times = race({"few": checking(few), "many": checking(many)}, rounds=5)
    work = f"`check_moved` of {many:,} rows, " + ("one field forgotten" if is_faulty else "shuffled")
    ratio = times["many"] / many / (times["few"] / few)
    detail = f"{duration(times['many'])} against {duration(times['few'])}"
    return Result(work, f"the time for each of {few:,} rows", ratio, at_most=2, detail=detail)


def uniting(rows: int, width: int, *, echoes: bool) -> Result:
    """A worker's result joins the batch. With `echoes` it brings its own copy of some of the batch, too."""
    batch = data_proto(rows, width)
    tensors = {name: torch.rand(rows, width) for name in ("values", "entropys")}
    columns = {}
    if echoes:
        tensors |= {name: batch.batch[name].clone() for name in ("prompts", "attention_mask")}
        again = data_proto(rows, 1).non_tensor_batch
        columns = {name: again[name] for name in ("uid", "reward_model")}
    result = DataProto(TensorDict(tensors, [rows]), columns, {"temperature": 1.0})
    # verl's union writes into its first batch, so each call takes the new keys out of that again.
    theirs = DataProto(batch.batch.copy(), dict(batch.non_tensor_batch), dict(batch.meta_info))
    entries, arrays = theirs.batch._tensordict, theirs.non_tensor_batch

    def verl_union() -> DataProto:
        entries.pop("values", None), entries.pop("entropys", None)
        arrays.update(batch.non_tensor_batch)
        return theirs.union(result)

    work = f"`union` of DataProtos of {rows, width}" + ", with 4 fields in both" * echoes
    return against(work, "DataProto.union", lambda: union(batch, result), verl_union)


def repeating(rows: int, width: int, n: int, *, interleave: bool = True, has_dicts: bool = True) -> Result:
    """Ours also copies the dict in each row, which verl's repeats share."""
    batch = data_proto(rows, width)
    work = f"`repeat` of a DataProto of {rows, width}, {n} times" + ", tiled" * (not interleave)
    if not has_dicts:
        del batch.non_tensor_batch["reward_model"]
        work += ", with no mutable cell"
    return against(
        work,
        "DataProto.repeat",
        lambda: repeat(batch, n, interleave=interleave),
        lambda: batch.repeat(n, interleave),
    )


def run() -> Iterator[Result]:
    yield from hashings()
    yield growth(is_faulty=False)
    yield growth(is_faulty=True)
    for rows, width in [(16, 128), (512, 4096)]:
        yield uniting(rows, width, echoes=False)
        yield uniting(rows, width, echoes=True)
    yield repeating(16, 128, 4)
    yield repeating(16, 128, 4, interleave=False)
    yield repeating(128, 128, 8)
    yield repeating(128, 128, 8, has_dicts=False)
    yield repeating(128, 1024, 8)

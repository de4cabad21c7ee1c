"""The batches and calls behind tests/released/samples.

The samples name this module and its classes, and hold what these functions return. Add to it, but change
nothing. Each row is a function of its number, which is also its stamp, so any sample can be predicted.
"""

import collections
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypedDict

import attrs
import numpy as np
import torch
from jaxtyping import Float, Int
from tensordict import NonTensorData, NonTensorStack, TensorDict, tensorclass
from torch import Tensor

from batchpact.contracts import (
    ContractError,
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Schema,
    Shared,
    Tracks,
    ragged,
    register,
    unfuse,
)
from batchpact.contracts.replay import Draw, PrioritizedBuffer, PrioritizedSampler

CAPACITY = 6
STORED_ROWS = [6, 7, 2, 3, 4, 5]


def ids(numbers):
    repeats = [numbers[:position].count(n) for position, n in enumerate(numbers)]
    return [f"row{n}#{repeat}" if repeat else f"row{n}" for n, repeat in zip(numbers, repeats, strict=True)]


def rewards(numbers):
    return torch.tensor(numbers) / 4


def tokens(numbers):
    return [torch.arange(n % 3) + 10 * n for n in numbers]


def offsets(numbers):
    return torch.tensor([0, *map(len, tokens(numbers))]).cumsum(0)


def padded(numbers, value=0, side="right"):
    """Rows 0 to 3 are one wide, and later rows two."""
    rows = [[n + 1] if n < 4 else [n + 1, n + 2] for n in numbers]
    width = max(map(len, rows))
    gaps = [[value] * (width - len(row)) for row in rows]
    pairs = zip(rows, gaps, strict=True)
    return torch.tensor([row + gap if side == "right" else gap + row for row, gap in pairs])


def dense_tensors(numbers):
    return {
        "f32": rewards(numbers),
        "bf16": rewards(numbers).bfloat16(),
        "bool": torch.tensor(numbers) % 2 == 0,
        "u8": (torch.tensor(numbers)[:, None, None] + torch.arange(4).reshape(2, 2)).byte(),
        "no_width": torch.zeros(len(numbers), 0),
    }


def numpy_arrays(numbers):
    return {
        "f64": np.array(numbers) / 4,
        "i16": np.array([[n, -n] for n in numbers], np.int16),
        "bool": np.array(numbers) % 2 == 0,
        "str": np.array(["\N{SNOWMAN}" * n for n in numbers]),
        "bytes": np.array([b"x" * n for n in numbers]),
        "object": np.array([{"turns": [n]} if n % 2 else None for n in numbers], object),
    }


class Mode(enum.Enum):
    GREEDY = 1
    SAMPLE = 2


def lists_and_tuples(numbers):
    return {
        "list": [str(n) for n in numbers],
        "tuple": tuple(numbers),
        "tensors": tokens(numbers),
        "cells": [[(n, b"\xff"), {n}, frozenset({n}), {n: 2**70}, Mode(1 + n % 2)] for n in numbers],
        "ordered": [collections.OrderedDict(b=n, a=None) for n in numbers],
    }


def row_ids(numbers):
    return {"list": ids(numbers), "array": np.array(ids(numbers), object)}


def ragged_tensors(numbers):
    return {
        "tokens": ragged.pack(tokens(numbers), dim=1),
        "positions": ragged.pack([row + torch.arange(2)[:, None] for row in tokens(numbers)], dim=2),
        "unmarked": ragged.pack([row.float() for row in tokens(numbers)], dim=1),
    }


def padded_tensors(numbers):
    return {"right": padded(numbers), "left": padded(numbers, -100, "left")}


def packed_by_offsets(numbers):
    return {"tokens": torch.cat(tokens(numbers)), "cu_seqlens": offsets(numbers).int()}


def doubled_lengths(batch):
    return batch["lengths"] * 2


def packed_by_lengths(numbers):
    flat = torch.cat(tokens(numbers))
    return {"tokens": flat, "pairs": flat.repeat_interleave(2), "lengths": offsets(numbers).diff()}


def filled(numbers):
    """The first batch lacks all the optional fields."""
    optional = {
        "image": [f"{n}.png" if n >= 4 else None for n in numbers],
        "bonus": torch.tensor([float(n) if n >= 4 else -1.0 for n in numbers]),
        "tokens": ragged.pack([torch.arange(n - 3 if n >= 4 else 0) for n in numbers], dim=1),
    }
    return {"reward": rewards(numbers), **(optional if max(numbers) >= 4 else {})}


@dataclass
class Sampling:
    mode: Mode
    temperature: float


def shared(numbers):
    return {
        "reward": rewards(numbers),
        "sigmas": torch.tensor([1.0, 0.5]),
        "stops": ["</s>"],
        "scale": torch.tensor(0.5),
        "sampling": Sampling(Mode.SAMPLE, 0.7),
        "model": "policy",
        "absent": None,
    }


def reduced(numbers, worker=1.5):
    return {"reward": rewards(numbers), "seconds": worker, "peak": worker, "timing": worker and {"gen": 1.0}}


@dataclass
class Stages:
    in_order: Annotated[list, Tracks()]


def tracks(numbers):
    return {
        "by_name": {"prompt": {"reward": rewards(numbers)}, "image": {"size": list(numbers)}},
        "stages": Stages([{"reward": rewards(numbers)}, {"size": list(numbers)}]),
    }


class Transition(NamedTuple):
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]


def named_tuple(numbers):
    return Transition(ids(numbers), rewards(numbers))


@dataclass(frozen=True, slots=True)
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Annotated[Float[Tensor, " b"], Rows("b")]
    tokens: Annotated[Int[Tensor, "b seq"], Ragged(1)]
    sigmas: Annotated[Tensor, Shared()]
    seconds: Annotated[float, Reduced("max")]


def rollout(numbers, worker=1.5):
    return Rollout(ids(numbers), rewards(numbers), ragged.pack(tokens(numbers), dim=1), torch.ones(2), worker)


def nested(numbers):
    return {"step": named_tuple(numbers), "next": {"state": {"reward": rewards(numbers) + 1}}}


def unfused(numbers):
    return {"reward": rewards(numbers), "embeds": unfuse(torch.cat([rewards(numbers), -rewards(numbers)]))}


def tuple_of_batches(numbers):
    return {"reward": rewards(numbers)}, named_tuple(numbers)


@dataclass
class Texts:
    """Its `concat` pads, where batchpact's would refuse."""

    tokens: Tensor

    @classmethod
    def concat(cls, items):
        width = max(item.tokens.shape[1] for item in items)
        pad = torch.nn.functional.pad
        return cls(torch.cat([pad(item.tokens, (0, width - item.tokens.shape[1])) for item in items]))


def own_concat(numbers):
    return {"reward": rewards(numbers), "texts": Texts(padded(numbers))}


class Notes:
    def __init__(self, lines):
        self.lines = lines

    @classmethod
    def concat(cls, items):
        return cls([line for item in items for line in item.lines])


def own_concat_of_a_plain_class(numbers):
    return {"reward": rewards(numbers), "notes": Notes([str(n) for n in numbers])}


@dataclass
class Sized:
    reward: Tensor
    size: int = field(init=False)

    def __post_init__(self):
        self.size = len(self.reward)


def sized(numbers):
    return Sized(rewards(numbers))


@dataclass
class Scaled:
    reward: Tensor
    axes: int = field(init=False)

    def __post_init__(self):
        self.axes = self.reward.ndim
        self.doubled = self.reward * 2


def derived(numbers):
    return Scaled(rewards(numbers))


class Reference:
    dtype = torch.float32

    def __init__(self, keys):
        self.keys, self.shape = keys, (len(keys), 3)

    @classmethod
    def concat(cls, items):
        return cls([key for item in items for key in item.keys])

    def select(self, indices):
        return Reference([self.keys[index] for index in indices])


def lazy_references(numbers):
    return {"reward": rewards(numbers), "latents": Reference(list(numbers))}


class Columns(TypedDict):
    ids: Annotated[list[str], RowIds()]
    tokens: Annotated[Int[Tensor, "b seq"], Padded(1, -1)]


def columns(numbers):
    return {"ids": ids(numbers), "tokens": padded(numbers, -1)}


def user_dict(numbers):
    return collections.UserDict(reward=rewards(numbers))


def tensor_dict(numbers):
    size = [len(numbers)]
    batch = TensorDict(
        {"reward": rewards(numbers), "next": {"reward": -rewards(numbers)}}, size, device="cpu"
    )
    batch["tokens"] = ragged.pack(tokens(numbers), dim=1)
    batch["prompt"] = NonTensorStack(*(NonTensorData([{"content": str(n)}]) for n in numbers))
    batch["temperature"] = NonTensorData(0.7, batch_size=size)
    return batch


@tensorclass
class Step:
    reward: Tensor
    value: Tensor | None = None


def tensor_class(numbers):
    return Step(rewards(numbers), batch_size=[len(numbers)])


def data_proto(numbers, worker=1.5):
    from verl import DataProto

    return DataProto(
        TensorDict({"reward": rewards(numbers)}, [len(numbers)]),
        {"score": np.array(numbers) / 4, "extra": np.array([{"index": n} for n in numbers])},
        {"temperature": 0.7, "metrics": worker and {"loss": worker}},
    )


Kind = enum.Enum("Kind", "CONCAT PACKED SHARED MAX")


@dataclass
class Segment:
    tokens: Tensor = field(metadata={"kind": Kind.PACKED})
    reward: Tensor = field(metadata={"kind": Kind.CONCAT})
    sigmas: Tensor = field(metadata={"kind": Kind.SHARED})
    seconds: float = field(metadata={"kind": Kind.MAX})


def unirl(numbers, worker=1.5):
    segment = Segment(torch.cat(tokens(numbers)), rewards(numbers), torch.ones(2), worker)
    segment._packed_cu_seqlens = offsets(numbers)
    return segment


@dataclass
class Experience:
    sequences: Tensor = field(default=None, metadata={"tensor_role": "step"})
    values: Tensor = field(default=None, metadata={"tensor_role": "step"})
    rewards: Tensor = field(default=None, metadata={"tensor_role": "episode"})
    prompts: list[str] = field(default_factory=list)
    info: dict = field(default_factory=dict)


def openrlhf(numbers):
    prompts = [str(n) for n in numbers]
    return Experience(padded(numbers), None, rewards(numbers), prompts, {"score": -rewards(numbers)})


class Episodes:
    def __init__(self, reward, seconds, task):
        self.reward, self.seconds, self.task = reward, seconds, task


class EpisodesAdapter:
    def __init__(self):
        self.markers = {"seconds": Reduced("sum")}

    def flatten(self, batch):
        return {"reward": batch.reward, "seconds": batch.seconds}, batch.task

    def unflatten(self, fields, context):
        return Episodes(**fields, task=context)


register(Episodes, EpisodesAdapter())


def registered(numbers, worker=1.5):
    return Episodes(rewards(numbers), worker, "cartpole")


class Case(NamedTuple):
    """`make` builds the batch of some row numbers. If it `reduces`, its `worker` value comes back as None."""

    make: Callable
    fields: Mapping | None = None
    schema: type | None = None
    reduces: bool = False
    weights_only: bool = True

    def sampled(self, numbers):
        return self.make(numbers, worker=None) if self.reduces else self.make(numbers)

    def empty(self, **options):
        return PrioritizedBuffer(CAPACITY, schema=self.schema, fields=self.fields, **options)

    def used(self):
        return use(self.empty(seed=2**63 + 11), self.make)


CASES = {
    case.make.__name__: case
    for case in [
        Case(dense_tensors),
        Case(numpy_arrays),
        Case(lists_and_tuples),
        Case(row_ids, {"*": RowIds()}),
        Case(ragged_tensors, {"tokens": Ragged(1), "positions": Ragged(2)}),
        Case(padded_tensors, {"right": Padded(1), "left": Padded(1, -100, "left")}),
        Case(packed_by_offsets, {"tokens": Packed("cu_seqlens"), "cu_seqlens": Offsets()}),
        Case(
            packed_by_lengths, {"tokens": Packed(lengths="lengths"), "pairs": Packed(lengths=doubled_lengths)}
        ),
        Case(filled, {"image": Fill(None), "bonus": Fill(-1.0), "tokens": [Ragged(1), Fill(None)]}),
        Case(shared, {"sigmas": Shared(), "stops": Shared()}),
        Case(
            reduced,
            {"seconds": Reduced("mean"), "peak": Reduced(max), "timing": Reduced("sum")},
            reduces=True,
        ),
        Case(tracks, {"by_name": Tracks()}),
        Case(nested),
        Case(unfused),
        Case(tuple_of_batches),
        Case(own_concat),
        Case(own_concat_of_a_plain_class, weights_only=False),
        Case(derived),
        Case(lazy_references, weights_only=False),
        Case(columns, schema=Columns),
        Case(user_dict),
        Case(named_tuple),
        Case(rollout, reduces=True),
        Case(tensor_dict),
        Case(tensor_class),
        Case(data_proto, reduces=True),
        Case(unirl, reduces=True),
        Case(openrlhf),
        Case(registered, reduces=True),
    ]
}


def schema_and_fields(numbers, worker=1.5):
    """For a pickled buffer, which carries its schema and its markers with it."""
    batch = {part.__name__: part(numbers) for part in (packed_by_offsets, filled, tracks, shared)}
    return {**columns(numbers), **batch, "seconds": worker, "left": padded(numbers, -100, "left")}


PICKLED_CASE = Case(
    schema_and_fields,
    {
        "ids": RowIds(),
        "left": Padded(1, -100, "left"),
        "seconds": Reduced("max"),
        "packed_by_offsets.tokens": Packed("cu_seqlens"),
        "packed_by_offsets.cu_seqlens": Offsets(),
        "filled.reward": Rows(),
        "filled.image": Fill(None),
        "filled.bonus": Fill(-1.0),
        "filled.tokens": [Ragged(1), Fill(None)],
        "tracks.by_name": Tracks(),
        "shared.sigmas": Shared(),
        "shared.sto*": Shared(),
    },
    Columns,
    reduces=True,
)


def use(replay, make):
    """Go round the ring, and leave unequal priorities, a stale update and a draw behind."""
    replay.add(make([0, 1, 2, 3]), [1, 2, 3, 4])
    draw = draw_of(replay.sample(4))
    replay.add(make([4, 5, 6, 7]), [0.5, 6, 2, 1])
    replay.update(draw.indices, [8, 7, 0.25, 5], stamps=draw.stamps)
    return replay


def used_sampler():
    return use(PrioritizedSampler(CAPACITY, seed=2**63 + 11), len)


def go_on(replay, make):
    """Two more samples. Between them come an update, and an add at the default priority."""
    first = replay.sample(8)
    replay.update(draw_of(first).indices[:2], [0.125, 3], stamps=draw_of(first).stamps[:2])
    replay.add(make([8, 9]))
    return [first, replay.sample(8, beta=1)]


def every_row(buffer):
    """In the order of the slots, since equal priorities give each a stratum of its own."""
    buffer.update(list(range(CAPACITY)), [1] * CAPACITY)
    return buffer.sample(CAPACITY)[0]


def draw_of(sample):
    return sample if isinstance(sample, Draw) else sample[1]


def numbers_of(samples):
    """The draws as JSON holds them. A float32 survives it exactly."""
    return [{name: value.tolist() for name, value in draw_of(sample)._asdict().items()} for sample in samples]


MARKERS = [
    Fill(-1.0),
    Offsets(),
    Packed("cu_seqlens"),
    Packed(lengths=doubled_lengths),
    Padded(1, -100, "left"),
    Ragged(2),
    Reduced("mean"),
    Reduced(max),
    RowIds(),
    Rows("n"),
    Shared(),
    Tracks(),
]
SCHEMA = Schema(Columns, {"sigmas": Shared(), "left": [Padded(1), Fill(0)]})
ERROR = ContractError("is absent", path="a.b", shard=1, expected="2 rows", found=0, fix="mark it Fill(None)")


def contents(value):
    """Types, dtypes, shapes and values, in a form that == compares exactly."""
    if isinstance(value, Tensor) and value.is_nested:
        axis = [isinstance(size, torch.SymInt) for size in value.shape].index(True)
        return "jagged", axis, [contents(row) for row in value.unbind()]
    if isinstance(value, Tensor):
        return value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, contents(value.tolist())
    if isinstance(value, TensorDict | Step):
        return type(value), list(value.batch_size), value.device, contents(value.to_dict())
    if isinstance(value, Mapping):
        return type(value), {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [contents(item) for item in value]
    if isinstance(value, Rollout):
        return Rollout, [contents(getattr(value, name)) for name in Rollout.__slots__]
    if hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        return type(value), contents(vars(value))
    return type(value), value


@attrs.frozen
class Scheduler:
    sigmas: torch.Tensor = attrs.field(eq=torch.Tensor.tolist)


def _with_metrics(row):
    from tensordict import NonTensorData, TensorDict

    return TensorDict({"x": torch.tensor([row]), "metrics": NonTensorData({"lr": 0.5})}, [1])


# Batches of one row that release 0.1.0 read by a default which has changed since.
OLD_DEFAULTS = {
    "deque": lambda row: {"x": torch.tensor([row]), "recent": collections.deque([1, 2, 3])},
    "attrs": lambda row: {"x": torch.tensor([row]), "scheduler": Scheduler(torch.ones(5))},
    "object": lambda row: {"x": torch.tensor([row]), "steps": range(5)},
    "metrics": _with_metrics,
    "pixels": lambda row: {
        "x": torch.tensor([row]),
        "pixel_values": torch.ones(1, 3, 1, 1),
        "num_images": [1],
    },
}


def filled_with(make):
    buffer = PrioritizedBuffer(4)
    for row in range(3):
        buffer.add(make(row))
    return buffer


class Steps(TypedDict):
    """Release 0.1.0 passed over all of this where the class was a mapping's value."""

    tokens: Annotated[Int[Tensor, "b t"], Padded(1)]
    names: Annotated[list[str], RowIds()]
    seconds: Annotated[float, Reduced("max")]
    images: Annotated[list, Fill(None)]
    # The rows that were saved break this annotation.
    reward: Int[Tensor, " b"]


class ByStage(TypedDict):
    stages: dict[str, Steps]


def by_stage(numbers):
    tokens = torch.tensor(numbers)[:, None].repeat(1, 2)
    steps = {"tokens": tokens, "names": [*map(str, numbers)], "seconds": 1.5, "reward": tokens[:, 0] / 2}
    return {"stages": {"text": steps | {"images": None}}}


def used_by_stage():
    buffer = PrioritizedBuffer(4, schema=ByStage)
    buffer.add(by_stage([0, 1, 2]))
    return buffer

import copy
import dataclasses
import gc
import math
import pickle
import threading
import tracemalloc
import weakref
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import pytest
import torch
from replay_batches import Mode, Sampling, contents, reloaded, rollout
from replay_model import plain

from batchpact.contracts import (
    ContractError,
    Fill,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Shared,
    check_shards,
    ragged,
    register,
)
from batchpact.contracts.replay import PrioritizedBuffer, PrioritizedSampler


def every_row(buffer):
    """With equal priorities, a stratified draw of the buffer's size holds each row once."""
    batch, draw = buffer.sample(len(buffer))
    assert draw.indices.tolist() == list(range(len(buffer)))
    return batch


def holding(*batches, capacity=8, **options):
    buffer = PrioritizedBuffer(capacity, **options)
    for batch in batches:
        buffer.add(batch)
    return buffer


def test_every_kind_of_field_comes_back_with_its_row(device):
    buffer, sampler = PrioritizedBuffer(10, seed=3, device=device), PrioritizedSampler(10, seed=3)
    for first in (0, 4, 8):
        priorities = [1, 9, 0.1, 3]
        assert plain(buffer.add(rollout(range(first, first + 4)), priorities)) == plain(
            sampler.add(4, priorities)
        )
        batch, draw = buffer.sample(7, beta=0.9)
        assert plain(draw) == plain(sampler.sample(7, beta=0.9))
        assert contents(batch) == contents(rollout(draw.stamps.tolist(), ids=batch.ids, seconds=None))
        assert [row_id.partition("#")[0] for row_id in batch.ids] == [f"row{n}" for n in draw.stamps.tolist()]
        assert batch.input_ids.offsets() is batch.position_ids.offsets()
        for target in (buffer, sampler):
            target.update(draw.indices, [2] * 7, stamps=draw.stamps)
    assert (len(buffer), buffer.capacity, buffer.device.type) == (10, 10, device.type)


def test_a_repeated_row_gets_a_fresh_id():
    buffer = holding({"id": np.array(["a", "a#1"])}, fields={"id": RowIds()})
    batch, _ = buffer.sample(4)
    assert batch["id"].tolist() == ["a", "a#2", "a#1", "a#1#1"]
    check_shards([batch], fields={"id": RowIds()})


def test_an_id_is_refused_while_another_row_has_it():
    buffer = holding({"id": ["a", "b"]}, capacity=3, fields={"id": RowIds()})
    for ids, holder in ((["a"], "slot 0"), (["c", "b"], "slot 1"), (["c", "c"], "row")):
        with pytest.raises(ContractError, match=f"repeats .*{holder}"):
            buffer.add({"id": ids})
    for ids in (["c", "a"], ["d"], ["b"]):
        buffer.add({"id": ids})
    assert every_row(buffer) == {"id": ["a", "d", "b"]}


def changed(**fields):
    batch = rollout(range(4, 8))
    batch.extras |= fields.pop("extras", {})
    return dataclasses.replace(batch, **fields)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: changed(reward=torch.zeros(4)),
            "reward: dtype is float32 in shard 1, but bfloat16 in shard 0; shard 0 is",
        ),
        (lambda: changed(reward=torch.zeros(8, dtype=torch.bfloat16)), "reward: has 8 rows"),
        (lambda: changed(extras={"pixels": np.zeros((4, 3), np.uint8)}), "extras.pixels: row shape"),
        (lambda: changed(extras={"cells": None}), "extras.cells: absent in shard 1"),
        (lambda: changed(extras={"absent": [1, 2, 3, 4]}), "extras.absent: absent in shard 0"),
        (lambda: changed(extras={"cells": [threading.Lock()] * 4}), "extras.cells: .* can't be copied"),
        (lambda: changed(sampling=Sampling(Mode.SAMPLE, ["."])), r"(?s)sampling.stops\[0\].*make it per-row"),
        (
            lambda: changed(position_ids=ragged.pack([torch.ones(4, 2).long()] * 4, dim=1)),
            "position_ids: ragged",
        ),
        (lambda: {"reward": torch.ones(4)}, "is a dict in shard 1"),
        (lambda: rollout(range(4, 10)), "more rows than the buffer has slots"),
        (lambda: [{"reward": 1.0}], "collate"),
    ],
)
def test_a_batch_that_breaks_the_contract_is_refused_and_changes_nothing(make, message):
    buffer = holding(rollout(range(4)), capacity=5)
    before = contents(buffer.state_dict())
    with pytest.raises(ContractError, match=message):
        buffer.add(make())
    assert contents(buffer.state_dict()) == before


@pytest.mark.parametrize("priorities", [[1, 1, 1, math.nan], [1, 1]])
def test_bad_priorities_store_nothing_and_fix_no_contract(priorities):
    buffer = PrioritizedBuffer(5)
    with pytest.raises(ContractError, match="priorities"):
        buffer.add({"other": torch.ones(4)}, priorities)
    with pytest.raises(ContractError, match="nothing to sample"):
        buffer.sample(1)
    buffer.add(rollout(range(4)))
    with pytest.raises(ContractError, match="priorities"):
        buffer.add(rollout(range(4, 8)), priorities)
    assert contents(every_row(buffer)) == contents(rollout(range(4), seconds=None))


def test_batches_of_no_rows_are_ignored():
    buffer = holding({"other": torch.ones(0)}, {"x": torch.ones(2)}, {})
    assert buffer.add({"x": torch.ones(0)}).tolist() == []
    assert contents(every_row(buffer)) == contents({"x": torch.ones(2)})


def test_reduced_fields_may_vary_and_come_back_as_none():
    class Step(TypedDict):
        x: torch.Tensor
        loss: Annotated[float, Reduced("mean")]

    options = {"schema": Step, "fields": {"timing": Reduced("max")}}
    steps = [
        {"x": torch.ones(1), "loss": loss, "timing": {key: 1.0}} for loss, key in ((1.0, "a"), (2.0, "b"))
    ]
    buffer = reloaded(holding(*steps, **options), PrioritizedBuffer(8, **options))
    buffer.add(steps[0])
    assert contents(every_row(buffer)) == contents({"x": torch.ones(3), "loss": None, "timing": None})
    with pytest.raises(ContractError, match="Step requires it"):
        buffer.add({"loss": 1.0, "y": torch.ones(1)})


def test_nothing_is_shared_with_the_caller():
    def vandalise(batch):
        for tensor in (
            batch.reward,
            batch.input_ids.values(),
            batch.log_probs,
            batch.mask,
            batch.extras["sigmas"],
        ):
            tensor.zero_()
        batch.extras["pixels"][:] = 0
        batch.extras["cells"][1]["turns"].clear()
        batch.sampling.stops.clear()

    buffer = holding(batch := rollout(range(4)))
    vandalise(batch)
    vandalise(every_row(buffer))
    assert contents(every_row(buffer)) == contents(rollout(range(4), seconds=None))


def test_no_graph_is_kept_and_inference_mode_is_no_obstacle():
    fields = {"jagged": Ragged(1), "padded": Padded(1)}
    buffer, weight = PrioritizedBuffer(8, fields=fields), torch.ones(2, 3, requires_grad=True)

    def batch():
        return {"dense": weight * 2, "jagged": weight * 2, "padded": weight * 2, "cells": list(weight * 2)}

    with torch.inference_mode():
        buffer.add(batch())
    buffer.add(batch())
    *tensors, cells = every_row(buffer).values()
    assert not any(tensor.requires_grad or tensor.is_inference() for tensor in tensors + cells)


ALIVE = weakref.WeakSet()


class Counted:
    def __new__(cls):
        ALIVE.add(cell := super().__new__(cls))
        return cell


def test_overwritten_rows_are_freed():
    buffer = PrioritizedBuffer(6, fields={"tokens": Ragged(1)})
    for _ in range(10):
        buffer.add({"cells": [Counted() for _ in range(4)], "tokens": torch.ones(4, 100)})
    gc.collect()
    assert len(ALIVE) == 6 + 1  # and the row that stands for the contract
    rows = buffer._storage.stores["tokens",].ring
    assert [row.untyped_storage().nbytes() for row in rows] == [400] * 6


def test_work_does_not_grow_with_the_capacity_or_the_number_of_adds():
    def allocated(capacity, adds):
        buffer = PrioritizedBuffer(capacity, fields={"id": RowIds()})
        count = capacity // adds
        for add in range(adds):
            buffer.add(
                {"id": [f"{add}.{row}" for row in range(count)], "x": np.ones(count), "y": [0] * count}
            )
        tracemalloc.start()
        try:
            buffer.add({"id": ["new"], "x": np.ones(1), "y": [0]})
            buffer.sample(4)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    allocated(50_000, adds=500)  # the first use of a kernel in a process loads it
    assert allocated(50_000, adds=500) < 2 * allocated(8, adds=1) < 100_000


def test_a_fill_field_may_come_late_and_go_again():
    fields = {"bonus": Fill(-1), "tokens": [Ragged(1), Fill(None)], "mask": Padded(1)}
    buffer = holding(*({"x": [n], "mask": torch.ones(1, n)} for n in (1, 2, 3)), capacity=4, fields=fields)
    buffer.add({"x": [4], "mask": torch.ones(1, 1), "bonus": torch.tensor([5]), "tokens": torch.ones(1, 2)})
    buffer.add({"x": [5], "mask": torch.ones(1, 1)})
    batch = every_row(buffer)
    assert (batch["x"], batch["bonus"].tolist()) == ([5, 2, 3, 4], [-1, -1, -1, 5])
    assert ragged.lengths(batch["tokens"]).tolist() == [0, 0, 0, 2]
    buffer.update([2], [0])
    assert buffer.sample(3)[0]["mask"].tolist() == [[1, 0], [1, 1], [1, 0]]


def test_pixels_packed_by_patch_and_packed_lists():
    def batch(*counts):
        return {
            "num_images": list(counts),
            "image_grid_thw": torch.tensor([[1, 2, count] for count in counts for _ in range(count)])
            .view(-1, 3)
            .long(),
            "pixel_values": torch.cat([torch.full((2 * count**2, 5), count) for count in counts]),
            "names": [f"{count}.png" for count in counts for _ in range(count)],
        }

    fields = {"names": Packed(lengths="num_images")}
    buffer = holding(batch(0, 2), batch(0), batch(1, 3), capacity=4, fields=fields)
    resumed = reloaded(buffer, PrioritizedBuffer(4, fields=fields))
    assert contents(every_row(resumed)) == contents(batch(3, 2, 0, 1))


class Transition(NamedTuple):
    observation: torch.Tensor
    action: tuple


@dataclasses.dataclass
class Prompts:
    """Joins by its own rule, under which the widths may differ."""

    ids: Annotated[list[str], RowIds()]
    tokens: torch.Tensor
    seconds: Annotated[float, Reduced("max")] = 0.0

    @classmethod
    def concat(cls, parts):
        rows = [row for part in parts for row in part.tokens]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=9)
        return cls([row_id for part in parts for row_id in part.ids], tokens)


class Columns:
    def __init__(self, **columns):
        self.columns = columns


class ColumnsAdapter:
    def flatten(self, batch):
        return batch.columns, None

    def unflatten(self, fields, context):
        return Columns(**fields)


register(Columns, ColumnsAdapter())


def test_named_tuples_tuples_and_registered_containers():
    def batch(*rows):
        return Transition(torch.tensor(rows), rows), Columns(x=np.array(rows))

    transition, columns = every_row(reloaded(holding(batch(1, 2), batch(3)), PrioritizedBuffer(8)))
    assert contents(transition) == contents(batch(1, 2, 3)[0])
    assert type(columns) is Columns and columns.columns["x"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("again", [["a", "x"], ["x", "b"], ["b", "a"], ["a", "b"]])
def test_an_id_that_returns_in_a_batch_that_wraps_around_is_still_known(again):
    buffer = PrioritizedBuffer(4, fields={"id": RowIds()})
    for ids in (["p", "q", "r"], ["b", "a"], ["s", "t"], again):  # the last overwrites slots 3 and 0
        buffer.add({"id": ids})
    for slot, row_id in zip((3, 0), again, strict=True):
        with pytest.raises(ContractError, match=f"repeats that of slot {slot}"):
            buffer.add({"id": [row_id]})


def test_a_class_with_its_own_concat_is_joined_by_it():
    batches = [{"prompts": Prompts([name], torch.ones(1, width))} for name, width in (("a", 1), ("b", 2))]
    buffer = reloaded(holding(*batches), PrioritizedBuffer(8))
    expected = Prompts(["a", "a#1", "b", "b#1"], torch.tensor([[1.0, 9]] * 2 + [[1, 1]] * 2), None)
    assert contents(buffer.sample(4)[0]) == contents({"prompts": expected})
    with pytest.raises(ContractError, match="repeats that of slot 0"):
        buffer.add(batches[0])


@dataclasses.dataclass
class Reference:
    keys: list[str]
    shape: tuple
    dtype: str = "float32"

    @classmethod
    def concat(cls, parts):
        keys = [key for part in parts for key in part.keys]
        return cls(keys, (len(keys),))

    def select(self, indices):
        return Reference([self.keys[index] for index in indices], (len(indices),))


def test_lazy_references_stay_lazy():
    buffer = holding({"video": Reference(["a", "b"], (2,))}, {"video": Reference(["c"], (1,))})
    assert every_row(reloaded(buffer, PrioritizedBuffer(8))) == {"video": Reference(["a", "b", "c"], (3,))}


def test_an_opaque_shared_value_is_kept_as_it_is():
    tokenizer = threading.Lock()
    buffer = holding(*[{"x": [1], "tokenizer": tokenizer}] * 2, fields={"tokenizer": Shared()})
    assert every_row(buffer)["tokenizer"] is tokenizer


def test_a_transition_of_scalars_is_refused_and_a_batch_of_no_rows_is_not():
    buffer = PrioritizedBuffer(4)
    for _ in range(2):
        with pytest.raises(ContractError, match=r"nothing to store|has no rows"):
            buffer.add({"reward": torch.tensor(1.0), "done": False})
        for empty in ({}, {"reward": None}, {"reward": torch.ones(0), "done": False}):
            assert buffer.add(empty).tolist() == []
        buffer.add({"reward": torch.ones(1), "done": False})
    assert len(buffer) == 2


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_clone_outlives_its_original_which_is_freed_at_once(clone):
    """Packed and Fill fields look up their parent, which they refer to weakly."""

    def batch(first, **more):
        nested = {"sizes": torch.tensor([1, 2]), "patches": torch.arange(3) + first, **more}
        return {"rollout": rollout([first, first + 1]), "images": nested}

    def go_on(buffer):
        gc.collect()
        buffer.add(batch(4))
        return contents(buffer.sample(7)[0])

    fields = {"images.score": Fill(0), "images.patches": Packed(lengths="sizes")}
    original = holding(batch(0), batch(2, score=torch.ones(2)), capacity=5, fields=fields)
    twin, expected, storage = clone(original), go_on(original), weakref.ref(original._storage)
    gc.disable()
    try:
        del original
        assert storage() is None
    finally:
        gc.enable()
    assert go_on(twin) == expected


@pytest.mark.parametrize("cls", [PrioritizedSampler, PrioritizedBuffer])
def test_replay_runs_between_compiled_graphs(cls):
    def step(replay, rows):
        replay.add(rows)
        drawn = replay.sample(5)
        draw = drawn if cls is PrioritizedSampler else drawn[1]
        replay.update(draw.indices, draw.weights + draw.indices, stamps=draw.stamps)
        return draw

    rows = 2 if cls is PrioritizedSampler else {"tokens": rollout([1, 2]).input_ids}
    compiled, ours, theirs = torch.compile(step, backend="eager"), cls(7), cls(7)
    assert [plain(compiled(ours, rows)) for _ in range(3)] == [plain(step(theirs, rows)) for _ in range(3)]


@pytest.mark.parametrize("sizes", [[1, 1], [3], [3, 2]])
def test_a_derived_attribute_is_worked_out_for_the_sample(sizes):
    @dataclasses.dataclass
    class Sized:
        reward: torch.Tensor

        def __post_init__(self):
            self.size = len(self.reward)

    buffer = PrioritizedBuffer(8)
    for size in sizes:
        buffer.add(Sized(torch.ones(size)))
    assert buffer.sample(4)[0].size == 4

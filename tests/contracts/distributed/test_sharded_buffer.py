"""A ShardedBuffer on real gloo, beside one buffer that holds all its shards end to end."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_batches import subgroup, traffic
from replay_batches import contents

from batchpact.contracts import ContractError, Fill, Groups, Padded, Ragged, Reduced, RowIds, ragged, select
from batchpact.contracts.replay import PrioritizedBuffer, ShardedBuffer, streaming

pytestmark = pytest.mark.xdist_group("ranks")

TOTAL = 12
FIELDS = {"id": RowIds(), "tokens": Ragged(2), "seconds": Reduced("max")}
SAMPLES = Path(__file__).parents[1] / "replay/samples"
# For each world size. A rank's place in two of these is not its global rank.
GROUPS = {1: (2,), 2: (0, 1), 3: (1, 2, 3), 4: (0, 1, 2, 3)}


def rows(numbers):
    numbers = list(numbers)
    return {
        "id": [f"row{n}" for n in numbers],
        "number": torch.tensor(numbers),
        "tokens": ragged.pack([torch.full((2, n % 4), n) for n in numbers], dim=2),
        "temperature": 0.7,
        "seconds": float(numbers[0]),
    }


def priority(number):
    return (number * 7 % 5 + 1) * 0.37


def sharded(rank, size, fields=FIELDS, **options):
    """None on the ranks outside the group."""
    group = subgroup(*GROUPS[size])
    return (
        ShardedBuffer(TOTAL // size, group=group, fields=fields, **options) if rank in GROUPS[size] else None
    )


def fill(buffer, slots, *, first=0):
    """Give this rank those of the slots that it owns. Row `first + n` goes into slot `n`."""
    index = buffer._sampler.index
    if own := [slot for slot in slots if slot // buffer.capacity == index]:
        assert buffer.add(rows(first + n for n in own), list(map(priority, own))).tolist() == own


def whole(slots, **options):
    """The same slots in one buffer, where a priority of 0 stands for an unfilled one."""
    buffer = PrioritizedBuffer(TOTAL, fields=FIELDS, **options)
    buffer.add(rows(range(TOTAL)), [priority(n) * (n in slots) for n in range(TOTAL)])
    return buffer


def learn_alike(buffer, model, *, rounds=2):
    """Sample and update both. This rank must get its part of the model's draws, bit for bit."""
    index, size = buffer._sampler.index, TOTAL // buffer.capacity
    own = slice(index * 24 // size, (index + 1) * 24 // size)
    for round in range(rounds):
        options = {"beta": 0.7, "shuffle": round % 2 == 1}
        (batch, draw), (expected, drawn) = buffer.sample(24 // size, **options), model.sample(24, **options)
        assert contents(list(draw)) == contents([part[own] for part in drawn])
        assert contents(batch) == contents(select(expected, own, fields={"tokens": Ragged(2)}))
        errors = torch.arange(24) * (round + 1.3) % 7
        buffer.update(draw.indices, errors[own], stamps=draw.stamps)
        model.update(drawn.indices, errors, stamps=drawn.stamps)
    return True


@pytest.mark.parametrize(
    ("size", "slots"),
    [*((size, range(TOTAL)) for size in GROUPS), (4, [0, 6, 7, 8, 9, 10]), (3, [4]), (2, [6, 7])],
)
def test_the_draws_are_those_of_one_buffer_even_with_empty_and_uneven_shards(four, size, slots):
    def job(rank):
        if (buffer := sharded(rank, size, seed=2**63 + 1)) is not None:
            fill(buffer, slots)
            return learn_alike(buffer, whole(slots, seed=2**63 + 1))
        return None

    assert four.run(job).count(True) == size


@pytest.mark.parametrize("default", ["largest_seen", "largest_stored"])
def test_default_priorities_and_stale_updates_span_the_ranks(four, default):
    def job(rank):
        buffer = sharded(rank, 4, default_priority=default)
        model = whole(range(TOTAL), default_priority=default)
        fill(buffer, range(TOTAL))
        for each in (buffer, model):
            for value in (900, 5):
                is_sender = rank == 2 or each is model
                each.update([11] * is_sender, [value] * is_sender)
        row = rows([20]) | {"id": "new", "number": 20, "tokens": [[1], [2]]}
        assert model.add_row(row) == 0 and (rank or buffer.add_row(row) == 0)
        buffer.update([0, 1], [3, 3], stamps=[0, 1])
        model.update([0, 1] * 4, [3, 3] * 4, stamps=[0, 1] * 4)
        return learn_alike(buffer, model), buffer.stale_updates, len(buffer)

    assert four.run(job) == [(True, 4, 3)] * 4


def test_padding_and_fills_join_across_ranks(two):
    def job(rank):
        buffer = ShardedBuffer(1, fields={"mask": Padded(1), "bonus": Fill(-1)})
        buffer.add(
            {"mask": np.ones((1, rank + 1))} | ({"bonus": torch.tensor([5])} if rank else {}), [1 + 9 * rank]
        )
        batch, draw = buffer.sample(30)
        return draw.indices.tolist(), batch["mask"].tolist(), batch["bonus"].tolist()

    slots, masks, bonuses = two.run(job)[0]
    assert set(slots) == {0, 1}
    assert masks == [[1, slot] for slot in slots] and bonuses == [5 if slot else -1 for slot in slots]


def test_a_fill_field_that_one_rank_has_is_in_every_ranks_sample(four):
    def job(rank):
        fields = {"id": RowIds(), "bonus": Fill(-1), "image": Fill(None)}
        buffer = ShardedBuffer(2, fields=fields, alpha=1)
        extra = [{}, {"bonus": torch.tensor([5])}, None, {"image": ["cat"]}][rank]
        if extra is not None:
            buffer.add({"id": [str(rank)]} | extra, [2 if rank == 3 else 1])
        batch = buffer.sample(1)[0]  # a row of one shard, which no other is joined to
        return batch["id"], batch["bonus"].tolist(), batch["image"]

    expected = [("0", -1, None), ("1", 5, None), ("3", -1, "cat"), ("3#1", -1, "cat")]
    assert four.run(job) == [tuple([cell] for cell in row) for row in expected]


def test_a_sample_may_break_the_groups_that_add_requires(two):
    def job(rank):
        buffer = ShardedBuffer(2, fields={"uid": Groups(2)})
        buffer.add({"uid": [rank, rank]}, [1, 1] if rank else [1, 0])
        return buffer.sample(3)[0]["uid"]

    assert two.run(job) == [[0, 0, 1], [1, 1, 1]]


FAULTS = {
    "a NaN": (lambda b: b.update([0, 7], [1, math.nan]), "priorities[1]: on rank 2, is NaN"),
    "an unfilled slot": (lambda b: b.update([11], [1]), "indices[0]: on rank 2, is an unfilled slot"),
    "a slot of no rank": (lambda b: b.update([12], [1]), "indices[0]: on rank 2, is out of range"),
    "another's stamp": (lambda b: b.update([1], [1], stamps=[4]), "stamps[0]: on rank 2, doesn't belong"),
    "lengths that differ": (lambda b: b.update([1, 2], [1]), "priorities: on rank 2, has the wrong shape"),
    "another call": (lambda b: b.sample(2), "rank 2 called sample(), but rank 0 called update()"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_update_on_one_rank_raises_on_all_and_changes_nothing(four, name):
    def job(rank):
        fill(buffer := sharded(rank, 4), range(11))
        before = buffer.state_dict()["checksum"]
        try:
            FAULTS[name][0](buffer) if rank == 2 else buffer.update([0, 3, 6, 9], [9] * 4)
        finally:
            assert buffer.state_dict()["checksum"] == before

    for error in four.outcomes(job):
        assert str(error).startswith(FAULTS[name][1]) and error.shard == 2


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"n": 3}, "n: is 3 on rank 3, but 2 on rank 0"),
        ({"n": 0}, "n: on rank 3, is not a valid value"),
        ({"seed": 3}, "seed: is 3 on rank 3, but 0 on rank 0"),
        ({"dtype": torch.int32}, "x: dtype is int32 in rank 3, but int64 in rank 0"),
        ({"id": "2"}, "row id '2' repeats row 0 of rank 2"),
    ],
)
def test_ranks_that_differ_are_named_by_sample(four, odd, message):
    def job(rank):
        own = {"n": 2, "seed": 0, "dtype": torch.int64, "id": str(rank)} | (odd if rank == 3 else {})
        buffer = sharded(rank, 4, {"id": RowIds()}, seed=own["seed"], alpha=1)
        buffer.add({"x": torch.ones(1, dtype=own["dtype"]), "id": [own["id"]]}, [[3, 3, 1, 1][rank]])
        buffer.sample(own["n"])

    assert message in str(four.error(job))


def test_sampling_nothing_raises_on_all(two):
    def job(rank):
        ShardedBuffer(4).sample(1)

    assert "nothing to sample" in str(two.error(job))


def test_only_totals_and_drawn_rows_travel(four):
    def job(rank):
        sent = []
        for capacity in (100, 4000):
            buffer = ShardedBuffer(capacity)
            buffer.add({"x": torch.ones(capacity, 40)})
            buffer.sample(1)  # the first also compares the ranks' contracts
            with traffic() as seen:
                _, draw = buffer.sample(64, shuffle=True)
            foreign = int((draw.indices // capacity != rank).sum())
            sent.append(
                (sum(size for name, size in seen if name == "recv"), foreign, seen.count(("allgather", 48)))
            )
        return sent

    for received, foreign, meetings in (entry for sent in four.run(job) for entry in sent):
        # 160 bytes of row and 24 of slot, stamp and mass, and under 600 of structure from each other rank.
        assert 0 < received - foreign * 184 < 3 * 600 and meetings == 4


@pytest.mark.parametrize("slots", [range(TOTAL), [0, 1, 6, 9, 10]])
def test_a_checkpoint_passes_through_every_world_size(four, tmp_path, slots):
    def job(rank):
        model = whole(slots, seed=4)
        for step, size in enumerate((4, 3, 1, 2, 2, 4)):
            if (buffer := sharded(rank, size, seed=4 if step == 0 else 0)) is None:
                drawn = model.sample(24, beta=0.7)[1]
                model.update(drawn.indices, torch.arange(24) * 1.3 % 7)
            else:
                buffer.load(tmp_path) if step else fill(buffer, slots)
                learn_alike(buffer, model, rounds=1)
                buffer.save(tmp_path)
            dist.barrier()
        return len(buffer)

    assert sum(four.run(job)) == len(slots) and len(list(tmp_path.iterdir())) == 2


def test_after_a_change_of_world_size_gaps_fill_first_then_the_oldest_go_and_stamps_hold(four, tmp_path):
    def job(rank):
        old, new = sharded(rank, 4), sharded(rank, 2)
        fill(old, [0, 1, 2, 3])
        fill(old, [0], first=20)
        old.save(tmp_path)
        if new is None:
            return None
        new.load(tmp_path)
        # Slot 0 was overwritten once, so its first stamp is stale.
        new.update([0, 0, 1], [9, 9, 9], stamps=[0, TOTAL, 1])
        slots = new.add(rows(range(30 + 10 * rank, 35 + 10 * rank))).tolist()
        new.update([1, 3], [9, 9], stamps=[1, 3])
        twin = ShardedBuffer(6, group=new._group, fields=FIELDS)
        twin.load_state_dict(new.state_dict())
        batch, draw = new.sample(9)
        assert contents(twin.sample(9)) == contents((batch, draw))
        drawn = zip(draw.indices.tolist(), batch["number"].tolist(), strict=True)
        return slots, new.stale_updates, dict(drawn)

    (first, stale, drawn), (second, _, _) = four.run(job)[:2]
    assert (first, second, stale) == ([4, 5, 1, 2, 0], [6, 7, 8, 9, 10], 4)
    assert drawn == {4: 30, 5: 31, 1: 32, 2: 33, 0: 34, 3: 3}


def test_a_plain_buffers_checkpoint_spreads_over_ranks_but_not_the_reverse(four, tmp_path):
    whole(range(TOTAL)).save(tmp_path)

    def job(rank):
        (buffer := sharded(rank, 4)).load(tmp_path)
        buffer.dump(tmp_path / "dump", 0)
        buffer.save(tmp_path)
        with pytest.raises(TypeError, match="use save"):
            pickle.dumps(buffer)
        return learn_alike(buffer, whole(range(TOTAL)), rounds=1)

    assert all(four.run(job)) and len(list(tmp_path.glob("dump/rank_*/step_0_tree.bin"))) == 4
    with pytest.raises(ContractError, match="checkpoint of a sharded buffer"):
        PrioritizedBuffer(TOTAL, fields=FIELDS).load(tmp_path)


def test_a_failed_save_or_a_damaged_part_on_one_rank_changes_nothing_on_any(four, tmp_path):
    def job(rank):
        fill(buffer := sharded(rank, 4), range(TOTAL))
        buffer.save(tmp_path)
        files, other = sorted(tmp_path.rglob("*")), sharded(rank, 4)
        fill(other, range(6), first=20)
        before = other.state_dict()["checksum"]
        with pytest.raises(ContractError, match="on rank 1, is not the folder that the first rank saves to"):
            other.save(tmp_path / "elsewhere" if rank == 1 else tmp_path)
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(ContractError, match="save failed on rank 3"),
        ):
            if rank == 3:
                patch.setattr(streaming, "write_shard", lambda *_: Path("/dev/full").write_text("x"))
            other.save(tmp_path)
        dist.barrier()
        assert sorted(tmp_path.rglob("*")) == files
        dist.barrier()
        if rank == 3:
            next(tmp_path.glob("*/00003-*")).write_bytes(b"")
        with pytest.raises(ContractError, match="on rank 3, is damaged"):
            other.load(tmp_path)
        return other.state_dict()["checksum"] == before

    assert all(four.run(job))


def test_ranks_that_differ_in_their_default_priority_are_named_by_load(two, tmp_path):
    PrioritizedBuffer(4).save(tmp_path)

    def job(rank):
        ShardedBuffer(2, default_priority=["largest_seen", "largest_stored"][rank]).load(tmp_path)

    assert "default_priority: is 'largest_stored' on rank 1" in str(two.error(job))


def test_a_load_that_would_join_equal_ids_changes_nothing_on_any_rank(four, tmp_path):
    def job(rank):
        old, new = sharded(rank, 4), sharded(rank, 2)
        old.add(rows([3 * rank, 3 * rank + 1, 0 if rank == 1 else 3 * rank + 2]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streaming, "SMALLEST_PART", 1)  # so that the two rows are many parts apart
            old.save(tmp_path)
        if new is not None:
            fill(new, [0, 6], first=20)
            before = new.state_dict()["checksum"]
            with pytest.raises(ContractError, match="row id 'row0' is in two shards"):
                new.load(tmp_path)
            return new.state_dict()["checksum"] == before
        return None

    assert four.run(job) == [True, True, None, None]


def test_the_version_1_samples_load(two):
    """Saved by two ranks that had loaded a checkpoint of four."""
    slots = [0, 1, 6, 9, 10]

    def job(rank):
        loaded, restored = (ShardedBuffer(6, fields=FIELDS) for _ in range(2))
        loaded.load(SAMPLES / "sharded_checkpoint_v1")
        restored.load_state_dict(torch.load(SAMPLES / f"shard_{rank}_v1.pt", weights_only=True))
        with pytest.raises(ContractError, match="another rank or world size"):
            restored.load_state_dict(torch.load(SAMPLES / f"shard_{1 - rank}_v1.pt", weights_only=True))
        return [learn_alike(buffer, whole(slots, seed=4), rounds=1) for buffer in (loaded, restored)]

    assert two.run(job) == [[True, True]] * 2

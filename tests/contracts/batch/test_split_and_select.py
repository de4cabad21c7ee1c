import dataclasses
import gc
import weakref
from typing import Annotated

import numpy as np
import pytest
import torch
from jaxtyping import Float
from launches import triton_launches
from references import Reference
from rollouts import Rollout, plain, refused, rollout
from torch import Tensor, ones, tensor

from batchpact.contracts import (
    ContractError,
    Packed,
    Reduced,
    RowIds,
    Rows,
    Schema,
    check,
    checked,
    collate,
    concat,
    describe,
    fuse,
    pad_to_multiple,
    ragged,
    select,
    split,
    unfuse,
)


@pytest.mark.parametrize(
    ("indices", "rows"),
    [
        ([4, 0, -2], [4, 0, 3]),
        (slice(1, 4), [1, 2, 3]),
        (slice(None, None, -2), [4, 2, 0]),
        (slice(3, 3), []),
        (tensor([True, False, False, True, False]), [0, 3]),
        (np.array([], dtype=int), []),
    ],
)
def test_all_fields_of_a_row_move_together(device, indices, rows):
    selected = select(rollout(range(5), device), indices)
    assert plain(check(selected)) == plain(rollout(rows))


@pytest.mark.parametrize(
    ("parts", "sizes"), [(1, [5]), (3, [2, 2, 1]), (7, [1] * 5 + [0] * 2), ([0, 4, 1], [0, 4, 1])]
)
def test_split(device, parts, sizes):
    starts = np.cumsum([0, *sizes])
    expected = [rollout(range(start, start + size)) for start, size in zip(starts, sizes, strict=False)]
    assert plain(split(rollout(range(5), device), parts)) == plain(expected)


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_one_launch_serves_all_fields_and_parts(device):
    batch = rollout(range(5), device)
    with triton_launches() as launched:
        split(batch, 3)
        select(batch, [3, 1])
    assert len(launched) == 2


def test_a_zero_row_batch_keeps_its_schema_through_every_operation():
    empty = rollout([])
    results = [
        concat([empty, empty]),
        select(empty, []),
        *split(empty, 2),
        pad_to_multiple(empty, 4)[0],
        *unfuse(empty),
    ]
    assert plain(results) == plain([empty] * 7)


def test_parts_own_their_memory_and_pass_gradients():
    x = ones(4, 1000, requires_grad=True)
    first, second = split({"x": x}, [1, 3])
    assert first["x"].untyped_storage().nbytes() == 4000
    (first["x"].sum() + 2 * select(second, [0, 0])["x"].sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 4, 0, 0]


def test_a_ragged_field_stays_ragged_where_lengths_coincide():
    selected = select(rollout(range(11)), [0, 5, 10]).position_ids
    assert [row.shape for row in selected.unbind()] == [(4, 1)] * 3
    ragged.validate(selected, dim=2)


def test_object_arrays_stay_one_dimensional():
    cells = np.empty(3, dtype=object)
    cells[:] = [[1, 2], [3, 4], [5]]
    selected = select({"cells": cells}, [0, 1])
    assert concat([selected, selected])["cells"].shape == (4,)


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda ids: np.array(ids, dtype=object)])
def test_a_repeated_row_gets_a_fresh_id(kind):
    batch, fields = {"ids": kind(["a", "a#1", "b"])}, {"ids": RowIds()}
    once = select(batch, [0, 0, 2, 0, 1, 1], fields=fields)
    assert plain(once["ids"]) == plain(kind(["a", "a#2", "b", "a#3", "a#1", "a#1#1"]))


@pytest.mark.parametrize(
    ("n", "rows"), [(1, [0, 1, 2]), (3, [0, 1, 2]), (4, [0, 1, 2, 0]), (8, [0, 1, 2] * 2 + [0, 1])]
)
def test_pad_to_multiple(n, rows):
    padded, is_real = pad_to_multiple(rollout(range(3)), n)
    assert plain(check(padded)) == plain(rollout(rows, ids=padded.ids))
    assert plain(select(padded, is_real)) == plain(rollout(range(3)))


@pytest.mark.parametrize("parts", [1, 3, 9, [0, 7]])
def test_reduced_values_are_not_counted_twice(parts):
    batch = {"x": ones(7), "sum": 10, "tensor": tensor([3, 4]), "collect": [1, 2], "mean": 0.1, "max": 2.5}
    fields = {how: Reduced(how) for how in ("sum", "collect", "mean", "max")} | {"tensor": Reduced("sum")}
    assert plain(concat(split(batch, parts, fields=fields), fields=fields)) == plain(batch)


def test_a_mean_does_not_depend_on_grouping():
    a, b, c = ({"x": ones(rows), "loss": loss} for rows, loss in [(1, 8.0), (3, 4.0), (4, 1.0)])

    def join(*shards):
        return concat(shards, fields={"loss": Reduced("mean")})

    assert (
        join(a, b, c)["loss"]
        == join(join(a, b), c)["loss"]
        == pytest.approx(join(a, join(b, c))["loss"])
        == 3
    )


def test_lazy_references_are_selected_by_their_own_method():
    batch = {"r": Reference("abc"), "flat": Reference("xyzw"), "cuts": [0, 1, 1, 4]}
    selected = select(batch, [2, 0], fields={"flat": Packed("cuts")})
    assert (selected["r"].rows, selected["flat"].rows, selected["cuts"]) == (
        ["c", "a"],
        list("yzwx"),
        [0, 3, 4],
    )


def test_a_reference_that_can_only_be_sliced():
    class Sliced(Reference):
        def select(self, indices):
            raise NotImplementedError("only slices")

        def slice(self, start, stop):
            return Sliced(self.rows[start:stop])

    assert [part["r"].rows for part in split({"r": Sliced("abc")}, [2, 0, 1])] == [["a", "b"], [], ["c"]]
    with refused("cannot select rows: only slices", "r"):
        select({"r": Sliced("abc")}, [2, 0])


def test_a_tuple_of_batches_splits_together():
    batches = (rollout(range(4)), {"uid": ["r0", "r1", "r2", "r3"]}, ones(4), 0.5)
    parts = split(batches, 2, fields={"uid": RowIds()})
    assert plain(parts[1]) == plain((rollout([2, 3]), {"uid": ["r2", "r3"]}, ones(2), 0.5))
    assert plain(concat(parts, fields={"uid": RowIds()})) == plain(batches)


def test_a_tuple_of_batches_must_have_the_same_rows_and_ids():
    with refused("has 3 rows, but the batch has 4", "[1].x"):
        split((rollout(range(4)), {"x": ones(3)}), 2)
    with refused("'r3' is not 'r2'", "[1].ids[2]"):
        split((rollout(range(4)), rollout([0, 1, 3, 2])), 2)


@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [0, 1] * 3])
def test_fuse_undoes_unfuse(copies, rows):
    fused = rollout(rows)
    if len(set(rows[: 6 // copies])) < 6 // copies:
        with pytest.raises(ContractError, match="repeats"):
            unfuse(fused, copies)
        return
    parts = unfuse(fused, copies)
    assert isinstance(parts, tuple)
    assert plain(parts[-1]) == plain(rollout(rows[-6 // copies :]))
    assert plain(fuse(parts)) == plain(fused)


@dataclasses.dataclass
class Guided:
    reward: Tensor
    embeds: tuple[Float[Tensor, " b"], Float[Tensor, " b"]]


@pytest.mark.parametrize(
    "store",
    [
        lambda reward, fused: {"reward": reward, "embeds": unfuse(fused)},
        lambda reward, fused: Guided(reward, tuple(unfuse(fused))),
    ],
)
def test_each_cond_row_stays_with_its_own_uncond(store):
    shards = [store(tensor([a, b]), tensor([a, b, -a, -b])) for a, b in [(1.0, 2.0), (3.0, 4.0)]]
    selected = select(concat(shards), [3, 0, 2])
    embeds = selected.embeds if isinstance(selected, Guided) else selected["embeds"]
    assert fuse(embeds).tolist() == [4, 1, 3, -4, -1, -3]


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda batch: select(batch, [3]), "index 3 is out of range for 3 rows"),
        (lambda batch: select(batch, [True]), "one entry per row"),
        (lambda batch: split(batch, [1, 1]), "sum to the row count"),
        (lambda batch: split(batch, 0), "at least one part"),
        (lambda batch: pad_to_multiple(batch, 0), "n must be"),
        (unfuse, "3 rows are not 2 copies"),
        (lambda batch: fuse([batch, {"x": torch.ones(2)}]), "part 1 has 2 rows"),
    ],
)
def test_bad_arguments_are_named(call, match):
    with pytest.raises(ContractError, match=match):
        call({"x": ones(3)})


def keep(batch: Annotated[Rollout, Rows("n")]) -> Rollout:
    return batch


@pytest.mark.parametrize(
    "use",
    [
        lambda batch: concat([batch, rollout([9])]),
        lambda batch: split({"inner": batch}, 2),
        lambda batch: select(batch, [1]),
        lambda batch: collate([{"x": batch.reward}]),
        lambda batch: check([{"inner": batch}], list[Annotated[dict, Schema()]]),
        checked(keep),
        describe,
    ],
)
def test_memory_is_freed_without_the_garbage_collector(use):
    batch = rollout(range(3))
    gc.disable()
    try:
        result = use(batch)
        watched = [weakref.ref(value.reward) for value in (batch, result) if isinstance(value, Rollout)]
        del batch, result
        assert [reference() for reference in watched] == [None] * len(watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [tensor, np.array])
def test_each_part_has_its_own_copy_of_a_reduced_array(make):
    batch = {"id": [0, 1], "loss": make([1.0])}
    first, second = split(batch, 2, fields={"loss": Reduced("mean")})
    first["loss"] += 5
    assert (batch["loss"].tolist(), second["loss"].tolist()) == ([1.0], [1.0])


@pytest.mark.parametrize("dim", [0, 1])
def test_the_gradients_of_many_large_parts_are_not_each_as_large_as_the_batch(dim):
    x = ones(256, 256, requires_grad=True)
    parts = split({"x": x}, 64, fields={"x": Rows(dim=dim)})
    loss = sum((part["x"] * number).sum() for number, part in enumerate(parts))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 10 * x.nbytes
    assert x.grad.movedim(dim, 0)[:, 0].tolist() == [row // 4 for row in range(256)]


def test_fresh_row_ids_keep_numpys_string_dtype():
    batch = {"uid": np.array(["a"], np.dtypes.StringDType())}
    ids = select(batch, [0, 0], fields={"uid": RowIds()})["uid"]
    assert (ids.tolist(), ids.dtype) == (["a", "a#1"], batch["uid"].dtype)

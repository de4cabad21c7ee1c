"""What concat refuses and merges. check_shards must say the same, of shards and of Signatures."""

import contextlib
import dataclasses
import enum
import math
import pickle
import threading
import types
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from launches import triton_launches
from references import Reference
from rollouts import Sampling, plain, refused, rollout
from torch import Tensor, ones, tensor
from verdicts import merges, rejects

from batchpact.contracts import (
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Shared,
    check_shards,
    concat,
    describe,
    ragged,
)


def test_rollouts_merge_on_every_backend(device):
    merged = merges([rollout(rows, device) for rows in ([0, 1, 2], [], [3], [4, 5, 6])])
    assert plain(merged) == plain(rollout(range(7)))
    assert (merged.position_ids * 2 - merged.position_ids).offsets() is merged.input_ids.offsets()


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_all_fields_are_joined_by_one_launch_of_our_kernel(device):
    shards = [rollout([0, 1], device), rollout([2], device)]
    with triton_launches() as launched:
        concat(shards)
    assert len(launched) == 1


def test_gradients_reach_every_shard(device):
    leaves = [ones(4, n, device=device, requires_grad=True) for n in (2, 3)]
    shards = [{"dense": x.sum(1)[None], "padded": x[:1], "rows": ragged.pack([x], dim=2)} for x in leaves]
    merged = concat(shards, fields={"padded": Padded(1)})
    (merged["dense"].sum() + 10 * merged["padded"].sum() + 100 * merged["rows"].values().sum()).backward()
    assert [x.grad[:, 0].tolist() for x in leaves] == [[111, 101, 101, 101]] * 2


def test_shared_values_that_differ():
    shards = [rollout([0]), rollout([1]), rollout([2], sampling=Sampling([0, 2]))]
    error = rejects(shards, r"^sampling\.sde_indices\[1\]: 1 != 2", "sampling.sde_indices[1]", 2)
    assert (error.expected, error.found) == (1, 2)


def test_a_plain_dataclass_is_shared_even_where_its_list_has_as_many_items_as_there_are_rows():
    shards = [{"x": ones(2), "sampling": Sampling(indices)} for indices in ([0, 1], [0, 2])]
    rejects(shards, r"^sampling\.sde_indices\[1\]: 1 != 2", "sampling.sde_indices[1]", 1)


@pytest.mark.parametrize(
    "convert", [torch.clone, Tensor.bfloat16, Tensor.numpy, lambda t: t.to(torch.float8_e4m3fn)]
)
def test_shared_tensors_that_differ_in_one_middle_element(convert):
    sigmas = torch.full((2, 10, 10), 0.5)
    sigmas[1, 3, 7] = 0.25
    shards = [{"x": ones(2), "sigmas": convert(s)} for s in sigmas]
    rejects(shards, r"^sigmas\.flat\[37\]: 0\.5 != 0\.25", "sigmas.flat[37]", 1, fields={"sigmas": Shared()})


class Plain:
    def __init__(self, weights):
        self.weights = weights


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Phase(enum.Enum):
    TRAIN, EVAL = 1, 2


def cycle(value):
    loop = {"value": value}
    loop["self"] = loop
    return loop


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (lambda n: [math.nan, n], "[1]"),
        (lambda n: tensor([math.nan, n]), ".flat[1]"),
        (lambda n: np.array([np.nan, n]), ".flat[1]"),
        (tensor, ""),
        (ones, ""),
        (lambda n: ones(1, dtype=[torch.int32, torch.int64][n - 1]), ""),
        (lambda n: {"a": {"b": (0, n)}}, ".a.b[1]"),
        (lambda n: dict.fromkeys("ab"[:n], 0), ".b"),
        (lambda n: [0] * n, ""),
        (lambda n: {0, n}, ""),
        (Phase, ".name"),
        (lambda n: [abs, len][n - 1], ""),
        (lambda n: Plain(tensor([0, n])), ".weights.flat[1]"),
        (Slotted, ".value"),
        (lambda n: types.SimpleNamespace(x=np.array([0, n])), ".x.flat[1]"),
        (lambda n: np.array([{"a": n}]), ".flat[0].a"),
        (lambda n: ragged.pack([ones(1), ones(n)], dim=1), ".lengths.flat[1]"),
        (lambda n: Reference(range(n)), ""),
        (lambda n: torch.device("cuda", n), ""),
        (cycle, ".value"),
    ],
)
def test_shared_equality_is_structural(make, where):
    def shards(*numbers):
        return [{"x": ones(1), "value": make(n)} for n in numbers]

    fields = {"value": Shared()}
    check_shards(shards(1, 1), fields=fields)
    check_shards([describe(shard, fields=fields) for shard in shards(1, 1)])
    for prepare in (
        lambda shard: shard,
        lambda shard: pickle.loads(pickle.dumps(describe(shard, fields=fields))),
    ):
        with refused("!=", "value" + where, 2):
            check_shards(map(prepare, shards(1, 1, 2)), fields=fields)


@pytest.mark.parametrize(
    "convert", [torch.clone, Tensor.numpy, Tensor.tolist, lambda t: str(t.abs().tolist())]
)
def test_a_signature_holds_a_digest_of_a_large_shared_value(convert):
    values = torch.rand(50_000, generator=torch.Generator().manual_seed(0)).repeat(3, 1)
    values[:, :2] = tensor([[0.0, math.nan], [-0.0, -math.nan], [0.0, math.nan]])
    values[2, 25_000] += 1
    signatures = [describe({"x": ones(1), "big": convert(v)}, fields={"big": Shared()}) for v in values]
    assert len(pickle.dumps(signatures[0])) < 2000
    check_shards(signatures[:2])
    with refused("digest .* != digest", "big", 2):
        check_shards(signatures)


def test_a_signature_is_a_snapshot_and_holds_no_tensor():
    batch = rollout(range(2), sampling=Sampling([0, tensor(1)]))
    before = describe(batch)
    assert b"torch._utils" not in pickle.dumps(before)
    batch.sampling.sde_indices[1] += 1
    batch.ids = ["a", "b"]
    with refused("1 != 2", "sampling.sde_indices[1]", 1):
        check_shards([before, batch])


def test_a_shared_value_that_cannot_leave_the_process_is_named():
    batch = {"x": ones(1), "lock": threading.Lock()}
    assert concat([batch, batch])["lock"] is batch["lock"]
    with refused("cannot be compared across processes", "lock"):
        describe(batch)


def test_a_shared_value_that_one_shard_lacks():
    rejects([{"x": ones(1), "lr": 0.1}, {"x": ones(1)}], "0.1 != None", "lr", 1)
    assert merges([{"x": ones(0)}, {"x": ones(1), "lr": 0.1}])["lr"] == 0.1


@pytest.mark.parametrize("field", ["reward", "log_probs", "position_ids", "images", "ids"])
def test_a_field_that_is_none_in_one_shard(field):
    rejects([rollout([0]), rollout([1], **{field: None}), rollout([2])], "absent in shard 1", field, 1)
    assert plain(merges([rollout([], **{field: None}), rollout([1])])) == plain(rollout([1]))


@pytest.mark.parametrize("lacking", [{}, {"extra": None}, {"extra": []}])
@pytest.mark.parametrize("extra", [ones(2), ["a", "b"], np.ones(2)])
def test_a_missing_key_none_and_an_empty_list_are_all_absent(extra, lacking):
    full = {"x": ones(2), "extra": extra}
    rejects([{"x": ones(2), **lacking}, full], "absent in shard 0", "extra", 0)
    assert plain(merges([{"x": ones(0), **lacking}, full, {}])) == plain(full)
    assert plain(merges([{"x": ones(1), **lacking}] * 2)) == plain({"x": ones(2), **lacking})


def test_a_nested_batch_that_one_shard_lacks():
    full = {"x": ones(2), "media": {"pixels": ones(2, 3)}}
    rejects([full, {"x": ones(1), "media": None}], "absent in shard 1", "media", 1)
    merged = merges([full, {"x": ones(1)}], fields={"media": Fill(0)})
    assert merged["media"]["pixels"][:, 0].tolist() == [1, 1, 0]


def test_image_only_and_video_only_shards():
    images = {"x": ones(2), "images": ["i0", "i1"], "videos": [None, None]}
    videos = {"x": ones(1), "images": [None], "videos": ["v0"]}
    expected = plain({"x": ones(3), "images": ["i0", "i1", None], "videos": [None, None, "v0"]})
    assert plain(merges([images, videos])) == expected
    bare = [images | {"videos": None}, videos | {"images": None}]
    rejects(bare, "Fill", "images", 1)
    assert plain(merges(bare, fields={"images": Fill(None), "videos": Fill(None)})) == expected
    assert merges(bare[:1], fields={"videos": Fill(None)})["videos"] == [None, None]


@pytest.mark.parametrize(
    ("present", "markers", "expected"),
    [
        (tensor([[1, 2]]), [Fill(-1)], tensor([[1, 2], [-1, -1], [-1, -1]])),
        (tensor([[1, 2]]), [Fill(tensor([3, 4]))], tensor([[1, 2], [3, 4], [3, 4]])),
        (tensor([[1, 2]]), [Padded(1), Fill(9)], tensor([[1, 2], [9, 9], [9, 9]])),
        (np.array(["a"]), [Fill("none")], np.array(["a", "none", "none"])),
        (np.array([{}]), [Fill([1, 2])], np.array([{}, [1, 2], [1, 2]], dtype=object)),
        (ragged.pack([ones(4, 2)], dim=2), [Fill(None)], ragged.pack([ones(4, n) for n in (2, 0, 0)], dim=2)),
    ],
)
def test_fill_gives_each_row_the_value(present, markers, expected):
    merged = merges([{"x": ones(1), "y": present}, {"x": ones(2)}], fields={"y": markers})
    assert plain(merged["y"]) == plain(expected)


@pytest.mark.parametrize(
    ("present", "value"), [(ones(1), None), (ones(1).long(), 0.5), (np.ones(1, "u1"), -1)]
)
def test_a_fill_that_the_dtype_cannot_hold(present, value):
    with refused("is not a value of", "y", 1):
        concat([{"x": ones(1), "y": present}, {"x": ones(1)}], fields={"y": Fill(value)})


def test_a_filled_packed_field_has_empty_rows():
    full = {"x": ones(1), "flat": tensor([7, 8]), "cuts": tensor([0, 2])}
    merged = merges([{"x": ones(2)}, full], fields={"flat": [Packed("cuts"), Fill(0)], "cuts": Fill(0)})
    assert (merged["flat"].tolist(), merged["cuts"].tolist()) == ([7, 8], [0, 0, 0, 2])


@pytest.mark.parametrize("make", [ones, lambda n: Reference(range(n))])
def test_twice_the_rows(make):
    shards = [{"embeds": make(n), "ids": [f"{n}a", f"{n}b"]} for n in (2, 4)]
    with refused("has 4 rows, but the batch has 2, going by ids(?s:.*)unfuse", "embeds", 1):
        concat(shards, fields={"ids": RowIds()})


@pytest.mark.parametrize("make", [tensor, np.array])
@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["plain", "in a mode"])
def test_a_value_with_no_axis_is_shared_unless_another_shard_has_rows(make, mode):
    rowed, bare = {"x": ones(1), "y": make([1.0])}, {"x": ones(1), "y": make(1.0)}
    with mode:
        assert concat([bare])["y"] is concat([bare, bare])["y"] is bare["y"]
        for shard, shards in enumerate([[bare, rowed], [rowed, bare]]):
            with refused("has no rows", "y", shard):
                concat(shards)


def test_where_nothing_sets_the_row_count_the_error_lists_each():
    with refused(r"a has 3, sigmas has 50, c has 3(?s:.*)Shared\(\)", "sigmas", 0):
        concat([{"a": ones(3), "sigmas": ones(50), "c": [1, 2, 3]}])


def test_lazy_references_join_by_their_own_method():
    merged = merges([{"r": Reference([0, 1], width=3)}, {"r": Reference([2], width=9)}])
    assert merged["r"].rows == [0, 1, 2]
    rejects([{"r": Reference([0])}, {"r": ones(1, 3)}], "tensor in shard 1, but lazy Reference", "r", 1)


@pytest.mark.parametrize(
    ("row_id", "match"),
    [
        ("", "'' is blank"),
        ("\t", "is blank"),
        (7, "7 is not a string"),
        (None, "None is not a string"),
        ("b", "'b' repeats row 0"),
    ],
)
@pytest.mark.parametrize("kind", [list, lambda ids: np.array(ids, dtype=object)])
def test_bad_row_ids(row_id, match, kind):
    with refused(match, "ids[1]", 1):
        concat([{"ids": kind(["a"])}, {"ids": kind(["b", row_id])}], fields={"ids": RowIds()})


def test_a_row_id_repeated_across_shards():
    rejects([rollout([0, 1]), rollout([2]), rollout([3, 1])], "'r1' repeats row 1 of shard 0", "ids[1]", 2)


@pytest.mark.parametrize(
    ("first", "second", "match"),
    [
        (ones(2).long(), ones(2), "dtype is float32 in shard 1, but int64"),
        (np.ones(2, "i8"), np.ones(2, "f8"), "dtype is float64"),
        (ones(2, 3), ones(2, 4), r"row shape is \(4,\)(?s:.*)Padded"),
        (ones(2), ones(2, 1), "row shape"),
        (ones(2), ones(2, device="meta"), "device is meta"),
        (ones(2), np.ones(2, "f4"), "kind is NumPy array"),
        (ones(2), [1.0, 1.0], "kind is list"),
        (ragged.pack([ones(4, 4)], dim=1), ragged.pack([ones(4, 4)], dim=2), "ragged axis is 2"),
        (ragged.pack([ones(4, 4)], dim=2), ragged.pack([ones(3, 4)], dim=2), "row shape"),
        (ragged.pack([ones(4)], dim=1), ones(1, 4), r"Ragged\(dim\)"),
    ],
)
def test_layouts_agree_exactly(first, second, match):
    rejects([{"x": first}, {"x": second}], match, "x", 1)


@pytest.mark.parametrize("other", ["text", tensor(1.0), {"y": ones(1)}])
def test_a_field_that_is_per_row_in_one_shard_only(other):
    with pytest.raises(ValueError, match=r"^x: "):
        concat([{"n": ones(1), "x": ones(1)}, {"n": ones(1), "x": other}])


def test_string_widths_are_no_difference():
    assert merges([{"s": np.array(["ab"])}, {"s": np.array(["abcdefghi"])}])["s"].tolist() == [
        "ab",
        "abcdefghi",
    ]


def test_a_dense_shard_of_a_ragged_field_is_rows_of_equal_length():
    dense = torch.arange(24.0).reshape(2, 4, 3)
    merged = merges([{"x": dense}, {"x": ragged.pack([ones(4, 1)], dim=2)}], fields={"x": Ragged(2)})
    assert plain(merged["x"]) == plain(ragged.pack([*dense, ones(4, 1)], dim=2))
    assert merges([{"x": dense}], fields={"x": Ragged(2)})["x"].is_nested


def test_a_retagged_shard_is_refused_by_its_annotation():
    rows = torch.nested.as_nested_tensor([ones(4, 8).long()] * 2, layout=torch.jagged)
    rows._ragged_idx = 2
    with refused("axis 1 is 8, but must be 4", "position_ids", 1):
        concat([rollout([2]), rollout([0, 1], position_ids=rows, input_ids=None)])


@pytest.mark.parametrize("convert", [tensor, np.array])
@pytest.mark.parametrize(("side", "expected"), [("right", [[1, -1], [2, 3]]), ("left", [[-1, 1], [2, 3]])])
def test_padded_fields_widen(convert, side, expected):
    merged = merges([{"x": convert([[1]])}, {"x": convert([[2, 3]])}], fields={"x": Padded(1, -1, side)})
    assert merged["x"].tolist() == expected


@pytest.mark.parametrize("convert", [tensor, np.array, list])
def test_packed_fields_by_offsets_lengths_or_a_function(convert):
    shard = {
        "cuts": convert([0, 1, 3]),
        "counts": convert([1, 2]),
        "a": ones(3),
        "b": ["x", "y", "z"],
        "c": np.ones(6),
    }
    fields = {
        "a": Packed("cuts"),
        "b": Packed(lengths="counts"),
        "c": Packed(lengths=lambda batch: [2 * int(n) for n in batch["counts"]]),
    }
    merged = merges([shard, shard], fields=fields)
    assert plain(merged["cuts"]) == plain(convert([0, 1, 3, 4, 6]))
    assert (len(merged["a"]), len(merged["b"]), len(merged["c"])) == (6, 6, 12)
    with refused("add up to 3", "b", 1):
        concat([shard, shard | {"b": ["x"]}], fields=fields)
    with refused("'cuts' is absent", "a", 0):
        concat([shard | {"cuts": None}], fields=fields)


def test_offsets_that_would_overflow():
    shard = {"cuts": tensor([0, 2**30], dtype=torch.int32)}
    with refused("overflows int32", "cuts"):
        concat([shard, shard], fields={"cuts": Offsets()})


@pytest.mark.parametrize(
    ("how", "values", "expected"),
    [
        ("sum", [1, 2, None], 3),
        ("mean", [1.0, 4.0, 100.0], 3.0),
        ("min", [3, 2, 5], 2),
        ("max", [tensor([1, 5]), tensor([4, 2]), tensor([0, 0])], tensor([4, 5])),
        ("mean", [np.float32([1]), np.float32([4]), None], np.float32([3])),
        ("mean", [tensor(1.0), tensor(4.0), None], tensor(3.0)),
        ("collect", [[1, 2], 3, None], [1, 2, 3]),
        ("sum", [{"a": 1}, {"a": 2, "b": 5}, None], {"a": 3, "b": 5}),
        (sorted, ["b", "a", "c"], ["a", "b", "c"]),
    ],
)
def test_reductions(how, values, expected):
    shards = [{"x": ones(rows), "value": value} for rows, value in zip((1, 2, 0), values, strict=True)]
    assert plain(merges(shards, fields={"value": Reduced(how)})["value"]) == plain(expected)


@pytest.mark.parametrize("values", [(math.nan, 1.0), (1.0, math.nan)])
def test_a_nan_survives_max_in_any_position(values):
    assert math.isnan(concat([{"t": t} for t in values], fields={"t": Reduced("max")})["t"])


def test_reductions_that_would_be_wrong():
    rejects([{"x": ones(1), "t": 1.0}, {"x": ones(1)}], "absent", "t", 1, fields={"t": Reduced("mean")})
    rejects([{"t": ones(2)}, {"t": ones(1)}], "shape", "t", 1, fields={"t": Reduced("sum")})
    with refused("has no sum", "t", 0):
        concat([{"t": "slow"}], fields={"t": Reduced("sum")})


def test_fields_win_over_annotations_and_exact_paths_over_globs():
    @dataclasses.dataclass
    class Batch:
        x: Annotated[Tensor, Shared()]
        timing: Annotated[dict, Shared()]

    shards = [Batch(ones(1), {"gen": n, "env": {"step": n}, "calls": n}) for n in (1, 2)]
    merged = merges(shards, fields={"x": Rows(), "timing.*": Reduced("max"), "timing.calls": Reduced("sum")})
    assert plain(merged) == plain(Batch(ones(2), {"gen": 2, "env": {"step": 2}, "calls": 3}))


def test_a_schema_describes_a_plain_dict():
    class Columns(TypedDict):
        x: Float[Tensor, "b 3"]
        sigmas: Annotated[Tensor, Shared()]

    shard = {"x": ones(2, 3), "sigmas": ones(2)}
    assert merges([shard, shard], schema=Columns)["sigmas"].shape == (2,)
    with refused("must be 3", "x", 1):
        concat([shard, shard | {"x": ones(2, 4)}], schema=Columns)
    with refused("Columns requires it", "sigmas", 0):
        concat([{"x": ones(2, 3)}], schema=Columns)


def test_the_result_shares_no_rows_with_a_single_shard():
    shard = {"x": ones(2), "names": ["a", "b"], "array": np.ones(2)}
    merged = concat([shard])
    merged["x"][0], merged["names"][0], merged["array"][0] = 5, "z", 5
    assert plain(shard) == plain({"x": ones(2), "names": ["a", "b"], "array": np.ones(2)})


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: concat([]), ValueError, "no shards"),
        (lambda: concat({"x": ones(1)}), ValueError, r"pass \[batch\]"),
        (lambda: concat([{"x": ones(1)}, None]), ValueError, "NoneType is not a known kind of batch"),
        (lambda: concat([[{"x": 1}]]), ValueError, "collate"),
        (lambda: concat([{"x": ones(1)}, rollout([0])]), ValueError, "is a Rollout in shard 1, but a dict"),
        (lambda: concat([{"x": ones(1).to_sparse()}]), ValueError, "neither dense nor jagged"),
        (
            lambda: concat([{"x": ones(1)}, {"x": ones(1).to_sparse()}]),
            ValueError,
            "neither dense nor jagged",
        ),
        (lambda: concat([describe({"x": ones(1)})]), ValueError, "Signature"),
        (lambda: concat([{}], fields={"x": Shared}), TypeError, r"write Shared\(\)"),
        (lambda: concat([{}], fields={"x": "shared"}), TypeError, "paths to markers"),
        (lambda: concat([{}], fields={"x": [Shared(), Fill(0)]}), ValueError, "exclude each other"),
        (lambda: concat([{}], schema={"x": int}), TypeError, "schema must be a class"),
        (lambda: Reduced("median"), ValueError, "use one of"),
        (lambda: Ragged(0), ValueError, "axis 0 holds the rows"),
        (lambda: Padded(1, side="top"), ValueError, "side"),
        (lambda: Packed("a", lengths="b"), ValueError, "not both"),
    ],
)
def test_misuse_is_named(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_a_pattern_reaches_only_the_parts_of_a_shared_object_that_it_names():
    def shards(*indices):
        return [{"x": ones(2), "sampling": Sampling([0, index], float(n))} for n, index in enumerate(indices)]

    rejects(shards(1, 2), "1 != 2", "sampling.sde_indices[1]", 1, fields={"*.seconds": Reduced("max")})
    for fields in (
        {"*.temperature": Reduced("max")},
        {"sampling": Shared(), "sampling.temperature": Reduced("max")},
    ):
        assert merges(shards(1, 1), fields=fields)["sampling"] == Sampling([0, 1], 1.0)
        rejects(shards(1, 2), "1 != 2", "sampling.sde_indices[1]", 1, fields=fields)


def test_a_signature_cannot_take_new_markers():
    batch, fields = {"uid": ["a"]}, {"uid": RowIds()}
    with refused("made without uid: RowIds", "", 0):
        check_shards([describe(batch)] * 2, fields=fields)


def test_values_that_would_change_silently():
    half = {"x": ones(1), "y": ones(1, 1).half()}
    with refused("not a value of float16", "y", 1):
        concat([half, {"x": ones(1)}], fields={"y": Fill(-1e9)})
    with refused("not a value of float16", "y", 0):
        concat([half, half], fields={"y": Padded(1, -1e9)})
    assert concat([half, {"x": ones(1)}], fields={"y": Fill(-math.inf)})["y"][1] == -math.inf
    with refused("cannot hold a sum", "done", 0):
        concat([{"done": tensor(True)}] * 2, fields={"done": Reduced("sum")})


def test_closures_compare_by_what_they_capture():
    def shard(scale):
        return describe({"x": ones(1), "reward_fn": lambda x: x * scale})

    check_shards([shard(1), shard(1)])
    with refused("1 != 2", "reward_fn.closure[0]", 1):
        check_shards([shard(1), shard(2)])


@pytest.mark.parametrize("step", [1, -1])
def test_a_padded_fill_is_as_wide_as_the_sibling_with_the_same_axis(step):
    class Batch(TypedDict):
        tokens: Annotated[Int[Tensor, "b t"], Padded(1)]
        weights: Annotated[Float[Tensor, "b t"], Padded(1), Fill(1.0)]

    shards = [
        {"tokens": torch.tensor([[1]]), "weights": torch.tensor([[0.5]])},
        {"tokens": torch.tensor([[1, 2]])},
    ]
    assert concat(shards[::step], schema=Batch)["weights"].tolist() == [[0.5, 0], [1, 1]][::step]


def filled(column, value, rows=1):
    shards = [{"x": column, "id": [0] * len(column)}, {"id": [1] * rows}]
    return concat(shards, fields={"x": Fill(value)})["x"]


@pytest.mark.parametrize("make", [tensor, np.array])
def test_a_fill_is_one_row_even_where_it_is_as_long_as_the_shard(make):
    with refused("does not fit rows of shape", "x", 1):
        filled(make([1.0]), make([5.0, 6.0]), rows=2)
    assert filled(make([[1.0, 2.0]]), make([5.0, 6.0]), rows=2).tolist() == [[1, 2], [5, 6], [5, 6]]


def test_a_masked_fill_stays_masked():
    assert filled(np.array([1.0]), np.ma.masked).tolist() == [1.0, None]


def test_a_fill_or_a_padding_that_float8_would_saturate_is_refused():
    narrow, wide = (ones(1, width).to(torch.float8_e4m3fn) for width in (1, 2))
    with refused("is not a value of float8_e4m3fn", "x", 1):
        filled(narrow, 1e4)
    with refused("is not a value of float8_e4m3fn", "x", 1):
        filled(wide, [1e4, 1])
    with refused("is not a value of float8_e4m3fn", "x", 0):
        concat([{"x": narrow}, {"x": wide}], fields={"x": Padded(1, 1e4)})


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_shards_must_have_one_scale():
    def shard(scale):
        return {"x": torch.quantize_per_tensor(tensor([100.0]), scale, 0, torch.qint8)}

    assert concat([shard(1.0), shard(1.0)])["x"].dequantize().tolist() == [100, 100]
    with refused("scale 1.0 .* but .* scale 0.5", "x", 1):
        concat([shard(0.5), shard(1.0)])


def test_byte_order_is_no_difference():
    assert merges([{"x": np.array([1], ">i4")}, {"x": np.array([2], "<i4")}])["x"].tolist() == [1, 2]


@pytest.mark.parametrize("how", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("make", [tensor, np.array])
def test_a_reduced_result_is_no_shards_own_array(how, make):
    shard = {"id": [0], "seconds": make([1.0])}
    concat([shard], fields={"seconds": Reduced(how)})["seconds"][0] += 5
    assert shard["seconds"].tolist() == [1.0]


def test_the_lowest_float32_as_it_is_printed_fills_and_pads():
    lowest = torch.finfo(torch.float32).min
    assert filled(ones(1), -3.4028235e38).tolist() == [1, lowest]
    shards = [{"x": ones(1, 0)}, {"x": ones(1, 1)}]
    assert concat(shards, fields={"x": Padded(1, -3.4028235e38)})["x"].tolist() == [[lowest], [1]]

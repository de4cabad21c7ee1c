import dataclasses
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from rollouts import Rollout, refused, rollout
from syncs import counted_syncs
from torch import Tensor, ones
from typing_extensions import NotRequired

from batchpact.contracts import (
    ContractError,
    Offsets,
    Packed,
    Ragged,
    Reduced,
    Rows,
    Schema,
    Shared,
    check,
    checked,
    concat,
    ragged,
    select,
)

Vector = Float[Tensor, " b"]


@checked
def advantages(batch: Rollout, values: Vector) -> Vector:
    return batch.reward - values


def test_a_name_of_the_function_binds_with_its_batch_argument():
    assert advantages(rollout(range(3)), ones(3)).tolist() == [-1, 0, 1]
    with refused("axis 0 is 1, but b is 3 in batch", "values"):
        advantages(rollout(range(3)), ones(1))


def test_a_merge_a_filter_and_two_unequal_batches_pass():
    @checked
    def merge(shards: list[Rollout], weights: Vector) -> Rollout:
        return concat(shards)

    @checked
    def keep(batch: Rollout, mask: Bool[Tensor, " b"]) -> Rollout:
        return select(batch, mask)

    @checked
    def compare(a: Rollout, b: Rollout | None) -> int:
        return len(a.ids) - len(b.ids)

    merged = merge([rollout([0]), rollout([1, 2])], ones(7))
    assert keep(merged, merged.reward > 0).ids == ["r1", "r2"]
    assert compare(merged, rollout([5])) == 2


def test_rows_ties_row_counts_on_purpose():
    @checked
    def pair(
        a: Annotated[Rollout, Rows("n")], b: Annotated[dict, Rows("n")]
    ) -> Annotated[Rollout, Rows("n")]:
        return select(a, slice(0, 2))

    pair(rollout(range(2)), {"x": ones(2)})
    with refused("has 3 rows, but n is 2 in a", "b"):
        pair(rollout(range(2)), {"x": ones(3)})
    with refused("has 2 rows, but n is 3 in a", "return"):
        pair(rollout(range(3)), {"x": ones(3)})


@pytest.mark.parametrize(
    ("field", "value", "match", "path"),
    [
        ("reward", ones(3).long(), "dtype is int64", "reward"),
        ("reward", None, "NoneType is not", "reward"),
        ("ids", ["a", "b", "a"], "'a' repeats row 0", "ids[2]"),
        ("ids", ["a", " ", "c"], "is blank", "ids[1]"),
        ("images", [None], "has 1 rows", "images"),
        ("images", [None, 3, None], "int is not str", "images[1]"),
        ("log_probs", ones(7), "add up to 6", "log_probs"),
        ("cu_seqlens", torch.tensor([1, 1, 3, 6]), "start at 0", "cu_seqlens"),
        ("cu_seqlens", torch.tensor([0, 4, 3, 6]), "fall", "cu_seqlens"),
        ("cu_seqlens", torch.tensor([0, 6]), "has 1 rows", "cu_seqlens"),
        ("position_ids", rollout([1, 0, 2]).position_ids, "seq is ragged", "position_ids"),
        ("sampling", {}, "dict is not Sampling", "sampling"),
        ("seconds", "1", "str is not float", "seconds"),
        ("added_later", ones(2), "has 2 rows", "added_later"),
    ],
)
def test_a_batch_mutated_after_construction_is_caught(field, value, match, path):
    batch = rollout(range(3))
    advantages(batch, ones(3))
    setattr(batch, field, value)
    with refused(match, f"batch.{path}"):
        advantages(batch, ones(3))
    with refused(match, path):
        check(batch)


def test_offsets_written_through_numpy_are_caught():
    batch = check(rollout(range(3)))
    batch.cu_seqlens.numpy()[1] = 5
    with refused("fall", "cu_seqlens"):
        check(batch)


class Tokens(NamedTuple):
    ids: Int[Tensor, "b seq"]
    mask: Bool[Tensor, "b seq"] | None = None


class Pair(TypedDict):
    prompt: Tokens
    response: Tokens | None
    score: NotRequired[Vector]


def tokens(rows, width, mask_width=None):
    return Tokens(ones(rows, width).long(), ones(rows, mask_width or width).bool())


def test_names_bind_through_nested_and_optional_records():
    @checked
    def f(pair: Pair, weights: Vector): ...

    f({"prompt": tokens(2, 3), "response": tokens(2, 9), "score": ones(2)}, ones(2))
    f({"prompt": Tokens(ones(2, 3).long()), "response": None}, ones(2))
    for pair, match, path in [
        ({"prompt": tokens(2, 3, 4), "response": None}, "seq is 3", "pair.prompt.mask"),
        ({"prompt": tokens(2, 3), "response": tokens(4, 3)}, "b is 2", "pair.response.ids"),
        ({"prompt": tokens(5, 3), "response": None}, "b is 5", "weights"),
        ({"prompt": tokens(2, 3), "response": None, "score": None}, "NoneType", "pair.score"),
        ({"response": None}, "missing from Pair", "pair.prompt"),
        ({"prompt": tokens(2, 3), "response": None, "notes": [1]}, "has 1 rows", "pair.notes"),
    ]:
        with refused(match, path):
            f(pair, ones(2))


def test_each_batch_in_a_list_is_checked():
    with refused("seq is 3", "[1].mask"):
        check([tokens(1, 1), tokens(2, 3, 4)], list[Tokens])


def test_offsets_alone_can_bind_the_row_count():
    @dataclasses.dataclass
    class Flat:
        pairs: Annotated[Float[Tensor, " 2*n"], Shared()]
        cuts: Annotated[Int[Tensor, " n+1"], Offsets()]
        values: Annotated[Tensor, Packed()]

    check(Flat(ones(4), torch.tensor([0, 1, 3]), ones(3)))
    with refused(r"2\*n is 4", "pairs"):
        check(Flat(ones(5), torch.tensor([0, 1, 3]), ones(3)))


def test_a_record_of_weights_is_not_held_to_one_row_count():
    @dataclasses.dataclass
    class Linear:
        weight: Float[Tensor, "i o"]
        bias: Float[Tensor, " o"]

    check(Linear(ones(2, 3), ones(3)))
    with refused("o is 3", "bias"):
        check(Linear(ones(2, 3), ones(2)))


def test_a_configuration_is_checked_by_its_class_alone():
    @dataclasses.dataclass
    class Config:
        steps: int = "auto"

    @checked
    def f(config: Config): ...

    f(Config())
    with refused("int is not Config", "config"):
        f(3)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_a_checked_dataclass_is_checked_when_built(options):
    @checked
    @dataclasses.dataclass(**options)
    class Step:
        x: Vector
        names: list[str] = dataclasses.field(default_factory=list)
        y: Vector = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "y", self.x[:3])

    assert dataclasses.replace(Step(ones(2)), names=["a", "b"]).y.shape == (2,)
    with refused(r"b is 4 in x \(in Step\)", "y"):
        Step(ones(4))
    with refused("has 1 rows", "names"):
        Step(ones(2), ["a"])


def test_a_checked_named_tuple_is_checked_when_built():
    @checked
    class Step(NamedTuple):
        x: Vector
        y: Vector

    assert Step(ones(2), y=ones(2)).y.shape == (2,)
    with refused("b is 2", "y"):
        Step(ones(2), ones(3))


def test_checked_below_dataclass_is_an_error():
    with pytest.raises(TypeError, match="put @checked above @dataclass"):

        @dataclasses.dataclass
        @checked
        class Step:
            x: Vector


@dataclasses.dataclass
class Chain:
    x: Vector
    rest: "Chain | None" = None


def test_a_record_that_refers_to_itself():
    check(Chain(ones(2), Chain(ones(2))))
    with refused("b is 2", "rest.rest.x"):
        check(Chain(ones(2), Chain(ones(2), Chain(ones(3)))))
    loop = Chain(ones(2))
    loop.rest = loop
    with refused("cycle", ".".join(["rest"] * 33)):
        check(loop)


def test_check_takes_a_bare_dict_with_fields():
    batch = {"x": ones(2), "names": np.array(["a", "b"]), "sigmas": ones(9)}
    assert check(batch, fields={"sigmas": Shared()}) is batch
    with refused("has 9 rows", "sigmas"):
        check(batch)
    with refused("not a batch", ""):
        check(3)


def test_a_schema_may_be_a_plain_annotated_class():
    class Columns:
        x: Float[Tensor, "b 3"]

    @checked
    def f(batch: Annotated[dict, Schema(Columns, {"sigmas": Shared()})], weights: Vector): ...

    f({"x": ones(2, 3), "sigmas": ones(9)}, ones(2))
    with refused("b is 2", "weights"):
        f({"x": ones(2, 3)}, ones(3))
    with refused("must be 3", "x"):
        check({"x": ones(2, 4)}, Columns)


def test_offsets_cost_one_transfer_for_the_arguments_and_one_for_the_result():
    @checked
    def f(
        a: Rollout, others: list[Rollout], x: Annotated[Int[Tensor, "b seq"], Ragged(1)], dense: Vector
    ) -> Rollout:
        return a

    arguments = rollout(range(3)), [rollout([4]), rollout([5, 6])], rollout(range(3)).input_ids, ones(3)
    with counted_syncs() as transfers:
        f(*arguments)
        assert transfers == [10, 3]
        arguments[0].cu_seqlens.data[1] = 99
        with refused("fall", "a.cu_seqlens"):
            f(*arguments)
        assert transfers == [10, 3, 10]


def test_shapes_and_dtypes_cost_no_transfer_and_read_no_data():
    with counted_syncs() as transfers:
        check(Tokens(torch.empty(2, 3, dtype=torch.int64, device="meta")))
        concat([{"x": torch.empty(2, device="meta")}] * 2)
    assert transfers == []


def test_inference_tensors_are_checked_in_one_transfer():
    with torch.inference_mode():
        batch = rollout(range(3))
        assert batch.cu_seqlens.is_inference()
        with counted_syncs() as transfers:
            advantages(batch, ones(3))
        assert len(transfers) == 1
        batch.cu_seqlens[1] = 5
        with refused("fall", "batch.cu_seqlens"):
            advantages(batch, ones(3))


def test_concat_reads_all_offsets_in_one_transfer():
    shards = [rollout([0, 1]), rollout([2]), rollout([3])]
    with counted_syncs() as transfers:
        merged = concat(shards)
        assert transfers == [9]
        check(merged)
    assert transfers == [9, 2]


@pytest.mark.gpu
def test_offsets_synchronise_a_gpu_once_a_call():
    batch, values = check(rollout(range(3), "cuda")), ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for call in (lambda: advantages(batch, values), lambda: ragged.lengths(batch.input_ids)):
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                assert call().is_cuda
            assert len(waits) == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_markers_inside_cells_and_mapping_values_are_checked():
    class Cell(TypedDict):
        pixels: Tensor
        grid: Tensor

    @dataclasses.dataclass
    class Episodes:
        cells: list[Cell]
        turns: list[Rollout]
        seconds: dict[str, Annotated[float, Reduced("max")]]

    def episodes(turns, seconds=1.0):
        return Episodes([{"pixels": ones(8), "grid": ones(1)}], [turns], {"gen": seconds})

    merged = check(concat([episodes(rollout([0, 1])), episodes(rollout([2]), 3.0)]))
    assert merged.seconds == {"gen": 3.0}
    with refused("repeats", "turns[0].ids[1]"):
        check(episodes(rollout([0, 0])))


def test_a_subclass_is_held_to_its_own_annotations():
    @dataclasses.dataclass
    class Longer(Chain):
        y: Float[Tensor, "b 2"] = None

    check(Longer(ones(1), y=ones(1, 2)), Chain | None)
    with refused("must be 2", "y"):
        check(Longer(ones(1), y=ones(1, 3)), Chain | None)


def test_unlike_first_axes_do_not_excuse_a_list():
    class Output(NamedTuple):
        reward: Vector
        logits: Float[Tensor, "... v"]
        prompts: list[str]

    with refused("has 3 rows", "prompts"):
        check(Output(ones(2), ones(2, 5), ["a"] * 3))


def test_a_checker_does_not_take_dense_for_ragged():
    with refused("not a jagged tensor", "x"):
        check({"x": ones(2, 3)}, fields={"x": Ragged(1)})


@pytest.mark.parametrize(
    ("hints", "values"),
    [
        ([list[str], Tensor, float], [["a", "b"], torch.ones(3), 1.0]),
        ([Tensor | None, Tensor | None, list[str] | None], [torch.ones(2, 4), torch.ones(3, 4), ["a", "b"]]),
        (
            [Float[Tensor, "b t"], Float[Tensor, " n"], list[str], int],
            [torch.ones(2, 4), torch.ones(2), ["a"], 1],
        ),
    ],
)
def test_an_ordinary_batch_is_not_taken_for_one_sample(hints, values):
    cls = dataclasses.make_dataclass("Batch", [(f"f{n}", hint) for n, hint in enumerate(hints)])
    with pytest.raises(ContractError, match="rows"):
        check(cls(*values))


def test_an_array_of_strings_may_have_any_width():
    check(np.array(["ab"]), NDArray[np.str_])
    check(np.array([b"abc"]), NDArray[np.bytes_])
    with pytest.raises(ContractError, match="is not"):
        check(np.array([1]), NDArray[np.str_])

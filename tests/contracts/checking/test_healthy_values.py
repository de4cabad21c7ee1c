"""Hints and values that are unusual, but sound."""

import dataclasses
import sys
from typing import Annotated, Generic, TypedDict, TypeVar

import numpy as np
import numpy.typing as npt
import pytest
import torch
from beartype.vale import Is
from jaxtyping import Float, Int
from rollouts import refused
from torch import Tensor, ones
from typing_extensions import TypeAliasType, TypeVarTuple, Unpack

from batchpact.contracts import Ragged, Rows, Shared, check, checked, concat, ragged, select

Shifted = Float[Tensor, "b t-1"]
K, V, Ts = TypeVar("K"), TypeVar("V"), TypeVarTuple("Ts")


@dataclasses.dataclass
class Tokens:
    ids: Float[Tensor, "b t"]


def test_a_name_in_an_expression_binds_with_a_batch():
    class Outer(TypedDict):
        tokens: Tokens

    @checked
    def after(batch: Tokens, logp: Shifted): ...

    @checked
    def before(logp: Shifted, batch: Outer): ...

    @checked
    def result(batch: Tokens, logp) -> Shifted:
        return logp

    class Both(TypedDict):
        logp: Shifted
        tokens: Tokens

    batch = Tokens(ones(2, 5))
    for call, path in [
        (lambda logp: after(batch, logp), "logp"),
        (lambda logp: before(logp, {"tokens": batch}), "logp"),
        (lambda logp: result(batch, logp), "return"),
        (lambda logp: check({"logp": logp, "tokens": batch}, Both), "logp"),
    ]:
        call(ones(2, 4))
        with refused("axis 1 is 5, but t-1 is 4", path):
            call(ones(2, 5))


def test_a_batch_may_hold_the_expression_and_the_function_the_name():
    class Scores(TypedDict):
        logp: Shifted

    @checked
    def f(scores: Scores, ids: Float[Tensor, "b t"]): ...

    f({"logp": ones(2, 4)}, ones(2, 5))
    with refused("t-1 is 3", "scores.logp"):
        f({"logp": ones(2, 4)}, ones(2, 4))


def test_expressions_bind_a_name_that_no_plain_axis_has():
    @checked
    def f(logp: Shifted, old: Shifted, out) -> Float[Tensor, "b t"]:
        return out

    contract = next(c.cell_contents for c in f.__closure__ if hasattr(c.cell_contents, "accept_arguments"))
    assert contract.accept_arguments(ones(2, 4), ones(2, 4), None) == (2, 5)
    f(ones(2, 4), ones(2, 4), ones(2, 5))
    with refused("t-1 is 4", "old"):
        f(ones(2, 4), ones(2, 3), ones(2, 5))
    with refused("t is 5 in logp", "return"):
        f(ones(2, 4), ones(2, 4), ones(2, 4))
    with refused(r"which 2\*n cannot be", "[0]"):
        check((ones(3), ones(2)), tuple[Float[Tensor, " 2*n"], Float[Tensor, " n+1"]])


def test_an_expression_binds_ragged_lengths():
    @checked
    def f(logp: Annotated[Shifted, Ragged(1)], out) -> Annotated[Float[Tensor, "b t"], Ragged(1)]:
        return out

    def rows(*lengths):
        return ragged.pack([ones(n) for n in lengths], dim=1)

    f(rows(1, 3), rows(2, 4))
    with refused("row 1", "return"):
        f(rows(1, 3), rows(2, 3))


def test_operations_hold_expressions_to_each_other():
    class Scores(TypedDict):
        logp: Shifted
        old: Shifted

    concat([check({"logp": ones(2, 4), "old": ones(2, 4)}, Scores)], schema=Scores)
    with refused("t-1 is 4", "old", 0):
        concat([{"logp": ones(2, 4), "old": ones(2, 3)}], schema=Scores)


@dataclasses.dataclass
class Sample:
    tokens: list[int]
    loss_mask: list[int] | None = None
    reward: float | None = None
    routed_experts: list[list[int]] | Tensor | None = None


@dataclasses.dataclass
class Item:
    prompt: Tensor
    response: Tensor
    reward: float


@dataclasses.dataclass
class ShapedItem:
    prompt: Int[Tensor, " p"]
    response: Int[Tensor, " r"]
    turns: list[str]
    reward: float


@dataclasses.dataclass
class Experience:
    sequences: Tensor = dataclasses.field(default=None, metadata={"tensor_role": "step"})
    values: Tensor = dataclasses.field(default=None, metadata={"tensor_role": "step"})
    rewards: Tensor = dataclasses.field(default=None, metadata={"tensor_role": "episode"})
    prompts: list[str] = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    "sample",
    [
        Sample([1, 2, 3], [1], 0.5, ones(2, 4)),
        Item(ones(3), ones(5), 0.5),
        ShapedItem(ones(3).long(), ones(5).long(), ["a"], 0.5),
        Experience(ones(5), ones(4), torch.tensor(0.5), ["a"]),
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_one_sample_has_no_rows_to_agree_on(sample):
    cls = type(sample)

    @checked
    def f(one: cls, group: list[cls]) -> cls:
        return one

    f(check(sample), [sample])
    with refused(None, dataclasses.fields(cls)[0].name):
        check(dataclasses.replace(sample, **{dataclasses.fields(cls)[0].name: "text"}))


def test_a_batch_of_the_same_class_is_still_held_to_its_rows():
    with refused("has 3 rows", "response"):
        check(Item(ones(2, 4), ones(3, 4), 0.5))
    with refused("has 5 rows", "response"):
        check(Item(ones(3), ones(5), 0.5), Annotated[Item, Rows()])
    with refused("has 3 rows", "rewards"):
        check(Experience(ones(2, 5), ones(2, 4), ones(3)))
    with refused("rows", "sequences"):
        check(Experience(ones(5), ones(2, 4), ones(2)))


def test_shared_says_that_any_record_is_no_batch():
    check(Item(ones(2, 4), ones(3, 4), 0.5), Annotated[Item, Shared()])


@dataclasses.dataclass
class Box(Generic[V]):
    item: V


Swapped = TypeAliasType("Swapped", dict[V, K], type_params=(K, V))
Same = TypeAliasType("Same", V, type_params=(V,))
Unused = TypeAliasType("Unused", list[V], type_params=(K, V))
Tree = TypeAliasType("Tree", "V | list[Tree[V]]", type_params=(V,))
Row = TypeAliasType("Row", tuple[K, Unpack[Ts]], type_params=(K, Ts))
Strings = Unpack[tuple[str, ...]]
HINTS = [
    (Swapped[int, str], {"a": 1}, {1: "a"}),
    (Same[int], 1, "a"),
    (Same[Same[int]], 1, "a"),
    (Unused[int, str], ["a"], [1]),
    (Tree[int], [1, [[2]]], [1, [["a"]]]),
    (Swapped, {"a": 1}, []),
    (Row[int, str, float], (1, "a", 0.5), (1, "a")),
    (tuple[V, V][Float[Tensor, " b"]], (ones(2), ones(2)), (ones(2), ones(3))),
    (npt.NDArray[np.float32], np.ones(2, np.float32), np.ones(2, np.int64)),
    (Box[int], Box(1), 1),
    (tuple[int, Strings], (1,), ()),
    (tuple[int, Strings], (1, "a", "b"), (1, "a", 2)),
    (tuple[Strings, int], ("a", "b", 1), ("a", "b")),
    (tuple[int, Unpack[tuple[str, int]]], (1, "a", 2), (1, "a")),
    (tuple[int, Unpack[Ts]], (1, "a", 2), ("a",)),
    (tuple[int, Unpack[tuple[Float[Tensor, " b"], ...]]], (1, ones(2), ones(2)), (1, ones(2), ones(3))),
    (tuple[()], (), (1,)),
]
if sys.version_info >= (3, 11):
    HINTS += [
        ("tuple[int, *tuple[str, ...]]", (1, "a", "b"), (1, 2)),
        (tuple[(int, *tuple["str", ...])], (1,), (1, 2)),
    ]


@pytest.mark.parametrize(("hint", "good", "bad"), HINTS, ids=[str(hint) for hint, _, _ in HINTS])
def test_generic_aliases_and_unpacked_tuples(hint, good, bad):
    @checked
    def f(x: hint): ...

    f(check(good, hint))
    with pytest.raises(ValueError, match=r"^x") as caught:
        f(bad)
    assert caught.value.kind != "declaration"


def test_an_alias_carries_its_markers_to_operations():
    once = TypeAliasType("once", Annotated[V, Shared()], type_params=(K, V))
    cls = dataclasses.make_dataclass("Batch", [("x", Tensor), ("y", once[int, Tensor])])
    assert len(select(cls(ones(2), ones(2)), [0]).y) == 2


def test_unpacked_parameters():
    class Options(TypedDict):
        x: Tensor
        y: Tensor

    @checked
    def f(*args: Unpack[tuple[int, Strings]], **options: Unpack[Options]): ...

    f(1, "a", x=ones(2), y=ones(3))
    with refused("int is not str", "args[1]"):
        f(1, 2, x=ones(2), y=ones(3))
    with refused("is missing", "options.y"):
        f(1, x=ones(2))


def test_a_validator_sees_only_values_of_its_type():
    seen = []

    def is_short(value):
        seen.append(value)
        return np.shape(value)[0] < 2

    @checked
    def f(x: Annotated[list, Is[is_short]] | None, y: Annotated[list | None, Is[is_short]] = None): ...

    f(None)
    f([1], None)
    with refused("int is not list", "x"):
        f(3)
    assert seen == [[1]]

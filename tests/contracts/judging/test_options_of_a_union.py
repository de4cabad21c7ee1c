"""A rule on one option of a union holds for the values of that option, in a batch as outside one."""

import dataclasses
import gc
import math
import pickle
import weakref
from typing import Annotated, Literal, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from rollouts import refused
from torch import Tensor

from batchpact.contracts import (
    ContractError,
    Finite,
    Groups,
    Holds,
    Mask,
    Rows,
    Schema,
    Within,
    check,
    check_shards,
    checked,
    collate,
    concat,
    split,
)
from batchpact.contracts.batch.rules import Rules
from batchpact.contracts.batch.signature import require_joinable
from batchpact.contracts.hints.options import Option
from batchpact.contracts.replay import PrioritizedBuffer

UNIT, NAN = Within(0, 1), math.nan
ENTRIES = {
    "check": check,
    "concat": lambda batch, schema: concat([batch], schema=schema),
    "fields": lambda batch, schema: check_shards([batch], fields=dict(schema.__annotations__)),
    "buffer": lambda batch, schema: PrioritizedBuffer(4, schema=schema).add(batch),
}


def schema_of(hint):
    return TypedDict("Batch", {"rows": Int[Tensor, " b"], "x": hint})


def batch_of(value):
    return {"rows": torch.arange(2), "x": value}


def column(*numbers):
    return torch.tensor(numbers)


class Scores(TypedDict):
    score: Tensor


class Counts(TypedDict):
    count: Tensor


# A hint, values that keep it, and values that break it.
CASES = {
    "class": (Annotated[Tensor, UNIT] | np.ndarray, [column(0, 1), np.array([0, 5])], [column(0, 5)]),
    "dtype": (
        Annotated[Float[Tensor, " b"], UNIT] | Annotated[Int[Tensor, " b"], Within(5, 9)],
        [column(0.0, 1.0), column(5, 9)],
        [column(0.0, 5.0), column(0, 5)],
    ),
    "shape": (
        Float[Tensor, "b 1"] | Annotated[Float[Tensor, "b t"], UNIT] | Float[Tensor, " b"],
        [column(5.0, 5.0), column([5.0], [5.0])],
        [torch.full((2, 2), 5.0)],
    ),
    "any number of axes": (
        Annotated[Float[Tensor, "b t"], UNIT] | Float[Tensor, "b ... 3"],
        [torch.full((2, 3), 5.0), torch.full((2, 1, 3), 5.0)],
        [torch.full((2, 2), 5.0)],
    ),
    "one name twice": (
        Annotated[Float[Tensor, "b t"], UNIT] | Float[Tensor, "b b"] | Float[Tensor, "b #4"],
        [torch.full((2, width), 5.0) for width in (1, 2, 4)],
        [torch.full((2, 3), 5.0)],
    ),
    "items": (Annotated[list[float], UNIT] | list[str], [["a", "b"], [0, 0.5]], [[0, 5.0]]),
    "literal": (Annotated[float, UNIT] | Literal["auto"], ["auto", 1], [5]),
    "literal number": (Annotated[int, UNIT] | Literal[-100], [-100, 1], [99]),
    "literal items": (Annotated[list[int], UNIT] | list[Literal[-100]], [[-100, -100]], [[99, 0]]),
    "numpy dtype": (
        Annotated[NDArray[np.floating], UNIT] | NDArray[np.int64],
        [np.array([0, 5]), np.array([0.0, 1.0])],
        [np.array([0.0, 5.0]), np.array([0, 5], np.float32)],
    ),
    "items of items": (Annotated[list[list[float]], UNIT] | list[list[str]], [[["a"], []]], [[[5.0], []]]),
    "tuple length": (Annotated[tuple[float, float], UNIT] | tuple[float], [(0.0, 1.0)], [(0.0, 5.0)]),
    "keys": (Annotated[Scores, UNIT] | Counts, [{"count": column(0, 5)}], [{"score": column(0, 5)}]),
    "either range": (Annotated[float, UNIT] | Annotated[float, Within(5, 6)], [0.5, 5.5], [3.0]),
    "shared rule": (
        Annotated[Annotated[Tensor, UNIT] | np.ndarray, Finite()],
        [np.array([0.0, 5.0])],
        [np.array([0.0, NAN]), column(0, 5)],
    ),
    "a mapping's values": (
        dict[str, Annotated[Tensor, UNIT] | list[str]],
        [{"a": column(0, 1), "b": ["p", "q"]}],
        [{"a": column(0, 5), "b": ["p", "q"]}],
    ),
    "mapping or tensor": (
        Annotated[dict[str, Tensor], UNIT] | Tensor,
        [column(0, 5)],
        [{"a": column(0, 5)}],
    ),
    "holds": (
        Annotated[Tensor, Holds(lambda value, batch: value >= 0, "it is not negative")] | list[str],
        [["a", "b"]],
        [column(0, -1)],
    ),
    "groups": (Annotated[list[str], Groups(2)] | Tensor, [["a", "a"], column(0, 1)], [["a", "b"]]),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("case", CASES)
def test_a_value_keeps_the_rules_of_its_own_option(case, entry):
    hint, healthy, faulty = CASES[case]
    for value in healthy:
        ENTRIES[entry](batch_of(value), schema_of(hint))
    for value in faulty:
        with pytest.raises(ContractError) as caught:
            ENTRIES[entry](batch_of(value), schema_of(hint))
        assert (caught.value.path[0], caught.value.kind in ("value", "ids")) == ("x", True)


class Scored(TypedDict):
    score: Annotated[Tensor, UNIT]


@pytest.mark.parametrize(
    ("hint", "wrap", "path"),
    [(Scored | Tensor, dict, "x.score"), (dict[str, Scored], lambda scored: {"a": scored}, "x.a.score")],
)
def test_a_checker_keeps_the_rules_of_a_typed_dict_that_only_it_can_place(hint, wrap, path):
    check(batch_of(wrap({"score": column(0, 1)})), schema_of(hint))
    with refused("row 1 is 5", path):
        check(batch_of(wrap({"score": column(0, 5)})), schema_of(hint))


class Grouped(TypedDict):
    uid: Annotated[list[str], Groups(2)]


@pytest.mark.parametrize(
    ("hint", "value", "path"),
    [
        (Grouped | Tensor, {"uid": ["a", "b"]}, "x.uid"),
        (Annotated[dict[str, Scored], Within(-9, 9)], {"a": {"score": column(0, 5)}}, "x.a.score"),
    ],
)
def test_only_fields_replaces_the_rules_of_such_a_typed_dict(hint, value, path):
    with refused("must", path):
        check(batch_of(value), schema_of(hint))
    check(batch_of(value), schema_of(hint), fields={path: Rows() if path == "x.uid" else Within(0, 5)})


def test_a_schema_takes_the_place_of_a_class_s_own_rules():
    @dataclasses.dataclass
    class Batch:
        uid: Annotated[list[str], Groups(2)]

    class Micro(TypedDict):
        uid: Annotated[list[str], Rows()]

    @checked
    def step(batch: Annotated[Batch, Schema(Micro)]): ...

    step(Batch(["a", "b"]))


FLOATS_OR_INTS = Annotated[Float[Tensor, " b"], UNIT] | Int[Tensor, " b"]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Annotated[Tensor, UNIT] | list[str], np.array([0, 5])),
        (FLOATS_OR_INTS, column([0.0], [5.0])),
        (Annotated[list[float], UNIT] | list[str], [5.0, None]),
    ],
)
def test_no_rule_is_waived_for_a_value_that_fits_no_option(hint, value):
    with refused("is 5", "x", 0):
        concat([batch_of(value)], schema=schema_of(hint))


@pytest.mark.parametrize(
    ("hint", "value"),
    [(FLOATS_OR_INTS, column([0], [5])), (Annotated[list[float], UNIT] | list[str], ["a", None])],
)
def test_a_value_that_fits_no_option_goes_by_the_nearest(hint, value):
    concat([batch_of(value)], schema=schema_of(hint))


def test_split_keeps_the_groups_of_the_value_s_own_option():
    hint = Annotated[list[str], Groups(2)] | Annotated[Tensor, Groups()]
    parts = split({"x": column(0, 0, 0, 1)}, 2, fields={"x": hint})
    assert [part["x"].tolist() for part in parts] == [[0, 0, 0], [1]]


@pytest.mark.parametrize("rule", [Groups(2), Mask(nonempty="batch")])
def test_a_rule_about_the_merged_batch_needs_options_that_can_be_told_apart(rule):
    with refused("fits several options", "x", 0):
        concat([batch_of(column(1, 1))], fields={"x": Annotated[Tensor, rule] | Annotated[Tensor, UNIT]})


def test_collate_goes_by_the_rows_values():
    row = dataclasses.make_dataclass("Row", [("x", Annotated[float, UNIT] | str)])
    assert collate([row("a")]) == {"x": ["a"]}
    with refused("is 5", "x", 0):
        collate([row(5.0)])


@pytest.mark.parametrize(
    ("hint", "healthy", "faulty"),
    [
        (FLOATS_OR_INTS, column(5), column(5.0)),
        (Annotated[Float[Tensor, " t"], UNIT] | Float[Tensor, "t v"], column([5.0]), column(5.0)),
        (Annotated[float, UNIT] | list[float], [5.0], 5.0),
        (Annotated[float, UNIT] | Annotated[float, Within(2, 3)] | None, 2.5, 5.0),
    ],
)
def test_the_options_of_a_row_s_class_describe_one_row(hint, healthy, faulty):
    row = dataclasses.make_dataclass("Row", [("x", hint)])
    collate([row(healthy)])
    with refused("is 5", "x", 0):
        collate([row(faulty)])


def test_the_options_go_with_a_rule_to_another_process():
    rules = pickle.loads(pickle.dumps(Rules(fields={"x": Annotated[float, UNIT] | str})))
    require_joinable([batch_of("auto")], rules)
    with refused("is 5", "x", 0):
        require_joinable([batch_of(5)], rules)


def test_an_option_keeps_no_class_alive():
    class Text(str): ...

    option, alive = Option.of(Text), weakref.ref(Text)
    assert option.fit(Text()) and not option.fit("")
    del Text
    gc.collect()
    assert alive() is None

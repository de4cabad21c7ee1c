"""Layout comes from a type or a declaration. Here every size equals the row count, so no size can tell."""

import collections
import dataclasses
import random
import types
from typing import Annotated, Any, TypedDict

import attrs
import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from jaxtyping import Int
from rollouts import plain, refused
from torch import Tensor, ones
from transformers import DynamicCache
from transformers.generation.utils import GenerateBeamDecoderOnlyOutput, GenerateDecoderOnlyOutput
from transformers.modeling_outputs import BaseModelOutput
from verdicts import merges, rejects

from batchpact.contracts import (
    ContractError,
    Fill,
    Padded,
    Ragged,
    Reduced,
    Rows,
    Shared,
    check,
    check_shards,
    checked,
    collate,
    concat,
    describe,
    ragged,
    select,
    split,
)
from batchpact.contracts.replay import PrioritizedBuffer


def cube(rows, size, axes, at=0):
    """Every entry says which row it belongs to and where it lies in that row."""
    cell = torch.arange(size ** (axes - 1)).reshape([size] * (axes - 1))
    return torch.stack([1000 * row + cell for row in rows], at)


@attrs.define
class Slotted:
    x: Tensor
    name: str = "attrs"


@attrs.frozen(slots=False)
class Frozen:
    x: Int[Tensor, "b t"]


class Model(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
    x: Tensor
    name: str = "pydantic"


@dataclasses.dataclass
class Positions:
    ids: Int[Tensor, "b t"]
    rope: Int[Tensor, "sections b t"]
    last: Int[np.ndarray, "_ t b"]


# Each makes the value for these rows, in a batch whose every other size is n.
FIELDS = {
    "dense": (lambda rows, n: cube(rows, n, 3), None),
    "axis_1": (lambda rows, n: cube(rows, n, 3, 1), Rows(dim=1)),
    "axis_2": (lambda rows, n: cube(rows, n, 3, 2).numpy(), Rows(dim=2)),
    "annotated": (
        lambda rows, n: Positions(cube(rows, n, 2), cube(rows, n, 3, 1), cube(rows, n, 3, 2).numpy()),
        None,
    ),
    "last_ragged": (lambda rows, n: ragged.pack(cube(rows, n, 3), dim=2), Ragged(-1)),
    "shared": (lambda rows, n: cube(range(n), n, 2), Shared()),
    "size": (lambda rows, n: torch.Size([n] * n), None),
    "deque": (lambda rows, n: collections.deque(rows), None),
    "user_list": (lambda rows, n: collections.UserList(rows), None),
    "attrs": (lambda rows, n: Slotted(cube(rows, n, 2)), None),
    "frozen": (lambda rows, n: Frozen(cube(rows, n, 2)), None),
    "pydantic": (lambda rows, n: Model(x=cube(rows, n, 2), more=list(rows)), None),
    "namespace": (lambda rows, n: types.SimpleNamespace(x=cube(rows, n, 2)), Rows()),
    "layers": (
        lambda rows, n: BaseModelOutput(cube(rows, n, 3), tuple(cube(rows, n, 3) + i for i in range(n))),
        None,
    ),
    "steps": (
        lambda rows, n: GenerateDecoderOnlyOutput(
            cube(rows, n, 2),
            scores=tuple(cube(rows, n, 2) + i for i in range(n)),
            attentions=tuple(tuple(cube(rows, n, 2) + i * j for i in range(n)) for j in range(n)),
        ),
        None,
    ),
}


def contents(batch):
    def opened(value):
        if attrs.has(type(value)):
            return type(value).__name__, plain(attrs.asdict(value))
        if isinstance(value, pydantic.BaseModel | types.SimpleNamespace):
            return type(value).__name__, plain(dict(value) if isinstance(value, Model) else vars(value))
        return type(value).__name__, plain(value)

    return {key: opened(value) for key, value in batch.items()}


@pytest.mark.parametrize("seed", range(30))
def test_rows_move_whole_where_every_size_is_the_row_count(seed):
    rng = random.Random(seed)
    n, names = rng.randint(2, 4), rng.sample(sorted(FIELDS), rng.randint(1, 5))
    fields = {name: FIELDS[name][1] for name in names if FIELDS[name][1]}

    def batch(rows):
        return {"row": list(rows)} | {name: FIELDS[name][0](rows, n) for name in names}

    whole, other = check(batch(range(n)), fields=fields), batch(range(n, 2 * n))
    order = rng.choices(range(n), k=rng.choice([1, n]))
    assert contents(select(whole, order, fields=fields)) == contents(batch(order))
    for copy in (True, False):
        parts = split(whole, [1, n - 1], copy=copy, fields=fields)
        assert list(map(contents, parts)) == [contents(batch([0])), contents(batch(range(1, n)))]
    check_shards([describe(shard, fields=fields) for shard in (whole, other)])
    assert contents(concat([whole, other], fields=fields)) == contents(batch(range(2 * n)))

    buffer = PrioritizedBuffer(2 * n, fields=fields)
    buffer.add(whole)
    buffer.add(other)
    buffer.load_state_dict(buffer.state_dict())
    sample, draw = buffer.sample(n)
    assert contents(sample) == contents(batch(draw.indices.tolist()))


class Rope(TypedDict):
    position_ids: Int[Tensor, "3 b t"]


@pytest.mark.parametrize("rows", [2, 3])
def test_an_annotation_says_which_axis_has_the_rows(rows):
    batch = {"names": list("abc"[:rows]), "position_ids": cube(range(rows), 3, 3, 1)}
    selected = select(check(batch, Rope), [1], schema=Rope)["position_ids"]
    assert selected.is_contiguous() and plain(selected) == plain(cube([1], 3, 3, 1))
    views = split(batch, rows, copy=False, schema=Rope)
    assert views[0]["position_ids"].data_ptr() == batch["position_ids"].data_ptr()
    cells = [
        {"names": name, "position_ids": batch["position_ids"][:, i]} for i, name in enumerate(batch["names"])
    ]
    assert plain(collate(cells, schema=Rope)) == plain(batch)


def schema_of(**hints):
    return TypedDict("Columns", hints)


@pytest.mark.parametrize(
    ("hint", "make"),
    [
        (Int[Tensor, "3 b t"] | Int[Tensor, "b t"], lambda rows: cube(rows, 3, 3, 1)),
        (Int[Tensor, "3 b t"] | Int[Tensor, "b t"], lambda rows: cube(rows, 3, 2)),
        (Int[Tensor, "*layers b t"], lambda rows: cube(rows, 3, 4, 2)),
        (Int[Tensor, "t b"], lambda rows: cube(rows, 3, 2, 1)),
        (Int[Tensor, "_ rows columns"], lambda rows: cube(rows, 3, 3)),
        (dict[str, Int[Tensor, "3 b t"]], lambda rows: {"rope": cube(rows, 3, 3, 1)}),
        (list[Int[Tensor, "b t"]], lambda rows: [cube(rows, 3, 2) + layer for layer in range(3)]),
        (tuple[Int[Tensor, "b t"], ...], lambda rows: tuple(cube(rows, 3, 2) + layer for layer in range(3))),
        (list[Int[Tensor, " t"]], lambda rows: list(cube(rows, 3, 2))),
    ],
)
def test_each_way_to_annotate_the_rows_moves_them(hint, make):
    def batch(rows):
        return {"ids": cube(rows, 3, 2), "value": make(rows)}

    schema = schema_of(ids=Int[Tensor, "b t"], value=hint)
    assert plain(select(check(batch([0, 1, 2]), schema), [2, 0], schema=schema)) == plain(batch([2, 0]))
    assert plain(merges([batch([0, 1, 2]), batch([3])], schema=schema)) == plain(batch([0, 1, 2, 3]))


@pytest.mark.parametrize(("value", "other"), [("3 n t", "_"), ("_ n t", " n"), ("n t t", " t")])
def test_annotations_that_leave_the_axis_open_pass_a_check_but_move_nothing(value, other):
    schema = schema_of(value=Int[Tensor, value], other=Int[Tensor, other])
    batch = check({"value": cube(range(3), 3, 3), "other": torch.arange(3)}, schema)
    with pytest.raises(ContractError, match=r"Rows\(dim=\.\.\.\)"):
        select(batch, [0], schema=schema)


def test_signatures_must_agree_on_the_row_axis():
    batch = {"x": ones(2, 2)}
    with refused("row axis is 1", "x", 1):
        check_shards([describe(batch), describe(batch, fields={"x": Rows(dim=1)})])


def test_a_subclass_of_a_deque_or_a_user_list_keeps_its_rows_and_attributes():
    for base in (collections.deque, collections.UserList):

        class Named(base):
            def __init__(self, name, cells=()):
                super().__init__(cells)
                self.name = name

        taken = select({"cells": Named("history", "ab")}, [1])["cells"]
        assert (type(taken), taken.name, list(taken)) == (Named, "history", ["b"])


def test_what_points_at_rows_or_hides_them_is_refused():
    class Private(Model):
        _weights: Tensor

    hidden = Private(x=ones(2))
    hidden._weights = torch.arange(2)
    with refused("may hold rows", "_weights"):
        select(hidden, [1])
    assert select(hidden, [1], fields={"_weights": Rows()})._weights.tolist() == [1]
    with refused("may hold rows", "beam_indices"):
        select(GenerateBeamDecoderOnlyOutput(ones(2, 2), beam_indices=ones(2, 2)), [1, 0])


def test_a_size_that_an_attrs_class_worked_out_is_not_left_stale():
    @attrs.define
    class Sized:
        x: Tensor
        size: int = attrs.field(init=False)

        def __attrs_post_init__(self):
            self.size = len(self.x)

    with refused("worked out from the rows", "size"):
        select(check(Sized(ones(3))), [0])
    assert concat([Sized(ones(3)), Sized(ones(1))], fields={"size": Reduced("sum")}).size == 4


def test_layers_that_are_none_are_no_rows():
    assert select(BaseModelOutput(ones(3, 2), attentions=(None, None)), [0]).attentions == (None, None)


def test_a_count_of_sections_is_not_taken_for_the_rows():
    @checked
    @dataclasses.dataclass
    class Batch:
        names: list[str]
        position_ids: Int[Tensor, "3 b t"]

    Batch(["a", "b"], ones(3, 2, 4).long())
    with refused("has 5 rows", "position_ids"):
        Batch(["a", "b", "c"], ones(3, 5, 4).long())


def test_rows_on_another_axis_bind_a_name_are_padded_and_are_filled():
    @checked
    def f(x: Annotated[Tensor, Rows("n", dim=1)], names: Annotated[list, Rows("n")]): ...

    f(ones(3, 2), ["a", "b"])
    with refused("has 2 rows, but n is 3", "x"):
        f(ones(3, 2), ["a", "b", "c"])
    shards = [{"x": ones(1), "p": ones(3, 1, 1)}, {"x": ones(1), "p": ones(3, 1, 2)}, {"x": ones(1)}]
    merged = merges(shards, fields={"p": [Rows(dim=1), Padded(2, -1), Fill(7)]})
    assert merged["p"].tolist() == [[[1, -1], [1, 1], [7, 7]]] * 3


def test_a_row_axis_that_cannot_be_is_refused():
    class Unclear(TypedDict):
        ids: Int[Tensor, "b t"]
        table: Int[Tensor, " t"]

    square = {"ids": ones(2, 2).long(), "table": ones(2).long()}
    with refused(r"Shared\(\)", "table"):
        select(square, [0], schema=Unclear)
    assert select(square, [0], schema=Unclear, fields={"table": Shared()})["table"].shape == (2,)
    with refused("has no axis 1", "x", 0):
        concat([{"x": ["a"]}], fields={"x": Rows(dim=1)})
    with refused("cannot go with rows on axis 1", "x"):
        concat([{"x": ones(1, 1, 1)}], fields={"x": [Rows(dim=1), Ragged(2)]})
    with pytest.raises(ValueError, match="whole number"):
        Rows(dim=1.0)


def test_the_last_axis_is_ragged_in_text_and_multimodal_batches_alike():
    @checked
    def f(positions: Annotated[Int[Tensor, "b ..."], Ragged(-1)]): ...

    fields = {"p": Ragged(-1)}
    for row, dim in ((ones(4).long(), 1), (ones(4, 4).long(), 2)):
        positions = ragged.pack([row, row], dim=dim)
        f(positions)
        expected = plain({"p": positions})
        assert plain(merges(split({"p": positions}, 2, fields=fields), fields=fields)) == expected
        assert plain(collate([{"p": row}] * 2, fields=fields)) == expected
    guessed = ragged.pack([ones(4, 4).long()] * 2, dim=1)
    for call in (lambda: f(guessed), lambda: concat([{"p": guessed}], fields=fields)):
        with pytest.raises(ContractError, match="not at axis 2"):
            call()


class Holder:
    def __init__(self, value):
        self.parts = {"values": [value]}


@dataclasses.dataclass
class Loose:
    value: Any


def cache():
    result = DynamicCache()
    result.update(ones(2, 1, 1, 1), ones(2, 1, 1, 1), 0)
    return result


@pytest.mark.parametrize(
    "make",
    [
        lambda: Holder(ones(2)),
        lambda: Holder(np.ones(5)),
        lambda: Loose(ones(2)),
        lambda: types.SimpleNamespace(x=ones(2)),
        lambda: pd.Series([1, 2]),
        lambda: range(2),
        cache,
    ],
)
def test_an_object_that_may_hold_rows_must_be_declared(make):
    batch = check({"x": ones(2), "extra": make()})
    for call in (lambda: select(batch, [0]), lambda: split(batch, 2), lambda: describe(batch)):
        with refused(r"may hold rows(?s:.*)Shared\(\)", "extra"):
            call()
    with refused("may hold rows", "extra"):
        PrioritizedBuffer(2).add(batch)
    for call in (concat, check_shards):
        with refused("may hold rows", "extra", 0):
            call([batch, batch])
    assert select(batch, [0], fields={"extra": Shared()})["extra"] is batch["extra"]


@pytest.mark.parametrize("value", [torch.nn.Linear(2, 2), Holder(torch.tensor(1.0)), Loose([0, 1]), {1, 2}])
def test_an_object_that_holds_no_rows_is_shared(value):
    assert select({"x": ones(2), "extra": value}, [0])["extra"] is value


def test_attributes_beside_a_containers_fields_do_not_stay_put():
    @dataclasses.dataclass
    class Batch:
        x: Tensor

        def __post_init__(self):
            self.recent = self.extra = None

    class Tagged(dict):
        pass

    batch, tagged = Batch(ones(2)), Tagged(x=ones(2))
    batch.recent, tagged.weights = collections.deque("ab"), ones(2)
    assert select(batch, [1]).recent == collections.deque("b")
    batch.extra = Holder(ones(2))
    for value, path in ((batch, "extra"), (tagged, "__dict__")):
        with refused("may hold rows", path):
            select(value, [1])


def test_attrs_and_pydantic_batches_are_checked():
    rejects([Slotted(ones(1)), Slotted(ones(1), "other")], "!=", "name", 1)
    with refused("is not Int", "x"):
        check(Frozen(ones(2, 2)))
    with refused("has 3 rows", "more"):
        check(Model(x=ones(2), more=[1, 2, 3]))

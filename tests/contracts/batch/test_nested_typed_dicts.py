"""A TypedDict describes a nested dict wherever an annotation names it."""

import dataclasses
import gc
import math
import weakref
from typing import Annotated, Any, Literal, TypedDict, Union

import pytest
import torch
from jaxtyping import Float
from rollouts import refused
from torch import Tensor

from batchpact.contracts import (
    Finite,
    Padded,
    Ragged,
    Shared,
    Tracks,
    Within,
    check,
    check_shards,
    checked,
    collate,
    concat,
    describe,
    repeat,
    select,
    split,
)
from batchpact.contracts.replay import PrioritizedBuffer


class Track(TypedDict):
    x: Annotated[Float[Tensor, "b t"], Padded(1), Finite()]
    sigmas: Annotated[Tensor, Shared()]


class Scores(TypedDict):
    score: Annotated[Float[Tensor, " b"], Within(0, 1)]


def track(width=3, value=1.0, sigmas=2):
    return {"x": torch.full((2, width), value), "sigmas": torch.ones(sigmas)}


def schema_of(hint):
    return TypedDict("Batch", {"ids": list[str], "f": hint})


def batch_of(value):
    return {"ids": ["a", "b"], "f": value}


# The annotation, how a track is put in it, how to get it back, and its path.
ALONE = lambda t: t, lambda f: f, "f"
BY_NAME = lambda t: {"k": t}, lambda f: f["k"], "f.k"
PLACES = {
    "mapping": (dict[str, Track], *BY_NAME),
    "optional mapping": (dict[str, Track | None] | None, *BY_NAME),
    "tracks by name": (Annotated[dict[str, Track], Tracks()], *BY_NAME),
    "tracks in a list": (Annotated[list[Track], Tracks()], lambda t: [t], lambda f: f[0], "f[0]"),
    "tuple": (tuple[Scores, Track], lambda t: ({"score": torch.ones(2)}, t), lambda f: f[1], "f[1]"),
    "a tuple with a union": (
        tuple[Track | Scores, Scores],
        lambda t: (t, {"score": torch.ones(2)}),
        lambda f: f[0],
        "f[0]",
    ),
    "tuples by name": (
        dict[str, tuple[Track, Tensor]],
        lambda t: {"k": (t, torch.ones(2))},
        lambda f: f["k"][0],
        "f.k[0]",
    ),
    "a tuple or not": (tuple[Track, Tensor] | Scores, lambda t: (t, torch.ones(2)), lambda f: f[0], "f[0]"),
    "mappings": (dict[str, dict[str, Track]], lambda t: {"j": {"k": t}}, lambda f: f["j"]["k"], "f.j.k"),
    "first option": (Track | Scores, *ALONE),
    "last option": (Scores | Tensor | Track, *ALONE),
    "itself or a mapping": (Track | dict[str, Track], *ALONE),
    "a mapping or itself": (Track | dict[str, Track], *BY_NAME),
}
each_place = pytest.mark.parametrize(("hint", "put", "get", "path"), PLACES.values(), ids=PLACES)


@each_place
@pytest.mark.parametrize("sigmas", [2, 5], ids=["as many as the rows", "more"])
def test_its_markers_are_obeyed(hint, put, get, path, sigmas):
    schema = schema_of(hint)
    shards = [check(batch_of(put(track(width, sigmas=sigmas))), schema) for width in (1, 2)]
    joined = concat(shards, schema=schema)
    assert get(joined["f"])["x"].tolist() == [[1, 0], [1, 0], [1, 1], [1, 1]]
    for result in (joined, select(joined, [0], schema=schema), repeat(joined, 2, schema=schema)):
        assert get(result["f"])["sigmas"].shape == (sigmas,)


@each_place
@pytest.mark.parametrize(
    "call",
    [
        check,
        lambda batch, schema: describe(batch, schema=schema),
        lambda batch, schema: split(batch, 2, schema=schema),
        lambda batch, schema: PrioritizedBuffer(4, schema=schema).add(batch),
    ],
    ids=["check", "describe", "split", "buffer"],
)
def test_its_rules_are_judged(hint, put, get, path, call):
    call(batch_of(put(track())), schema_of(hint))
    with refused("row 0, position 0 is nan", f"{path}.x"):
        call(batch_of(put(track(value=math.nan))), schema_of(hint))


@pytest.mark.parametrize("hint", [dict[str, Track], dict[str, Track | Scores]])
def test_collate_obeys_it(hint):
    rows = [{"ids": "a", "f": {"k": {"x": torch.ones(n), "sigmas": torch.ones(5)}}} for n in (1, 2)]
    collated = collate(rows, schema=schema_of(hint))["f"]["k"]
    assert (collated["x"].tolist(), collated["sigmas"].shape) == ([[1, 0], [1, 1]], (5,))


def test_an_annotation_in_fields_names_it_too():
    with refused("is nan", "f.k.x", 0):
        check_shards([batch_of({"k": track(value=math.nan)})], fields={"f": dict[str, Track]})


@pytest.mark.parametrize("other", [dict[str, Any], dict[str, Tensor], Any])
def test_a_dict_that_any_mapping_may_be_is_not_held_to_it(other):
    shard = batch_of({"score": torch.full((2, 3), 7.0)})
    assert concat([shard] * 2, schema=schema_of(Union[Scores, other]))["f"]["score"].shape == (4, 3)  # noqa: UP007


def test_a_dict_that_lacks_a_key_keeps_the_rules():
    partial = batch_of({"x": torch.full((2, 1), math.nan)})
    with refused("is nan", "f.x"):
        describe(partial, schema=schema_of(Track | Scores))


def test_a_dataclass_in_the_union_is_not_held_to_the_typed_dict():
    @dataclasses.dataclass
    class Logits:
        score: Float[Tensor, " b"]

    taken = select(batch_of(Logits(torch.tensor([4.0, 5.0]))), [1], schema=schema_of(Scores | Logits))
    assert taken["f"].score.tolist() == [5]


class Low(TypedDict):
    kind: Literal["low"]
    x: Annotated[Float[Tensor, "b t"], Padded(1), Finite(), Within(0, 1)]


class High(TypedDict):
    kind: Literal["high"]
    x: Annotated[Float[Tensor, "b t"], Ragged(1), Finite(), Within(2, 3)]


def test_where_the_keys_fit_several_the_operations_obey_what_all_say_and_the_checkers_tell_them_apart():
    schema = schema_of(Low | High)

    def low(value):
        return batch_of({"kind": "low", "x": torch.full((2, 1), value)})

    describe(check(low(0.5), schema), schema=schema)
    with refused("is nan", "f.x"):
        describe(low(math.nan), schema=schema)
    with refused("2.5", "f.x"):
        check(low(2.5), schema)


@pytest.mark.parametrize("hint", [Low | High, High | Low])
def test_the_error_is_that_of_the_option_whose_tag_fits(hint):
    with refused("is missing from Low", "x"):
        check({"kind": "low"}, hint)
    with refused("has 1 axes, but needs 2", "x"):
        check({"kind": "low", "x": torch.ones(2)}, hint)


def test_the_checkers_judge_the_cells_of_a_class_that_has_nothing_else_to_check():
    class Turn(TypedDict):
        reward: Annotated[float, Finite()]

    @dataclasses.dataclass
    class Dialogue:
        turns: list[Turn]

    @checked
    def score(dialogue: Dialogue): ...

    with refused("is nan", "dialogue.turns[1].reward"):
        score(Dialogue([{"reward": 1.0}, {"reward": math.nan}]))


def test_no_recipe_keeps_it_alive():
    class Local(TypedDict):
        x: Annotated[Tensor, Shared()]

    hint = dict[str, Local]
    assert select(batch_of({"k": {"x": torch.ones(5)}}), [0], schema=schema_of(hint))["f"]["k"][
        "x"
    ].shape == (5,)
    reference = weakref.ref(Local)
    del Local, hint
    gc.collect()
    assert reference() is None

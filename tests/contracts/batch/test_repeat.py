import collections
import dataclasses
import enum
import threading

import numpy as np
import pytest
import torch
from released_batches import CASES, contents
from rollouts import plain, refused, rollout

from batchpact.contracts import ContractError, Finite, Groups, Packed, RowIds, repeat, select
from batchpact.contracts.values import object_array

Kind = enum.Enum("Kind", "CONCAT")


@pytest.mark.parametrize("name", CASES)
def test_every_container_and_marker(name):
    case = CASES[name]
    declared = {"schema": case.schema, "fields": case.fields}
    batch = case.make([4, 5, 6])
    for interleave, order in [(True, [0, 0, 1, 1, 2, 2]), (False, [0, 1, 2, 0, 1, 2])]:
        repeated = repeat(batch, 2, interleave=interleave, **declared)
        assert contents(repeated) == contents(select(batch, order, **declared))


def test_one_row_one_repeat_and_no_rows(device):
    for rows, n in [([3], 1), ([3], 3), ([1, 2], 1), ([], 2)]:
        batch = rollout(rows, device)
        assert plain(repeat(batch, n, interleave=False)) == plain(select(batch, [*range(len(rows))] * n))
    assert repeat(torch.arange(2), 2).tolist() == [0, 0, 1, 1]


def test_row_ids_stay_unique_and_other_labels_are_repeated():
    batch = repeat({"id": ["a", "b"], "prompt": ["a", "b"]}, 3, fields={"id": RowIds()})
    assert batch == {"id": ["a", "a#1", "a#2", "b", "b#1", "b#2"], "prompt": [*"aaabbb"]}


@dataclasses.dataclass(frozen=True)
class Turn:
    words: list


@dataclasses.dataclass
class SelectsItself:
    cells: list = dataclasses.field(metadata={"kind": Kind.CONCAT})

    def select(self, indices):
        return SelectsItself([self.cells[index] for index in indices])


def mutable_parts(value):
    """The ids of all that can be written to, at any depth."""
    if isinstance(value, (str, int)):
        return []
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    items = vars(value) if isinstance(value, Turn) else value
    inner = [
        part
        for item in (items.values() if isinstance(items, dict) else items)
        for part in mutable_parts(item)
    ]
    return inner if isinstance(value, tuple) else [id(value), *inner]


@pytest.mark.parametrize(
    ("wrap", "unwrap", "fields"),
    [
        (lambda cells: {"x": cells}, lambda batch: batch["x"], None),
        (lambda cells: {"x": collections.deque(cells)}, lambda batch: batch["x"], None),
        (lambda cells: {"x": object_array(cells)}, lambda batch: batch["x"], None),
        (lambda cells: {"x": np.ma.array(object_array(cells))}, lambda batch: batch["x"], None),
        (lambda cells: {"x": object_array(cells).reshape(2, 2)}, lambda batch: batch["x"].ravel(), None),
        (lambda cells: {"x": cells, "n": [4]}, lambda batch: batch["x"], {"x": Packed(lengths="n")}),
        (lambda cells: {"x": np.rec.fromarrays([object_array(cells)])}, lambda batch: batch["x"]["f0"], None),
        (SelectsItself, lambda batch: batch.cells, None),
    ],
)
def test_no_mutable_cell_is_shared_with_another_repeat_or_with_the_input(wrap, unwrap, fields):
    chat = [{"role": "user", "content": [{"image": torch.ones(2)}]}]
    cells = [chat, chat, (1, Turn(["hi"]), {"a"}), collections.OrderedDict(a=[1])]
    repeated = list(unwrap(repeat(wrap(cells), 3, interleave=False, fields=fields)))
    assert contents(repeated) == contents(cells * 3)
    parts = mutable_parts(tuple(repeated))
    assert len(set(parts)) == len(parts)
    assert not set(parts) & set(mutable_parts(cells))


def test_a_cell_with_a_cycle_is_copied():
    cell = {}
    cell["self"] = cell["again"] = cell
    first, second = repeat({"x": [cell]}, 2)["x"]
    assert first["self"] is first is not second is second["again"] is not cell


def test_gradients_flow_through_fields_and_cells():
    weight = torch.ones(2, requires_grad=True)
    batch = repeat({"x": weight * 2, "cells": [{"y": Turn([y])} for y in weight * 5]}, 3)
    (batch["x"].sum() + sum(cell["y"].words[0] for cell in batch["cells"])).backward()
    assert weight.grad.tolist() == [21, 21]


def test_the_repeats_of_a_prompt_form_its_group():
    prompts = {"uid": [*"ab"], "id": [*"xy"]}
    fields = {"uid": Groups(3), "id": RowIds()}
    assert repeat(prompts, 3, fields=fields) == {
        "uid": [*"aaabbb"],
        "id": ["x", "x#1", "x#2", "y", "y#1", "y#2"],
    }
    tiled = repeat(prompts, 3, interleave=False, fields={"uid": Groups(3, adjacent=False)})
    assert tiled["uid"] == [*"ababab"]
    for ids, rule in [("aabb", Groups(4)), ("aab", Groups())]:
        assert repeat({"uid": [*ids]}, 2, fields={"uid": rule})["uid"] == sorted(ids * 2)
    assert repeat({"uid": torch.arange(2)}, 2, fields={"uid": Groups(2)})["uid"].tolist() == [0, 0, 1, 1]
    assert repeat({"uid": []}, 2, fields={"uid": Groups(2)}) == {"uid": []}


@pytest.mark.parametrize(
    ("ids", "n", "interleave", "problem", "fix"),
    [
        ("ab", 3, False, "result, row 2 has the id 'a', but is apart", "interleave, or"),
        ("ab", 2, True, "result, row 0 has the id 'a', whose group has 2 rows", "n=2"),
        ("abb", 3, True, "result, row 6 has the id 'b', whose group has 6 rows", "share an id"),
    ],
)
def test_repeats_that_do_not_form_the_groups_are_refused(ids, n, interleave, problem, fix):
    with refused(problem, "uid") as caught:
        repeat({"uid": [*ids]}, n, interleave=interleave, fields={"uid": Groups(3)})
    assert fix in caught.value.fix


@pytest.mark.parametrize("ids", ["aabb", "abab"])
@pytest.mark.parametrize("adjacent", [True, False])
@pytest.mark.parametrize("interleave", [True, False])
def test_groups_of_the_declared_size_are_repeated_as_select_repeats_them(ids, adjacent, interleave):
    def outcome(operation, *arguments, **options):
        try:
            return operation(
                {"uid": [*ids]}, *arguments, fields={"uid": Groups(2, adjacent=adjacent)}, **options
            )
        except ContractError as error:
            return str(error)

    order = sorted([0, 1, 2, 3] * 2) if interleave else [0, 1, 2, 3] * 2
    found = outcome(repeat, 2, interleave=interleave)
    assert found == outcome(select, order)
    assert isinstance(found, str) == (adjacent and (interleave or ids == "abab"))


def test_each_field_of_groups_is_repeated_in_its_own_way():
    fields = {"pair": Groups(2, adjacent=False), "uid": Groups(2)}
    batch = repeat({"pair": [*"pp"], "uid": [*"ab"]}, 2, fields=fields)
    assert batch == {"pair": ["p", "p#1", "p", "p#1"], "uid": [*"aabb"]}


def test_other_rules_name_the_row_of_the_input():
    with refused("row 1", "reward"):
        repeat({"reward": [0.0, float("nan")]}, 4, fields={"reward": Finite()})


def test_bad_input_is_refused():
    with refused("can't be copied", "info.lock"):
        repeat({"x": [[1]], "info": {"lock": [{"held": threading.Lock()}]}}, 2)
    with refused("has 2 rows", "y"):
        repeat({"x": [1], "y": [1, 2], "z": [1]}, 2)
    for n in (0, -1, 2.0, True):
        with refused("n must be a whole number", ""):
            repeat({"x": [1]}, n)

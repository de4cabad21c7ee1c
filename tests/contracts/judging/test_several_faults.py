"""In warn mode no fault hides another, and none is reported again as what follows from it."""

import math
import warnings
from typing import Annotated

import pytest
import torch
from experience import Experience, experience

from batchpact.contracts import Groups, Mask, Rows, Schema, Within, check, check_shards, checked, describe


def warned(call):
    """The paths of a call's warnings. Each call is a place of its own, as a place warns only once."""
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchpact.contracts.base.modes._warned", {})
        warnings.simplefilter("always")
        call()
    return [str(warning.message).partition(":")[0].removeprefix("batch.") for warning in caught]


@checked(mode="warn")
def train(batch: Experience): ...


ENTRIES = {
    "checked": train,
    "check": lambda batch: check(batch, Experience, mode="warn"),
    "check_shards": lambda batch: check_shards([experience("xx"), batch], schema=Experience, mode="warn"),
}
FAULTS = {
    "value": ("reward", lambda value: value * math.nan),
    "dtype": ("reward", lambda value: value.long()),
    "rows": ("reward", lambda value: value[1:]),
    "absent": ("reward", lambda value: None),
    "a mask that others name": ("loss_mask", lambda value: value[:, 1:]),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_field_hides_none_in_the_others(entry, fault):
    batch, (name, spoil) = experience(list("abab")), FAULTS[fault]
    batch[name], batch["input_ids"][3, 1] = spoil(batch[name]), 99
    assert sorted(warned(lambda: ENTRIES[entry](batch))) == sorted([name, "input_ids", "uid"])


@pytest.mark.parametrize("form", [dict, lambda shard: describe(shard, fields={"uid": Groups(2)})])
def test_shards_that_differ_do_not_hide_broken_groups(form):
    shards = [form({"uid": ["a", "b"], "x": torch.ones(2, dtype=each)}) for each in (torch.half, torch.float)]
    assert warned(lambda: check_shards(shards, fields={"uid": Groups(2)}, mode="warn")) == ["x", "uid"]


def test_another_rule_of_the_same_field_does_not_hide_broken_groups():
    fields = {"uid": [Within(0, 5), Groups(2)]}
    assert warned(lambda: check_shards([{"uid": [0, 9]}], fields=fields, mode="warn")) == ["uid", "uid"]


def test_the_other_shards_are_not_judged_without_one_that_is_at_fault():
    shards = [{"uid": ["a"], "mask": [0]}, {"uid": ["a", None], "mask": [1, 2]}]
    fields = {"uid": Groups(2), "mask": Mask(nonempty="batch")}
    assert warned(lambda: check_shards(shards, fields=fields, mode="warn")) == ["mask", "uid"]


def test_a_rule_that_was_lifted_stays_so_beside_a_fault():
    @checked(mode="warn")
    def micro_step(batch: Annotated[dict, Schema(Experience, {"uid": Rows()})]): ...

    batch = experience(list("abab"))
    assert warned(lambda: micro_step(batch | {"reward": batch["reward"].long()})) == ["reward"]


def test_beside_a_signature_a_faulty_batch_does_not_hide_the_next():
    fields = {"x": Within(0, 1), "y": Within(0, 1)}
    shards = [describe({"x": [0], "y": [0]}, fields=fields), {"x": [2], "y": [0]}, {"x": [0], "y": [2]}]
    assert warned(lambda: check_shards(shards, fields=fields, mode="warn")) == ["x", "y"]

"""Rules on the items of lists, and None in lists."""

import dataclasses
import math
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from rollouts import refused
from torch import Tensor, tensor

from batchpact.contracts import (
    Close,
    ContractError,
    Fill,
    Finite,
    Holds,
    Mask,
    Positions,
    Within,
    check,
    checked,
    collate,
    concat,
    describe,
    split,
)
from batchpact.contracts.replay import PrioritizedBuffer


def schema_of(**hints):
    return TypedDict("Batch", hints)


@pytest.mark.parametrize(
    ("rule", "healthy", "broken", "words"),
    [
        (Mask("right"), [1, 1, 0], [1, 0, 0, 1, 0], "position 3 is 1, after a 0"),
        (Mask(nonempty="batch"), [1, 1, 0], [0, 0], "is all 0"),
        (Positions(), [0, 1, 2], [0, 0, 0], "position 1 is 0, but must be 1"),
    ],
)
def test_a_rule_on_a_parameters_numbers_is_one_on_their_list(rule, healthy, broken, words):
    @checked
    def use(flat: list[Annotated[int, rule]], nested: list[list[Annotated[int, rule]]]): ...

    use(healthy, [healthy, healthy[:1]])
    with refused(words, "flat"):
        use(broken, [healthy])
    with refused(words, "nested"):
        use(healthy, [broken])


def test_a_rule_on_a_parameters_arrays_goes_row_by_row_with_the_list_that_it_names():
    @checked
    def use(old: list[Tensor], new: list[Annotated[Tensor, Close("old", atol=0.1)]]): ...

    rows = [tensor([-1.0, -2, -3]), tensor([-4.0, -5])]
    use(rows, rows)
    with refused("row 1, position 0", "new"):
        use(rows, [rows[0], rows[1] - 1])


def test_arrays_that_share_one_mask_are_judged_one_by_one():
    @checked
    def use(valid: Tensor, rewards: list[Annotated[Tensor, Finite(where="valid")]]): ...

    rewards = [tensor([1.0, math.nan, 1]), tensor([1.0, 1, 1])]
    use(tensor([1, 0, 1]), rewards)
    with refused("row 1 is nan", "rewards[0]"):
        use(tensor([1, 1, 1]), rewards)


@pytest.mark.parametrize(("row", "cell"), [(list[float], [-1.0]), (Tensor, tensor([-1.0]))])
def test_none_is_an_empty_row_even_where_no_sequence_stands_beside_it(row, cell):
    schema = schema_of(tool=Annotated[list[row | None], Finite()])
    parts = split({"tool": [cell, None]}, 2, schema=schema)
    assert concat(parts, schema=schema)["tool"][1] is None
    buffer = PrioritizedBuffer(4, schema=schema)
    buffer.add_row({"tool": cell})
    buffer.add_row({"tool": None})
    assert len(buffer) == 2


def test_an_empty_row_still_has_no_1():
    schema = schema_of(mask=Annotated[list[list[int] | None], Mask(nonempty="row")])
    with refused("row 0 has no 1", "mask"):
        describe({"mask": [None]}, schema=schema)


@pytest.mark.parametrize("rule", [Within(1, 2), Finite(), Mask()], ids=repr)
@pytest.mark.parametrize("call", [check, lambda batch, schema: describe(batch, schema=schema)])
def test_a_rule_on_the_numbers_alone_says_nothing_of_none(rule, call):
    number = Annotated[float, rule] | None
    sparing = schema_of(x=Tensor, r=list[number], lp=list[list[number]])
    batch = {"x": torch.ones(2), "r": [1.0, None], "lp": [[None, 1.0], [None]]}
    call(batch, sparing)
    with refused("row 1 is nan", "r"):
        call(batch | {"r": [None, math.nan]}, sparing)
    for hint in (Annotated[list[float | None], rule], list[Annotated[float | None, rule]]):
        with refused("row 1 is (None|nan)", "r"):
            call(batch, schema_of(x=Tensor, r=hint))


def test_a_row_that_may_be_none_does_not_excuse_none_inside_a_row():
    schema = schema_of(ids=list[str], lp=list[Annotated[list[float | None], Finite()] | None])
    describe({"ids": ["a", "b"], "lp": [[1.0], None]}, schema=schema)
    with refused("row 0, position 1 is None", "lp"):
        describe({"ids": ["a", "b"], "lp": [[1.0, None], None]}, schema=schema)


def test_collate_takes_none_from_a_row_whose_class_allows_it():
    @dataclasses.dataclass
    class Row:
        reward: Annotated[float, Finite()] | None

    assert collate([Row(1.0), Row(None)], fields={"reward": Fill(None)}) == {"reward": [1.0, None]}


def test_an_empty_list_among_plain_verdicts_is_no_verdict():
    ends_in_eos = Holds(lambda rows, batch: [row and row[-1] == 1 for row in rows], "ends in eos")
    with pytest.raises(ContractError, match="gave no verdict"):
        check({"tokens": [[1], []]}, fields={"tokens": ends_in_eos})


def test_integers_past_int64_are_exact():
    with pytest.raises(ContractError, match="row 0 is 9223372036854775808"):
        check({"seed": [2**63, 1]}, fields={"seed": Within(high=2**63 - 1)})


def test_a_bound_does_not_wrap_around_below_an_unsigned_step():
    fields = {"version": Within("{step}-2", "{step}")}
    for step in (np.uint32(1), np.array(1, np.uint64), tensor(1, dtype=torch.uint8)):
        check({"version": [0, 1], "step": step}, fields=fields)
        check({"version": [0, 1], "step": step}, fields={"version": Within(0, "{step.item()}")})
    with pytest.raises(ContractError, match="cannot be evaluated"):
        check({"version": [0, 1], "step": torch.ones(2)}, fields={"version": Within(0, "{step.item()}")})


def test_a_rule_on_each_rows_tokens_shows_that_a_class_with_a_number_is_a_batch():
    class Batch(TypedDict):
        mask: Annotated[list[list[int]], Mask("right", nonempty="row")]
        reward: Tensor
        step: int

    batch = {"mask": [[1, 1], [1]], "reward": torch.ones(2), "step": 1}
    check(batch, Batch)
    with refused("row 1 is all 0", "mask"):
        check(batch | {"mask": [[1, 1], [0, 0]]}, Batch)

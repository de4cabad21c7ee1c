"""What a join makes of Reduced fields keeps their rules too. Rows that only move are not judged."""

import math

import pytest
import torch
from rollouts import refused

from batchpact.contracts import (
    Fill,
    Finite,
    Holds,
    Mask,
    Padded,
    Reduced,
    Within,
    check_moved,
    concat,
    fingerprint,
    fuse,
)
from batchpact.contracts.replay import PrioritizedBuffer


def shards(*values):
    return [{"x": torch.tensor([2.0]), "total": value} for value in values]


@pytest.mark.parametrize("join", [concat, fuse])
@pytest.mark.parametrize(
    ("markers", "values"),
    [
        ([Reduced("sum"), Within(0, 1)], (0.6, 0.6)),
        ([Reduced("sum"), Within(0, 1)], ({"kl": torch.tensor(0.6)},) * 2),
        ([Reduced("sum"), Finite()], (1e308, 1e308)),
        ([Reduced("mean"), Mask()], (0.0, 1.0)),
        ([Reduced(math.prod), Within(high=3)], (2, 2)),
        ([Reduced("sum"), Holds(lambda value, batch: value % 2 == 1, "it is odd")], (1, 1)),
    ],
)
def test_a_reduced_value_keeps_its_rules(join, markers, values):
    join(shards(values[0]), fields={"total": markers})
    with refused("in the merged batch, once reduced", "total.kl" if type(values[0]) is dict else "total"):
        join(shards(*values), fields={"total": markers})


def test_a_rule_that_names_a_reduced_value_is_judged_by_the_merged_one():
    with refused("row 0 is 2.0, but must be at least {total} = 4", "x"):
        concat(shards(2, 2), fields={"total": Reduced("sum"), "x": Within(low="{total}")})


def test_collected_values_are_judged_only_as_each_shard_had_them():
    concat(
        shards(1, 2), fields={"total": [Reduced("collect"), Holds(lambda value, batch: value > 0, "it is")]}
    )


@pytest.mark.parametrize("reason", [{"y": Padded(1)}, {"y": Within(high="{n}"), "n": Reduced("sum")}])
def test_collected_values_are_left_out_where_the_rest_is_judged_again(reason):
    collected = [Reduced("collect"), Holds(lambda value, batch: value > 0, "it is positive")]
    given = [shard | {"y": torch.ones(1, 1), "n": 1} for shard in shards(2, 3)]
    assert concat(given, fields={"total": collected, "x": Within(high="{total}"), **reason})["total"] == [
        2,
        3,
    ]


def test_a_reduced_value_does_not_have_the_rows_judged_again():
    calls = []
    counted = Holds(lambda value, batch: calls.append(len(value)) is None, "it is counted")
    concat(shards(0.5, 0.5), fields={"total": [Reduced("sum"), Within(0, 1)], "x": counted})
    assert calls == [1, 1]


def test_rows_that_break_a_rule_may_move():
    batch, fields = {"x": torch.tensor([1.0, math.nan])}, {"x": Finite()}
    check_moved(fingerprint(batch, fields=fields), {"x": batch["x"].flip(0)}, fields=fields)


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
@pytest.mark.parametrize(
    ("markers", "values", "words"),
    [
        ([Within(0.5, 2), Fill(0.0)], [torch.ones(1), None], "is 0.0"),
        ([Within(0, 49), Padded(1, -100)], [torch.ones(1, 1), torch.ones(1, 2)], "is -100"),
    ],
)
def test_a_buffer_refuses_rows_whose_fill_or_padding_would_break_a_rule(markers, values, words, step):
    first, second = [{"x": torch.ones(1), "y": value} for value in values][::step]
    buffer = PrioritizedBuffer(4, fields={"y": markers})
    buffer.add(first)
    buffer.add(first)
    with refused(f"{words}.*once padded and filled", "y"):
        buffer.add(second)
    assert len(buffer) == 2


def test_a_buffer_runs_no_test_on_a_join_of_its_own():
    is_centred = Holds(lambda value, batch: value.sum() == 0, "sums to 0")
    buffer = PrioritizedBuffer(4, fields={"advantage": is_centred, "y": Padded(1)})
    for width in (1, 2):
        buffer.add({"advantage": torch.tensor([1, -1]), "y": torch.ones(2, width)})
    assert len(buffer) == 4


def test_nor_does_it_hold_an_old_row_to_the_bounds_of_a_new_batch():
    fields = {"step": Reduced("max"), "version": Within("{step}-2", "{step}"), "y": Padded(1)}
    buffer = PrioritizedBuffer(4, fields=fields)
    for step in (1, 9):
        buffer.add({"step": step, "version": torch.tensor([step]), "y": torch.ones(1, step)})
    assert len(buffer) == 2

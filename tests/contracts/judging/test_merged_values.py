"""What a join makes of Reduced fields keeps their rules too. Rows that only move are not judged."""

import math

import pytest
import torch
from rollouts import refused

from batchpact.contracts import (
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

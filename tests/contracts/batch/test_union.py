import dataclasses
import pickle
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from experience import Experience as Ruled
from experience import experience
from jaxtyping import Float, Int
from released_batches import CASES, Experience, Reference, contents
from rollouts import plain, refused, rollout
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch import Tensor
from traffic import counted_traffic

from batchpact.contracts import (
    ContractError,
    Finite,
    Groups,
    Packed,
    Padded,
    RowIds,
    Rows,
    Tracks,
    ragged,
    union,
)

IDS = {"uid": RowIds()}


@pytest.mark.parametrize("name", sorted(set(CASES) - {"lazy_references"}))
def test_every_container_and_marker(name):
    case = CASES[name]
    declared = {"schema": case.schema, "fields": case.fields}
    batch = case.make([4, 5, 6])
    assert contents(union(batch, case.make([4, 5, 6]), **declared)) == contents(batch)
    with pytest.raises(ContractError) as caught:
        union(batch, case.make([4, 7, 6]), **declared)
    assert caught.value.row == 1


def test_prompts_and_results_are_matched_by_id():
    prompts = {"uid": [*"abc"], "prompt": torch.tensor([1, 2, 3]), "step": 1}
    results = {
        "uid": np.array([*"cab"]),
        "reward": torch.tensor([30, 10, 20]),
        "prompt": torch.tensor([3, 1, 2]),
    }
    before = plain([prompts, results])
    assert plain(union(prompts, results, fields=IDS)) == plain(
        prompts | {"reward": torch.tensor([10, 20, 30])}
    )
    assert plain([prompts, results]) == before
    with refused(
        "in 3 of 3 rows, first in row 0: it has the same values in another order", "uid", 1
    ) as caught:
        union(prompts, results)
    assert (caught.value.expected, caught.value.found) == ("'a'", "'c'")
    assert "RowIds()" in caught.value.fix


def test_all_kinds_of_field_follow_their_ids(device):
    first = rollout([0, 1, 2], device, log_probs=None, position_ids=None, images=[])
    second = rollout([2, 0, 1], device, reward=None, sampling=None)
    assert plain(union(first, second)) == plain(rollout([0, 1, 2], device))


def test_ids_must_be_the_same_in_both():
    with refused("'b' is in `a`, but not in `b`", "uid[1]", 0):
        union({"uid": [*"ab"]}, {"uid": [*"ac"]}, fields=IDS)
    with refused("'c' is in `b`, but not in `a`", "uid[0]", 1):
        union({"uid": [*"ab"]}, {"uid": [*"cba"]}, fields=IDS)
    with refused("repeats row 0", "uid[1]", 1):
        union({"uid": [*"ab"]}, {"uid": [*"aa"]}, fields=IDS)


def test_ids_under_other_names_match_only_if_there_is_no_choice():
    fields = {"*id": RowIds()}
    united = union({"uid": [*"ab"]}, {"out": {"id": [*"ba"]}, "x": [2, 1]}, fields=fields)
    assert united == {"uid": [*"ab"], "out": {"id": [*"ab"]}, "x": [1, 2]}
    with refused("which go together", ""):
        union({"uid": [*"ab"], "pid": [*"ba"]}, {"id": [*"ba"]}, fields=fields)


def test_without_ids_in_both_rows_go_by_position():
    assert union({"uid": [*"ba"]}, {"x": [1, 2]}, fields=IDS) == {"uid": [*"ba"], "x": [1, 2]}
    assert union({"step": 1}, {"x": [1, 2]}) == union({"x": [1, 2]}, {"step": 1}) == {"step": 1, "x": [1, 2]}
    assert union({"x": []}, {"y": []}) == {"x": [], "y": []}
    for rows in (0, 1, 3):
        with refused(f"`b` has {rows} rows, but `a` has 2", "", 1):
            union({"x": [1, 2]}, {"y": torch.ones(rows)})


def test_tensors_are_handed_on_but_containers_and_lists_are_new():
    first = {"x": torch.ones(2, requires_grad=True), "info": {"names": [*"ab"]}, "only": {"y": [1, 2]}}
    second = {"info": {"score": np.ones(2)}}
    united = union(first, second)
    assert united["x"] is first["x"]
    assert united["info"]["score"] is second["info"]["score"]
    united["info"]["names"].clear()
    united["only"].clear()
    assert (first["info"], first["only"]) == ({"names": [*"ab"]}, {"y": [1, 2]})


def test_equal_fields_may_hold_nan_and_arrays_and_differ_in_padding():
    batch = {"x": torch.tensor([1, float("nan")]), "cells": [{"pixels": np.ones(3)}, float("nan")]}
    twin = pickle.loads(pickle.dumps(batch))
    narrow, wide = torch.tensor([[1], [2]]), torch.tensor([[1, 0], [2, 0]])
    assert union(batch | {"t": narrow}, twin | {"t": wide}, fields={"t": Padded(1)})["t"] is narrow
    twin["cells"][0]["pixels"][2] = 0
    with refused("in 1 of 2 rows, first in row 0", "cells", 1):
        union(batch, twin)


def test_fields_that_differ_are_refused():
    x = torch.arange(3)
    with refused("differs between", "x", 1) as caught:
        union({"x": x}, {"x": x.int()})
    assert (caught.value.expected, caught.value.found) == ("rows of i64[]", "rows of i32[]")
    with refused("is 1.0 in `a`, but 0.7 in `b`", "temperature", 1):
        union({"x": x, "temperature": 1.0}, {"temperature": 0.7})
    for other in (1, {"y": x}):
        with refused("not the same kind of field", "x", 1):
            union({"x": x}, {"x": other})
    cut = {"x": Packed(lengths=lambda batch: batch.get("m") or batch["n"])}
    with refused("first in row 0", "x", 1):
        union({"x": x, "m": [1, 2]}, {"x": x, "n": [2, 1]}, fields=cut)
    with refused("is a TensorDict in `b`, but a dict in `a`", "", 1):
        union({"x": x}, TensorDict({"y": x}, [3]))


def test_a_lone_array_has_no_name_among_the_fields_of_a_batch():
    x = torch.ones(2)
    assert union(x, x.clone()) is x
    for shard, pair in enumerate([(x, {"y": x}), ({"y": x}, x)]):
        with refused("is a lone array", "", shard):
            union(*pair)


def test_lazy_references_are_handed_on_but_never_taken_for_equal():
    reference = Reference([1, 2])
    assert union({"x": reference}, {"x": reference, "y": [1, 2]})["x"] is reference
    with refused("not at hand to compare", "x"):
        union({"x": reference}, {"x": Reference([2, 1])})


def test_jagged_fields_of_both_can_be_combined():
    old, new = (ragged.pack([torch.ones(n) * value for n in (2, 3)], dim=1) for value in (1, 3))
    united = union({"old": old}, {"new": new})
    assert (united["new"] - united["old"]).values().tolist() == [2] * 5


def test_rows_on_another_axis_follow_their_ids():
    positions = torch.arange(6).view(3, 2)
    fields = IDS | {"positions": Rows(dim=1)}
    united = union({"uid": [*"ab"]}, {"uid": [*"ba"], "positions": positions}, fields=fields)
    assert torch.equal(united["positions"], positions.flip(1))


def test_the_schema_is_held_against_the_result():
    class Scored(TypedDict):
        tokens: Int[Tensor, "b t"]
        log_probs: Float[Tensor, "b t"]

    tokens = {"tokens": torch.ones(2, 4, dtype=torch.int64)}
    assert list(union(tokens, {"log_probs": torch.ones(2, 4)}, schema=Scored)) == ["tokens", "log_probs"]
    with refused("t", "log_probs"):
        union(tokens, {"log_probs": torch.ones(2, 3)}, schema=Scored)
    with refused("Scored requires it", "log_probs"):
        union(tokens, {"values": torch.ones(2)}, schema=Scored)


def test_value_rules_are_held_against_the_result_since_a_sibling_may_be_in_the_other_batch():
    batch = experience()
    scores = {name: batch.pop(name) for name in ("rollout_log_probs", "position_ids")}
    assert len(union(batch, scores, schema=Ruled)) == len(union(scores, batch, schema=Ruled)) == 8
    scores["rollout_log_probs"][2] -= 1
    with refused("row 2", "rollout_log_probs"):
        union(batch, scores, schema=Ruled)

    @dataclasses.dataclass
    class Step:
        reward: Annotated[list[float] | None, Finite()] = None

    with refused("row 1", "reward"):
        union(Step(), Step([0.0, float("inf")]))


def test_results_may_come_with_their_groups_apart():
    fields = IDS | {"group": Groups(2)}
    prompts, results = {"uid": [*"abcd"], "x": [1, 2, 3, 4]}, {"uid": [*"acbd"], "group": [*"pqpq"]}
    assert union(prompts, results, fields=fields)["group"] == [*"ppqq"]
    with refused("apart", "group"):
        union(results, prompts, fields=fields)


def test_a_field_that_differs_on_a_gpu_is_named():
    with counted_traffic():
        batch = {"x": torch.tensor([1, torch.nan], device="cuda"), "scale": torch.ones((), device="cuda")}
        batch["j"] = ragged.pack([torch.ones(n, device="cuda") for n in (1, 2)], dim=1)
        twin = {
            "x": batch["x"].clone(),
            "scale": batch["scale"].clone(),
            "j": ragged.select(batch["j"], [0, 1]),
        }
        assert union(batch, twin)["x"] is batch["x"]
        for name in twin:
            with refused("in `a`|differs between", name, 1):
                union(batch, twin | {name: twin[name] + 1})


def test_dataclasses_fill_each_others_gaps_and_work_out_their_attributes_again():
    @dataclasses.dataclass
    class Step:
        x: Tensor | None = None
        y: Tensor | None = None

        def __post_init__(self):
            self.is_complete = self.x is not None and self.y is not None

    assert union(Step(x=torch.ones(2)), Step(y=torch.ones(2))).is_complete
    rewards = torch.ones(2)
    united = union(
        Experience(prompts=[*"ab"], info={"n": [1, 2]}), Experience(rewards=rewards, info={"m": [3, 4]})
    )
    assert united == Experience(rewards=rewards, prompts=[*"ab"], info={"n": [1, 2], "m": [3, 4]})


def test_tensordicts_keep_their_kinds_of_entry_and_their_promises():
    first = TensorDict({"x": torch.ones(2), "name": NonTensorStack("a", "b")}, [2], device="cpu")
    second = TensorDict({"y": torch.zeros(2), "step": NonTensorData(3, batch_size=[2])}, [2]).lock_()
    assert contents(union(first, second)) == contents(first.clone().update(second))
    with refused("is on meta, but `a` keeps its tensors on cpu", "y", 1):
        union(first, TensorDict({"y": torch.ones(2, device="meta")}, [2]))
    with refused("batch sizes", "", 1):
        union(TensorDict({"x": torch.ones(2, 3)}, [2, 3]), second)


def test_each_track_is_matched_by_its_own_ids():
    fields = {"parts": Tracks(), "*.uid": RowIds()}
    first = {"parts": {"text": {"uid": [*"ab"]}, "image": {"size": [5]}}}
    second = {"parts": {"text": {"uid": [*"ba"], "x": [2, 1]}, "audio": {"rate": [1, 2, 3]}}}
    parts = {"text": {"uid": [*"ab"], "x": [1, 2]}, "image": {"size": [5]}, "audio": {"rate": [1, 2, 3]}}
    assert union(first, second, fields=fields) == {"parts": parts}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: ragged.pack(list(x), dim=1)], ids=["dense", "jagged"]
)
def test_floats_are_compared_by_value_and_not_by_their_bits(dtype, form):
    values = torch.tensor([[torch.nan, 0.0], [1, 2]], dtype=dtype)
    flipped = values.copysign(torch.tensor([[-1], [1]], dtype=dtype))
    assert union({"r": form(values)}, {"r": form(flipped), "x": [1, 2]})["x"] == [1, 2]
    with pytest.raises(ContractError, match="in 1 of 2 rows, first in row 1"):
        union({"r": form(values)}, {"r": form(flipped * 2)})

"""Each fault that has the right shape is refused, by everything that takes a schema."""

import dataclasses
import math
import pickle
import warnings
from typing import Annotated, get_type_hints

import pytest
import torch
from experience import Experience, experience
from launches import triton_launches
from syncs import counted_syncs
from tensordict import TensorDict

from batchpact.contracts import (
    Close,
    ContractError,
    ContractWarning,
    Finite,
    Schema,
    check,
    check_shards,
    checked,
    collate,
    concat,
    describe,
    fuse,
    pad_to_multiple,
    select,
    split,
)
from batchpact.contracts.replay import PrioritizedBuffer

HINTS = get_type_hints(Experience, include_extras=True)
Record = dataclasses.make_dataclass("Record", HINTS.items())


@checked
def train(batch: Experience): ...


@checked
def train_on_any(batch: Annotated[TensorDict, Schema(Experience)]): ...


def with_arguments(
    uid, input_ids, attention_mask, loss_mask, position_ids, log_probs, rollout_log_probs, reward
): ...


with_arguments.__annotations__ = HINTS
with_arguments = checked(with_arguments)


def as_tensordict(batch):
    from tensordict import NonTensorStack

    return TensorDict({**batch, "uid": NonTensorStack(*batch["uid"])}, [len(batch["uid"])])


ENTRIES = {
    "checked": train,
    "arguments": lambda batch: with_arguments(**batch),
    "tensordict": lambda batch: train_on_any(as_tensordict(batch)),
    "check": lambda batch: check(batch, Experience),
    "check a dataclass": lambda batch: check(Record(**batch)),
    "check with fields": lambda batch: check(batch, fields=HINTS),
    "check_shards": lambda batch: check_shards([batch], schema=Experience),
    "describe": lambda batch: describe(batch, schema=Experience),
    "concat": lambda batch: concat([experience("xx"), batch], schema=Experience),
    "split": lambda batch: split(Record(**batch), 2),
    "select": lambda batch: select(batch, [0, 1], schema=Experience),
    "pad": lambda batch: pad_to_multiple(batch, 8, fields=HINTS),
    "fuse": lambda batch: fuse([batch, batch], schema=Experience),
    "collate": lambda b: collate([{k: v[row] for k, v in b.items()} for row in range(4)], schema=Experience),
    "buffer": lambda batch: PrioritizedBuffer(8, schema=Experience).add(batch),
}

# The field, the entries that change, their values, and what the error must say.
FAULTS = [
    ("reward", 2, math.nan, "row 2 is nan, but must be finite"),
    ("input_ids", (2, 5), 50, "row 2, position 5 is 50, but must be from 0 to 49"),
    ("input_ids", (2, 0), -100, "row 2, position 0 is -100,"),
    ("log_probs", (2, 6), 0.25, "row 2, position 6 is 0.25, but must be at most 0"),
    ("log_probs", (2, 0), -math.inf, "row 2, position 0 is -inf, but must be finite"),
    ("attention_mask", (2, 3), 0, "row 2, position 3 is 0, after a 1, but the padding must lie on the left"),
    ("attention_mask", (2, 7), 2, "row 2, position 7 is 2, but a mask holds only 0 and 1"),
    ("loss_mask", 2, 0, "row 2 is all 0"),
    ("loss_mask", (2, 1), 1, "row 2, position 1 is 1, but attention_mask is 0 there"),
    ("position_ids", 2, torch.arange(8), "row 2, position 2 is 2, but must be 0"),
    ("rollout_log_probs", (2, 5), -9.0, "row 2, position 5 is -9.0, but -3."),
]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_fault_is_named_by_its_field_row_position_and_value(entry):
    ENTRIES[entry](experience())
    for field, index, value, words in FAULTS:
        batch = experience()
        batch[field][index] = value
        with pytest.raises(ContractError) as caught:
            ENTRIES[entry](batch)
        error = caught.value
        assert (error.path.removeprefix("batch."), error.row, error.kind) == (field, 2, "value")
        assert words in str(error)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_shard_at_fault_is_named_and_the_row_counts_within_it():
    bad = experience("ccdd")
    bad["reward"][1] = math.inf
    with pytest.raises(ContractError) as caught:
        concat([experience(), bad], schema=Experience)
    assert (caught.value.shard, caught.value.row, caught.value.found) == (1, 1, math.inf)


@pytest.mark.parametrize(("shift", "order"), [(1, "later"), (-1, "earlier")])
def test_log_probs_that_are_one_token_off_are_told_so(shift, order):
    batch = experience()
    batch["rollout_log_probs"] = batch["rollout_log_probs"].roll(shift, 1)
    with pytest.raises(ContractError, match="a shift by one token would mend it") as caught:
        train(batch)
    assert caught.value.row == 0
    assert f"one token {order} than" in caught.value.fix


def test_a_gap_that_no_shift_closes_is_not_put_down_to_one():
    batch = experience()
    batch["rollout_log_probs"] = batch["rollout_log_probs"] - 5
    with pytest.raises(ContractError, match=r"mean gap is 4\.99") as caught:
        train(batch)
    assert "shift" not in str(caught.value)


@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("value", [9.0, math.nan])
def test_one_bad_entry_at_an_end_of_a_flat_row_is_not_put_down_to_a_shift(position, value):
    batch = {"new": torch.zeros(1, 5), "old": torch.zeros(1, 5)}
    batch["new"][0, position] = value
    with pytest.raises(ContractError, match=f"position {position % 5} is {value}") as caught:
        check(batch, fields={"new": Close("old", atol=0.1)})
    assert "shift" not in str(caught.value)


def test_a_warning_about_a_row_does_not_hide_broken_groups():
    batch = experience(list("abab"))
    batch["reward"][0] = math.nan
    with pytest.warns(ContractWarning) as caught:
        check(batch, Experience, mode="warn")
    assert [str(warning.message).partition(":")[0] for warning in caught] == ["reward", "uid"]


def test_positions_that_count_the_padding_are_told_so():
    with pytest.raises(ContractError, match=r"count the padding; use attention_mask\.cumsum"):
        train(experience() | {"position_ids": torch.arange(8).expand(4, 8)})


def test_a_wrong_shape_is_reported_before_the_rules_that_it_upsets():
    for entry in ("checked", "arguments", "concat"):
        with pytest.raises(ContractError, match="axis 1 is 7, but t is 8"):
            ENTRIES[entry](experience() | {"loss_mask": torch.zeros(4, 7, dtype=torch.int64)})


@pytest.mark.parametrize("entry", ["checked", "arguments", "check_shards", "concat", "split"])
def test_a_call_is_one_launch_and_one_wait(entry, monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device, triton_launches() as launches, counted_syncs() as transfers:
        ENTRIES[entry](experience())
    assert launches.count("_judge_rules_kernel") == 1
    assert len(transfers) == 1


def test_rules_stay_out_of_the_autograd_graph():
    batch = experience()
    batch["log_probs"] = batch["log_probs"].requires_grad_() * 1
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        train(batch)
    assert not saved
    assert batch["log_probs"]._version == 0


def test_no_temporary_is_as_large_as_a_field(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    batch = experience([str(row // 2) for row in range(4096)])
    train(batch)
    with torch.profiler.profile(profile_memory=True) as profile:
        train(batch)
    assert max(event.cpu_memory_usage for event in profile.events()) < batch["reward"].nbytes


@pytest.mark.parametrize(
    "checker",
    [
        lambda batch, **mode: check(batch, Experience, **mode),
        lambda batch, **mode: check_shards([batch], schema=Experience, **mode),
    ],
)
def test_the_mode_given_wins_over_the_environment(checker, monkeypatch):
    batch = experience()
    batch["reward"][0], batch["input_ids"][3, 1] = math.nan, 99
    monkeypatch.setenv("BATCHPACT_MODE", "off")
    checker(batch)
    with pytest.raises(ContractError):
        checker(batch, mode="raise")
    monkeypatch.setenv("BATCHPACT_MODE", "raise")
    checker(batch, mode="off")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checker(batch, mode="warn")
    assert [(w.category, str(w.message).partition(":")[0]) for w in caught] == [
        (ContractWarning, "input_ids"),
        (ContractWarning, "reward"),
    ]
    with pytest.raises(ValueError, match="mode is 'loud'"):
        checker(batch, mode="loud")


def test_a_transform_says_that_it_skips_the_rules():
    @checked
    def total(reward: Annotated[torch.Tensor, Finite()]):
        return reward.sum()

    with pytest.warns(ContractWarning, match="value rules are skipped inside a transform"):
        assert torch.vmap(total)(torch.ones(2, 3)).tolist() == [3, 3]
    assert torch.func.grad(total)(torch.ones(2)).tolist() == [1, 1]


def test_torch_compile_says_that_it_skips_the_rules():
    @checked
    def total(reward: Annotated[torch.Tensor, Finite()]):
        return reward.sum()

    compiled = torch.compile(total, backend="eager", fullgraph=True)
    with pytest.warns(ContractWarning, match="value rules are skipped under torch.compile"):
        assert compiled(torch.tensor([math.nan])).isnan()
    with pytest.raises(ContractError, match="must be finite"):
        total(torch.tensor([math.nan]))

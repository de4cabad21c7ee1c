"""What verl's configuration promises: the size of a group, and the vocabulary."""

import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from transformers import PretrainedConfig
from verl import DataProto
from watched import faults, quietly, trainer_modules

from batchpact.contracts import ContractError, ragged, watch


@pytest.fixture(scope="module")
def verl():
    names = "verl.trainer.ppo.ray_trainer", "verl.trainer.ppo.v1.utils", "verl.workers.engine.base"
    also = "verl", "verl.trainer.ppo", "verl.trainer.ppo.core_algos", "verl.utils.tensordict_utils"
    with trainer_modules(*names, also=also) as (older, v1, engines):
        yield types.SimpleNamespace(older=older, v1=v1, engines=engines)


def scored(ids, reward=1.0):
    rewards = torch.arange(2.0 * len(ids)).view(-1, 2) * reward
    tensors = {
        "token_level_rewards": rewards,
        "values": rewards / 2,
        "response_mask": torch.ones(len(ids), 2).long(),
    }
    return DataProto.from_dict(tensors, {"uid": np.array(list(ids), object)})


@pytest.mark.parametrize(
    ("ids", "estimator", "options"),
    [
        ("aabb", "grpo", {"num_repeat": 2}),
        ("abba", "rloo", {"num_repeat": 2}),  # as balancing leaves them
        ("abc", "grpo", {"num_repeat": 1}),
        ("aab", "grpo", {}),
        ("aab", "gae", {"num_repeat": 2, "config": {}}),
    ],
)
def test_healthy_groups_are_silent_and_get_the_same_advantages(verl, ids, estimator, options):
    alone = verl.older.compute_advantage(scored(ids), estimator, **options)
    with watch(mode="raise") as watching:
        watched = verl.older.compute_advantage(scored(ids), estimator, **options)
    assert torch.equal(watched.batch["advantages"], alone.batch["advantages"])
    assert watching.calls["verl.trainer.ppo.ray_trainer:compute_advantage"] == 1


@pytest.mark.parametrize(("ids", "found"), [("abcd", "1"), ("aaaa", "4"), ("aab", "1")])
def test_a_group_of_another_size_than_rollout_n_is_named(verl, ids, found):
    with quietly() as watching:
        verl.older.compute_advantage(scored(ids), adv_estimator="grpo", num_repeat=2)
    assert faults(watching) == [("compute_advantage", "non_tensor_batch.uid")]
    assert [watching.violations[0][key] for key in ("expected", "found")] == ["2", found]
    assert watching.violations[0]["problem"].endswith("must have 2 (rollout.n)")


def test_an_infinite_reward_is_named_once(verl):
    with quietly() as watching:
        verl.older.compute_advantage(scored("aa", reward=1e39), "grpo", num_repeat=2)
    assert {each["argument"] for each in watching.violations} == {"data"}
    assert ("compute_advantage", "batch.token_level_rewards") in faults(watching)


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_v1_may_have_groups_of_any_size_but_each_row_is_in_that_of_its_key(verl, estimator):
    # A failed session, a session with two outputs, a prompt with its own n, and padding.
    keys = ["a_1_0", "b_x_0_0", "b_x_0_1", "b_x_1_0", "c_0_0", "c_1_0", "c_2_0", "pad0_0_0"]
    ids = [key.rsplit("_", 2)[0] for key in keys]
    options = {"batch_keys": keys, "adv_estimator": estimator, "num_repeat": 2}
    with quietly() as watching:
        verl.v1.compute_advantage_for_multi_trajectories(scored(ids), **options)
        assert not watching.violations
        verl.v1.compute_advantage_for_multi_trajectories(scored(ids[::-1]), **options)
    assert faults(watching) == [("compute_advantage_for_multi_trajectories", "non_tensor_batch.uid")]


def engine(verl, tokenizer=None):
    class Engine(verl.engines.BaseEngine):
        model_config = types.SimpleNamespace(hf_config=PretrainedConfig(vocab_size=10), tokenizer=tokenizer)

        def forward_backward_batch(self, data, loss_function, forward_only):
            return "ran"

    return Engine()


def tokens(last):
    return TensorDict({"input_ids": ragged.pack([torch.tensor([0, 1]), torch.tensor([last])], dim=1)}, [2])


@pytest.mark.parametrize(("tokenizer", "size"), [(None, 10), (range(8), 10), (range(12), 12)])
def test_tokens_are_held_to_the_larger_vocabulary_of_model_and_tokenizer(verl, tokenizer, size):
    model = engine(verl, tokenizer)
    with watch(mode="raise") as watching:
        assert model.infer_batch(tokens(size - 1)) == "ran"
        for method in (model.infer_batch, model.train_batch):
            with pytest.raises(ContractError):
                method(tokens(size), None)
    assert faults(watching) == [(f"BaseEngine.{name}_batch", "input_ids") for name in ("infer", "train")]

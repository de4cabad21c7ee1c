import ast
import importlib.metadata
import types
from unittest import mock

import pytest
import torch
from openrlhf.trainer.ppo_utils import experience as theirs
from openrlhf.trainer.ppo_utils.experience import Experience
from watched import faults, quietly, trainer_modules

from batchpact.contracts import watch
from batchpact.contracts.trainers.openrlhf import CHECKS

PAD = 99
ARGS = types.SimpleNamespace(
    actor=types.SimpleNamespace(num_nodes=1, num_gpus_per_node=2),
    ds=types.SimpleNamespace(ring_attn_size=1, tensor_parallel_size=1),
)


def response(row, **fields):
    length, reward = 3 + row, torch.tensor([row / 2 if row % 2 else row])
    per_action = {name: -torch.rand(1, length - 1) for name in ("action_log_probs", "advantages")}
    defaults = {
        "sequences": torch.arange(length)[None] + 10 * row,
        "attention_mask": torch.ones(1, length, dtype=torch.int64),
        "action_mask": (torch.arange(length - 1) % 2)[None],
        "rewards": reward,
        "total_length": torch.tensor([float(length)]),
        "prompts": [f"prompt {row}"],
        "index": [row],
        "info": {"reward": reward},
    }
    return Experience(**defaults | per_action | fields)


def joined(*responses):
    return Experience.concat_experiences(list(responses), PAD)


def items(*responses):
    return [item for each in responses for item in theirs.split_experience_batch(each)]


def test_the_path_to_the_trainer_is_silent_with_integer_rewards_among_floats():
    with watch(mode="raise") as watching:
        batches = theirs.balance_experiences(
            [joined(*map(response, rows)) for rows in ((0, 1, 2), (4, 6))], ARGS
        )
        batch = theirs.make_experience_batch(theirs.remove_padding_in_sequences(items(*batches)))
    assert sorted(batch.prompts) == [f"prompt {row}" for row in (0, 1, 2, 4, 6)]
    assert all(count for name, count in watching.calls.items() if "ppo_utils.experience:" in name)


@pytest.mark.parametrize(
    ("action", "function", "path"),
    [
        (lambda: joined(response(0, rewards=None), response(1)), "Experience.concat_experiences", "rewards"),
        (lambda: joined(response(0), response(1, info={})), "Experience.concat_experiences", "info.reward"),
        (
            lambda: joined(response(0, rewards=torch.tensor([torch.nan]))),
            "Experience.concat_experiences",
            "rewards",
        ),
        (lambda: items(response(0, prompts=["a", "b"])), "split_experience_batch", "prompts"),
        (lambda: items(response(0, advantages=torch.ones(1, 3))), "split_experience_batch", "advantages"),
        (
            lambda: items(response(0, action_log_probs=torch.ones(1, 2))),
            "split_experience_batch",
            "action_log_probs",
        ),
        (
            lambda: items(response(0, attention_mask=torch.tensor([[0, 1, 1]]))),
            "split_experience_batch",
            "attention_mask",
        ),
        (
            lambda: theirs.make_experience_batch(items(response(1, advantages=None), response(3))),
            "make_experience_batch",
            "advantages",
        ),
    ],
)
def test_what_openrlhf_lets_through_is_named_once(action, function, path):
    with quietly() as watching:
        action()
    assert faults(watching) == [(function, path)]


def test_balancing_that_loses_a_row_is_caught(monkeypatch):
    make = theirs.make_experience_batch
    monkeypatch.setattr(theirs, "make_experience_batch", lambda items: make(items[:1]))
    with quietly() as watching:
        theirs.balance_experiences([joined(*map(response, range(4)))], ARGS)
    assert faults(watching) == [("balance_experiences", "")]
    assert "has lost" in watching.violations[0]["problem"]


@pytest.mark.parametrize(
    ("prompts", "order", "path"),
    [
        ("aabb", [0, 1, 2, 3], None),
        ("abab", [0, 3, 1, 2], None),  # as dynamic batching leaves them
        ("aaaa", [0, 1, 2, 3], None),
        ("abab", [0, 1, 2, 3], "prompts"),
        ("aabb", [0, 1, 0, 1], "index"),
    ],
)
def test_each_group_of_n_samples_per_prompt_has_one_prompt(prompts, order, path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)  # it takes seconds to import
    strategy = mock.Mock()
    strategy.args.rollout.n_samples_per_prompt = 2
    strategy.args.algo.advantage = types.SimpleNamespace(estimator="group_norm", gamma=1.0)
    strategy.args.reward = types.SimpleNamespace(clip_range=None)
    rows = [
        response(row, prompts=[prompts[row]], index=[order[row]], kl=torch.zeros(1, 2 + row))
        for row in range(4)
    ]
    names = "openrlhf.models.utils", "openrlhf.trainer.ppo_utils.experience_maker"
    with trainer_modules(*names) as (_, module), quietly() as watching:
        maker = module.RemoteExperienceMaker(*[None] * 4, types.SimpleNamespace(value=0.0), strategy, None)
        scored = maker.compute_advantages_and_returns([joined(*rows[:2]), joined(*rows[2:])])
    assert scored[1].advantages.shape == (2, 5)
    assert faults(watching) == [("RemoteExperienceMaker.compute_advantages_and_returns", path)] * bool(path)


def test_the_training_step_takes_an_experience_first():
    """Its module needs DeepSpeed and vLLM, so here it is only read."""
    module, _, name = next(name for name in CHECKS if "training_step" in name).partition(":")
    source = (
        importlib.metadata.distribution("openrlhf").locate_file(module.replace(".", "/") + ".py").read_text()
    )
    node = ast.parse(source)
    for step in name.split("."):
        (node,) = [child for child in node.body if getattr(child, "name", None) == step]
    assert ast.unparse(node.args.args[1].annotation) == "Experience"

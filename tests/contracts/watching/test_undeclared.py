"""What is checked of a function that no profile knows."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from watched import faults, line_of, quietly

from batchpact.contracts import ContractError, ragged, watch

STEP = "def step(batch, result=None): return result"


def batch(rows=4, width=3, **changes):
    fields = {"ids": torch.ones(rows, width).long(), "reward": torch.zeros(rows), "text": ["a"] * rows}
    return {key: value for key, value in (fields | {"step": 1} | changes).items() if value is not ...}


def corrupt():
    tensor = torch.nested.as_nested_tensor([torch.ones(4, 5)] * 3, layout=torch.jagged)
    tensor._ragged_idx = 2
    return tensor


@dataclasses.dataclass
class Rollout:
    ids: torch.Tensor
    reward: torch.Tensor


FAULTS = {
    "short tensor": (batch(reward=torch.zeros(3)), "reward", "has 3 rows"),
    "short list": (batch(text=["a"]), "text", "has 1 row"),
    "vanished key": (batch(reward=...), "reward", "is absent, but was present"),
    "None": (batch(reward=None), "reward", "is absent, but was present"),
    "new key": (batch(value=torch.zeros(4)), "value", "is present, but was absent"),
    "dtype": (batch(reward=torch.zeros(4).half()), "reward", "is float16, but was float32"),
    "rank": (batch(reward=torch.zeros(4, 1)), "reward", "is of rank 2, but was of rank 1"),
    "list for a tensor": (batch(reward=[0.0] * 4), "reward", "is no array, but was an array"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("place", ["batch", "return"])
def test_a_fault_is_named_with_its_calls(module, name, place):
    trainer = module("def step(batch, make=lambda: None): return make()")
    spoiled, path, problem = FAULTS[name]
    with quietly(trainer.step) as watching:
        for each in (batch(), batch(8, 5), spoiled, batch(), spoiled):
            trainer.step(each) if place == "batch" else trainer.step(None, each.copy)
    (found,) = [each for each in watching.violations if each["argument"] == place]
    assert (found["path"], found["count"], found["first_call"], found["last_call"]) == (path, 2, 3, 5)
    assert problem in found["problem"]


@pytest.mark.parametrize(
    ("argument", "path"),
    [
        (corrupt, "batch"),
        (lambda: {"position_ids": corrupt()}, "position_ids"),
        (lambda: TensorDict({"position_ids": corrupt()}, [3]), "position_ids"),
        (lambda: [{"position_ids": corrupt()}], "position_ids"),
        (lambda: Rollout(torch.ones(4, 2), torch.ones(3)), "reward"),
        (lambda: {"inner": batch(reward=torch.ones(3)), "done": torch.ones(4)}, "inner.reward"),
        (lambda: batch(reward=torch.ones(3), pixel_values=torch.ones(9, 2)), "reward"),
        (lambda: batch(position_ids=torch.ones(3, 5, 3)), "position_ids"),
        (lambda: batch(text=["a"], shape=(4, 3), sampling={"stop": ["a"]}), "text"),
        (lambda: (1.0, batch(reward=torch.ones(3))), "reward"),
        (lambda: [batch(), batch(reward=torch.ones(3))], "reward"),
        (lambda: [batch(), batch(reward=...)], "reward"),
    ],
)
def test_faults_are_found_in_any_container_at_the_first_call(module, argument, path):
    trainer = module(STEP)
    with quietly(trainer.step) as watching:
        trainer.step(argument())
    assert faults(watching) == [("step", path)]


def test_a_batch_of_lists_is_held_to_its_row_count(module):
    trainer = module(STEP)
    with quietly(trainer.step) as watching:
        trainer.step({"prompt": ["a", "b"], "answer": ["c", "d"], "reward": [1, 0]})
        trainer.step({"prompt": ["a", "b"], "answer": ["c", "d"], "reward": [1]})
    assert faults(watching) == [("step", "reward")]


HEALTHY = {
    "sizes vary": lambda n: batch(n, n + 2),
    "no rows": lambda n: batch(n % 2),
    "jagged": lambda n: {"ids": ragged.pack([torch.ones(2, n + row) for row in range(n)], dim=2)},
    "strings of any width": lambda n: {"uid": np.array(["a" * n] * 2), "reward": np.zeros(2)},
    "metrics come and go": lambda n: batch(metrics={f"loss{n}": 1.0}),
    "settings": lambda n: {"stop": ["a"] * n, "betas": [0.9] * (n + 1), f"option{n}": 1},
    "scalars": lambda n: {f"loss{n}": torch.tensor(1.0)},
    "single rows": lambda n: [{"prompt": torch.ones(n + row), "answer": torch.ones(3)} for row in range(4)],
    "shards of any size": lambda n: [batch(row + 1, n) for row in range(n)],
    "None at times": lambda n: batch() if n % 2 else None,
    "weights": lambda n: torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)).state_dict(),
    "pixels by patch": lambda n: batch(pixel_values=torch.ones(9 * n, 2), image_grid_thw=torch.ones(n, 3)),
    "offsets": lambda n: batch(n, cu_seqlens=torch.arange(n + 1)),
    "positions by component": lambda n: batch(n, position_ids=torch.ones(3, n, 3)),
    "nested pixels": lambda n: batch(images={"pixel_values": torch.ones(9, 2), "kind": torch.ones(4)}),
    "settings in a batch": lambda n: batch(n, sampling={"stop": ["a", "b"], "betas": (0.9, 0.99)}),
    "a shape and a cache": lambda n: batch(n, shape=(n, 3), cache=((torch.ones(n, 2),) * 2,) * 3),
    "a model": lambda n: torch.nn.Linear(n, 2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_calls_are_silent(module, name, tmp_path):
    trainer = module(STEP)
    with quietly(trainer.step, mode="raise", out=tmp_path / "out") as watching:
        for size in range(1, 6):
            trainer.step(HEALTHY[name](size), HEALTHY[name](size))
    assert watching.calls["trainer:step"] == 5


def test_a_fault_that_is_only_handed_on_is_reported_once(module):
    trainer = module("def step(batch, change): return change(batch)")
    with quietly(trainer.step) as watching:
        for change in (dict, lambda _: batch(text=["a"])):
            trainer.step(batch(reward=torch.zeros(3)), change)
    found = [(each["argument"], each["path"], each["count"]) for each in watching.violations]
    assert found == [("batch", "reward", 2), ("return", "text", 1)]


def test_raise_mode_stops_before_the_function_runs(module):
    trainer = module("ran = []\ndef step(batch): ran.append(1)")
    with watch(trainer.step, mode="raise") as watching, pytest.raises(ContractError, match=r"trainer:step"):
        trainer.step(batch(reward=torch.zeros(1)))
    assert (trainer.ran, faults(watching)) == ([], [("step", "reward")])


def test_the_origin_is_the_line_that_made_a_result_or_passed_an_argument(module, tmp_path):
    trainer = module("""
        import torch

        def make():
            batch = {"ids": torch.ones(4, 2), "mask": torch.ones(4, 2)}
            batch["reward"] = torch.ones(3)
            batch["done"] = torch.ones(4)
            return batch

        def step(batch): ...

        def main():
            step(make())
    """)
    with quietly(trainer.make, trainer.step) as watching:
        trainer.main()
    expected = [line_of(tmp_path / "trainer.py", text) for text in ('["reward"] =', "step(make())")]
    assert [each["origin"] for each in watching.violations] == expected


def test_nothing_is_drawn_consumed_or_changed(module, tmp_path):
    trainer = module("def step(batch, items): return list(items)")
    given = batch(reward=torch.rand(3, requires_grad=True), old_log_probs=-torch.rand(4, 3))
    versions = [value._version for value in given.values() if torch.is_tensor(value)]

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with quietly(trainer.step, out=tmp_path / "out", save=True):
        assert trainer.step(given, iter([1, 2])) == trainer.step(batch(), iter([1, 2])) == [1, 2]
    assert states() == before
    assert [value._version for value in given.values() if torch.is_tensor(value)] == versions


def test_self_is_checked_only_if_it_is_a_batch(module):
    trainer = module("""
        import dataclasses

        @dataclasses.dataclass
        class Trainer:
            values: object
            history: list
            def step(self): ...

        class Batch(Trainer):
            def __len__(self): return len(self.values)
    """)
    with quietly(trainer.Trainer.step) as watching:
        trainer.Trainer(torch.ones(2), [1]).step()
        assert not watching.violations
        trainer.Batch(torch.ones(2), [1]).step()
    assert [each["argument"] for each in watching.violations] == ["self"]

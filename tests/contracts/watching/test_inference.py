"""`infer` says only what the batches have shown: learn from half a run, and the other half passes."""

import random
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from watched import command, quietly

from batchpact.contracts import ContractError, check, infer, ragged
from batchpact.contracts.watching import call


def grpo_batch(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    groups, width = draw.randint(1, 4), draw.randint(4, 12)
    lengths = torch.randint(1, width + 1, (2 * groups,), generator=generator)
    mask = (torch.arange(width) < lengths[:, None]).long()
    batch = {
        "uid": [f"prompt {seed}.{row // 2}" for row in range(2 * groups)],
        "input_ids": torch.randint(50, mask.shape, generator=generator),
        "attention_mask": mask,
        "position_ids": mask.cumsum(1) - 1,
        "log_probs": -torch.rand(mask.shape, generator=generator),
        "mrope": ragged.pack([torch.zeros(3, n).long() for n in lengths], dim=2),
        "entropy": ragged.pack([torch.ones(n) for n in lengths], dim=1),
        "reward": torch.randn(2 * groups, generator=generator),
        "step": seed,
    }
    return batch | ({"score": np.zeros(2 * groups)} if seed % 2 else {})


def defined(source, name="Batch"):
    module = sys.modules["inferred"] = types.ModuleType("inferred")
    exec(source, vars(module))
    return getattr(module, name)


@pytest.fixture(autouse=True)
def forget_the_module():
    yield
    sys.modules.pop("inferred", None)


def test_the_contract_reads_as_if_written_by_hand():
    assert infer(map(grpo_batch, range(8)), name="Rollout").partition("\n\n\n")[2] == (
        """class Rollout(TypedDict):
    uid: Annotated[list[str], Groups(2)]
    input_ids: Annotated[Int64[Tensor, "b t"], Within(low=0)]
    attention_mask: Annotated[Int64[Tensor, "b t"], Mask("right")]
    position_ids: Annotated[Int64[Tensor, "b t"], Positions("attention_mask")]
    log_probs: Annotated[Float32[Tensor, "b t"], Finite(), Within(high=0)]
    mrope: Annotated[Int64[Tensor, "b 3 s"], Ragged(2)]
    entropy: Annotated[Float32[Tensor, "b s"], Ragged(1), Finite()]
    reward: Annotated[Float32[Tensor, " b"], Finite()]
    step: int
    score: NotRequired[Annotated[Float64[ndarray, " b"], Finite()]]
"""
    )


@pytest.mark.parametrize("start", range(0, 120, 12))
def test_the_second_half_passes_what_the_first_half_taught(start):
    schema = defined(infer(map(grpo_batch, range(start, start + 6))))
    for seed in range(start + 6, start + 12):
        check(grpo_batch(seed), schema)


@pytest.mark.parametrize(
    ("key", "spoil"),
    [
        ("reward", lambda reward: reward.double()),
        ("reward", lambda reward: reward / 0),
        ("log_probs", lambda log_probs: log_probs[:, 1:]),
        ("log_probs", lambda log_probs: -log_probs),
        ("attention_mask", lambda mask: mask.flip(1)),
        ("uid", lambda ids: [*ids[1:], "other"]),
        ("mrope", lambda rows: ragged.pack([row[1:] for row in rows.unbind()], dim=2)),
        ("step", lambda step: None),
    ],
)
def test_the_contract_refuses_what_no_batch_did(key, spoil):
    schema, batch = defined(infer(map(grpo_batch, range(8)))), grpo_batch(9)
    with pytest.raises(ContractError):
        check(batch | {key: spoil(batch[key])}, schema)


def shapes(batches):
    return re.findall(r'Tensor, "(.*?)"', infer(batches))


def test_sizes_that_never_varied_are_neither_fixed_nor_tied():
    batches = [{"prompt": torch.ones(4, 8).long(), "answer": torch.ones(4, 8).long()}] * 5
    assert shapes(batches) == ["b _", "b _"]


def test_a_width_of_tokens_is_not_fixed_just_because_the_rows_varied():
    batches = [
        {"ids": torch.ones(n, 8).long(), "logp": torch.ones(n, 8), "obs": torch.ones(n, 5)} for n in (2, 3, 4)
    ]
    assert shapes(batches) == ["b _", "b _", "b 5"]


def test_sizes_that_once_differed_are_not_tied():
    widths = [(3, 3), (4, 4), (5, 6), (7, 7)]
    assert shapes([{"a": torch.ones(2, a), "b": torch.ones(2, b)} for a, b in widths]) == ["b _", "b _"]


def test_a_rule_that_one_batch_broke_is_dropped():
    batches = [{"reward": torch.tensor([0.0, value])} for value in (1.0, torch.nan, 2.0)]
    assert "Finite" in infer(batches[::2])
    assert "Finite" not in infer(batches)


ODD = {
    "keys that are no names": lambda n: {
        "a.b": torch.ones(n),
        "class": torch.ones(n),
        '"\n\\*': torch.ones(n),
        "__x": 1,
    },
    "keys that are our names": lambda n: {
        "Tensor": torch.ones(n),
        "list": [1] * n,
        "int": 1,
        "other": [2] * n,
    },
    "nested": lambda n: {"x": torch.ones(n), "inner": {"y": torch.ones(n, 2), "deep": {"z": np.ones(n)}}},
    "TensorDict": lambda n: TensorDict({"x": torch.ones(n, n + 1), "inner": {"y": torch.ones(n)}}, [n]),
    "None at times": lambda n: {"x": torch.ones(n), "y": torch.ones(n) if n % 2 else None, "z": None},
    "dtypes vary": lambda n: {"x": torch.ones(n, dtype=[torch.half, torch.float][n % 2])},
    "ranks vary": lambda n: {"x": torch.ones(n), "y": torch.ones([n] + [2] * (n % 2))},
    "dense or jagged": lambda n: {
        "x": torch.ones(n, 2) if n % 2 else ragged.pack([torch.ones(2)] * n, dim=1)
    },
    "shared": lambda n: {"x": torch.ones(n), "y": torch.ones(n), "sigmas": torch.ones(9), "stop": [1] * 9},
    "rows on axis 1": lambda n: {"x": torch.ones(n), "y": torch.ones(n), "positions": torch.ones(9, n, 8)},
    "scalars": lambda n: {"x": torch.ones(n), "count": torch.tensor(n), "rate": n / 2 if n % 2 else n},
    "objects": lambda n: {
        "x": np.array([{}] * n),
        "text": np.array(["a" * n] * n),
        "cells": [{}] * n,
        "o": object(),
    },
    "no rows at times": lambda n: {"x": torch.ones(n % 3, 2), "uid": ["a"] * (n % 3)},
    "metrics": lambda n: {"x": torch.ones(n), "metrics": {f"loss{n}": 1.0}},
}


def test_odd_batches_pass_their_contract_and_it_passes_ruff(tmp_path):
    for number, (name, make) in enumerate(ODD.items()):
        source = infer(map(make, range(1, 5)))
        (tmp_path / f"contract{number}.py").write_text(source)
        for size in range(1, 7):
            try:
                check(make(size), defined(source))
            except ContractError as error:
                pytest.fail(f"{name}: {error}\n{source}")
    for words in (["check", "--select=E,F,I,UP,B,RUF", "--target-version=py311"], ["format", "--diff"]):
        subprocess.run(
            [sys.executable, "-m", "ruff", *words, "--isolated", "--no-cache", tmp_path], check=True
        )


def test_the_class_may_have_a_name_that_it_imports():
    check(grpo_batch(0), defined(infer(map(grpo_batch, range(4)), name="Tensor"), "Tensor"))


@pytest.mark.parametrize(
    ("batches", "name", "message"),
    [
        ([], "Batch", "no batches"),
        ({"x": [1]}, "Batch", "several"),
        ([1], "Batch", "kind of batch"),
        ([{}], "a b", "identifier"),
    ],
)
def test_bad_input_is_refused(batches, name, message):
    with pytest.raises(ValueError, match=message):
        infer(batches, name=name)


def test_the_command_pools_processes_and_leaves_out_faulty_calls(module, tmp_path):
    trainer = module("def train_step(batch): ...")
    for seeds in (range(4), range(4, 8)):
        with quietly(trainer.train_step, out=tmp_path / "out"):
            for seed in seeds:
                trainer.train_step(grpo_batch(seed))
            trainer.train_step(grpo_batch(0) | {"reward": torch.ones(99)})
    assert command("infer", tmp_path / "out") == (
        0,
        infer(map(grpo_batch, range(8)), name="TrainStepBatch"),
        "",
    )


def test_equal_batches_share_one_class(module, tmp_path):
    trainer = module("def step(batch): return batch")
    with quietly(trainer.step, out=tmp_path / "out"):
        trainer.step({"x": torch.ones(2), "inner": {"y": torch.ones(2)}})
    source = command("infer", tmp_path / "out")[1]
    assert re.findall(r"class (\w+)", source) == ["StepBatchInner", "StepBatch"]
    assert source.endswith("\n\n\nStepResult = StepBatch\n")


def test_a_function_called_too_often_keeps_its_shapes_but_claims_no_rule(module, tmp_path, monkeypatch):
    monkeypatch.setattr(call, "FREE_CALLS", 4)
    trainer, batches = module("def step(batch): ..."), list(map(grpo_batch, range(8)))
    with quietly(trainer.step, out=tmp_path / "out"):
        for batch in batches:
            trainer.step(batch)
    _, source, note = command("infer", tmp_path / "out")
    assert 'log_probs: Float32[Tensor, "b t"]' in source
    assert note == "note: trainer:step was called too often to learn value rules from\n"

"""The commands on verl, TRL and UniRL as they are published."""

import csv
import functools
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from linted_projects import Project

from batchpact.codemods.rules import RULES

LABELS = Path(__file__).parents[2] / "benchmarks" / "rule_labels.csv"
# The folders with findings. benchmarks/rule_precision.py checks the rest.
FOLDERS = {
    "verl": [
        *("protocol.py", "utils", "experimental/agent_loop", "experimental/reward_loop"),
        *("workers/reward_manager", "workers/utils"),
    ],
    "trl": ["experimental/gold", "trainer/dpo_trainer.py"],
    "unirl": [
        *("models/qwen3_5", "models/qwen3_omni", "rollout/engine/fastvideo"),
        *("rollout/engine/sglang/adapters", "rollout/engine/vllm_omni"),
    ],
}

pytestmark = pytest.mark.xdist_group("linted-trainers")

EQUAL_LENGTH_BATCH = """
import ast, json, pathlib, sys, types, typing
import torch
from tensordict import TensorDict

def unpad_input(states, mask):  # verl takes this from flash-attn, which needs a GPU
    indices = mask.flatten().nonzero().flatten()
    return states.flatten(0, 1)[indices], indices, torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))

def rows_of(folder):
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]
    # Bare packages, since verl's own import most of transformers and Ray.
    for package in ("verl", "verl.utils", "verl.workers", "verl.workers.utils"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = ["/".join([folder, *package.split(".")[1:]])]
    from verl.utils import tensordict_utils
    from verl.workers.utils import padding

    padding.unpad_input = unpad_input
    mask = torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1]])
    positions = torch.arange(3 * 4 * 6).view(3, 4, 6)
    fields = dict(input_ids=positions[:, 0], attention_mask=mask, response_mask=mask, position_ids=positions)
    batch = padding.left_right_2_no_padding(TensorDict(fields, [3]))
    tensordict_utils.maybe_fix_3d_position_ids(batch.lock_())
    try:
        picked = tensordict_utils.index_select_tensor_dict(batch, [2, 1])["position_ids"].unbind()
    except RuntimeError:
        return "raises"
    return [row.tolist() for row in picked] == [positions[i][:, mask[i].bool()].tolist() for i in (2, 1)]

print(json.dumps(list(map(rows_of, sys.argv[1:3]))))
"""


TEXT_AND_IMAGE_SHARDS = """
def bare(folder, package):  # the packages' own `__init__` import every model
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = ["/".join([folder, *package.split(".")[1:]])]

def merged_by(folder):
    for name in [name for name in sys.modules if name.partition(".")[0] == "unirl"]:
        del sys.modules[name]
    for package in ("", ".types", ".models", ".models.qwen3_omni", ".distributed", ".distributed.tensor"):
        bare(folder, "unirl" + package)
    from unirl.models.qwen3_omni.conditions import Qwen3OmniARConditions, TextTokenCondition

    # The adapter's module needs vLLM, so its one method is compiled alone.
    tree = ast.parse(pathlib.Path(folder, "rollout/engine/vllm_omni/adapters/qwen3_omni.py").read_bytes())
    (method,) = (node for node in ast.walk(tree) if getattr(node, "name", "") == "build_conditions")
    names = {**vars(typing), **locals(), "torch": torch, "require": lambda *_: None, "ARSamplingParams": None}
    exec("from __future__ import annotations\\n" + ast.unparse(method), names)

    def shard(*rows):
        tokens = {"input_ids": torch.ones(1, 2), "attention_mask": torch.ones(1, 2)}
        Object = types.SimpleNamespace
        inputs = Object(_last_encodings=[tokens | row for row in rows], _tokenizer=Object(pad_token_id=0))
        sample = Object(frontier_gen_part=lambda _: Object(sample_ids=rows))
        made = names["build_conditions"](Object(_input_adapter=inputs), sample, [])
        return Qwen3OmniARConditions.from_dict(made)

    images = [{"pixel_values": torch.tensor([n]), "image_grid_thw": torch.ones(1, 3)} for n in (1, 2)]
    for shards in ([shard(*images), shard(images[0], {})], [shard({}, {}), shard(*images)]):
        try:
            pixels = Qwen3OmniARConditions.concat(shards).pixel_values
            yield [row if row is None else row.item() for row in pixels]
        except ValueError:
            yield "raises"

print(json.dumps([list(merged_by(folder)) for folder in sys.argv[3:]]))
"""


def installed(name):
    return Path(importlib.util.find_spec(name).origin).parent


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """For a trainer: a copy with the fixes made in what these tests run, and the findings before them."""

    @functools.cache
    def of(name):
        project = Project(tmp_path_factory.mktemp(name), "")
        shutil.copytree(installed(name), project.root / name, ignore=shutil.ignore_patterns("__pycache__"))
        paths = [f"{name}/{each}" for each in FOLDERS[name]]
        findings = json.loads(project.run("check", "--extend-select", "BP2", "--format", "json", *paths)[1])
        if files := {each["path"] for each in findings if each["fix"] and "/models/" not in each["path"]}:
            assert project.run("fix", "--unsafe-fixes", *files)[0] < 2
        return project.root / name, {(each["path"], each["line"], each["code"]) for each in findings}

    return of


@pytest.fixture(scope="module")
def results(fixed):
    """For verl and for UniRL, what a script gives before the fixes and after. One process imports torch."""
    folders = [folder for name in ("verl", "unirl") for folder in (installed(name), fixed(name)[0])]
    command = [sys.executable, "-c", EQUAL_LENGTH_BATCH + TEXT_AND_IMAGE_SHARDS, *folders]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return dict(zip(("verl", "unirl"), map(json.loads, result.stdout.splitlines()[-2:]), strict=True))


@pytest.mark.parametrize("name", ["verl", "trl", "unirl"])
def test_the_findings_are_those_that_were_labelled(fixed, name):
    with LABELS.open(newline="") as file:
        labels = [row for row in csv.DictReader(file) if row["path"].startswith(f"{name}/")]
    labelled = {(row["path"], int(row["line"]), row["code"]): row["label"] for row in labels}
    found = {each for each in fixed(name)[1] if each[2] != "BP203" or each in labelled}
    assert found == labelled.keys() != set()
    assert all(RULES[code].default for (*_, code), label in labelled.items() if label == "worth")


def test_an_equal_length_batch_keeps_its_rows_in_a_fixed_verl(results):
    assert results["verl"] == ["raises", True]


def test_a_second_run_changes_nothing(fixed):
    project = Project(fixed("verl")[0].parent, "")
    assert "Made 0 fixes" in project.run("fix", "--unsafe-fixes", "verl/workers/utils/padding.py")[2]


def test_no_fix_gives_verls_trainer_a_none_for_a_tensor(fixed):
    agent_loop = "experimental/agent_loop/agent_loop.py"
    assert (fixed("verl")[0] / agent_loop).read_bytes() == (installed("verl") / agent_loop).read_bytes()


def test_a_fixed_unirl_merges_a_shard_of_text_row_for_row_and_healthy_shards_as_before(results):
    before, after = results["unirl"]
    assert before[0] == after[0] == [1, 2, 1, None]
    assert before[1] != after[1] == [None, None, 1, 2]

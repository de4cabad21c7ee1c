"""The commands on verl as it is published."""

import csv
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from linted_projects import Project

VERL = Path(importlib.util.find_spec("verl").origin).parent
LABELS = Path(__file__).parents[2] / "benchmarks" / "rule_labels.csv"

EQUAL_LENGTH_BATCH = """
import sys, types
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

print(*map(rows_of, sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """A project that holds verl's source, and the findings before anything is fixed."""
    project = Project(tmp_path_factory.mktemp("trainer"), "")
    shutil.copytree(VERL, project.root / "verl", ignore=shutil.ignore_patterns("__pycache__"))
    status, report, _ = project.run("check", "--format", "json")
    assert status == 1
    return project, {(each["path"], each["line"], each["code"]) for each in json.loads(report)}


def test_the_known_faults_are_found(copy):
    assert copy[1] >= {
        ("verl/utils/tensordict_utils.py", 181, "BP101"),
        ("verl/utils/tensordict_utils.py", 915, "BP101"),
        ("verl/workers/utils/padding.py", 67, "BP102"),
        ("verl/protocol.py", 287, "BP102"),
        ("verl/utils/seqlen_balancing.py", 583, "BP102"),
    }


def test_the_findings_are_those_that_were_labelled(copy):
    with LABELS.open(newline="") as file:
        labels = [row for row in csv.DictReader(file) if row["path"].startswith("verl/")]
    assert copy[1] == {(row["path"], int(row["line"]), row["code"]) for row in labels}


def test_an_equal_length_batch_keeps_its_rows_in_a_fixed_copy(copy):
    project, _ = copy
    files = ["verl/utils/tensordict_utils.py", "verl/workers/utils/padding.py"]
    assert "Made 4 fixes in 2 files" in project.run("fix", "--unsafe-fixes", *files)[2]
    assert "Made 0 fixes" in project.run("fix", "--unsafe-fixes", *files)[2]
    command = [sys.executable, "-c", EQUAL_LENGTH_BATCH, VERL, project.root / "verl"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["raises", "True"], result.stderr

"""One run of the example, on the real model: two healthy steps, then every fault."""

import re
import runpy
import subprocess
import sys

import pytest
from overlays import REPO

pytestmark = pytest.mark.xdist_group("grpo")

EXAMPLE = REPO / "examples/grpo_two_ranks.py"
# For each fault: the call that stops it, and how its error begins.
STOPS = {
    "dropped-field": ("concat", "finished: absent in shard 0"),
    "guessed-axis": ("concat", "position_ids: ragged at axis 1, not at axis 2"),
    "stale-policy": ("gather", "policy_version: 2 != 1 (shared, but ranks 0 and 1 differ)"),
    "repeated-id": ("gather", "ids[0]: on rank 1, row id"),
    "doubled-rows": ("scatter", "advantages: on rank 0, has 48 rows, but the batch has 24"),
    "dtype": ("agree", "advantages: dtype is bfloat16 in rank 1, but float32 in rank 0"),
    "micro-batches": ("agree", "micro_batches: is 3 on rank 1, but 2 on rank 0"),
    "nan-reward": ("gather", "reward: on rank 1, row 5 is nan, but must be finite"),
    "mixed-groups": ("gather", "prompts: on rank 1, row 15 has the id 'Thank you very', but is apart"),
    "repeated-chunk": ("check_moved", "`after` repeats rows 0, 1, 2, 3, 4, 5 of `before`"),
    "rolled-tokens": ("grpo_loss", "log_probs: row "),
    "shifted-tokens": ("grpo_loss", "old_log_probs: "),
}


@pytest.fixture(scope="module")
def sections():
    command = [sys.executable, EXAMPLE, "--steps", "2", "--fault", "all"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout
    healthy, *faults = output.split("\n--fault ")
    return {"healthy": healthy} | {fault.partition(":")[0]: fault for fault in faults}


def test_healthy_steps_train_on_rows_that_kept_their_own_data(sections):
    pattern = r"step \d: (\d+) rows, answers of (\d+) to (\d+) tokens, .* norm (\S+), drift (\S+)"
    steps = re.findall(pattern, sections["healthy"])
    assert len(steps) == 2
    for rows, shortest, longest, norm, drift in steps:
        assert int(rows) == 24
        assert int(shortest) < int(longest)
        assert 0 < float(norm) < 100
        assert float(drift) < 1e-2


@pytest.mark.parametrize("fault", STOPS)
def test_each_fault_is_stopped_on_both_ranks(sections, fault):
    call, error = STOPS[fault]
    stops = re.findall(r"^(both ranks|rank \d) stopped at `(.*)`\n(.*)", sections[fault], re.MULTILINE)
    who = [name for name, _, _ in stops]
    # Only a check that is local to a rank may word its error differently on each.
    assert who == ["both ranks"] or (call == "grpo_loss" and who == ["rank 0", "rank 1"])
    for _, line, message in stops:
        assert f"{call}(" in line
        assert message.startswith(error)


def test_no_fault_is_left_untested():
    assert list(runpy.run_path(str(EXAMPLE))["FAULTS"]) == list(STOPS)

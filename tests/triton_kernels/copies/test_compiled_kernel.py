"""What Triton builds for real GPUs, read without one."""

import json
import os
import re
import subprocess
import sys

import pytest
from overlays import REPO

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def built():
    # A kernel defined for the interpreter can't be compiled, so this takes a process of its own.
    command = [sys.executable, REPO / "tests/support/compile_copy_kernel.py"]
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_aligned_copies_are_16_bytes_wide_and_nothing_spills(built):
    for target in ("sm_80", "sm_90"):
        ptx = built[target]["assembly"]
        assert f".target {target}" in ptx
        # A thread's share of a tile is eight loads and eight stores, and eight more stores for a fill.
        assert len(re.findall(r"ld\.global\.(?:v2\.b64|v4\.b32)", ptx)) == 8
        assert len(re.findall(r"st\.global\.(?:v2\.b64|v4\.b32)", ptx)) == 16
        assert "STACK:0 SHARED:0 LOCAL:0" in built[target]["usage"]
    assembly = built["gfx942"]["assembly"]
    assert "global_load_dwordx4" in assembly
    assert "global_store_dwordx4" in assembly
    assert re.findall(r"\.[sv]gpr_spill_count: *(\d+)", assembly) == ["0", "0"]
    assert [kernel["shared_bytes"] for kernel in built.values()] == [0, 0, 0]

"""What Triton builds for real GPUs, read without one."""

import re

import pytest
from compile_kernels import builds

pytestmark = pytest.mark.triton


def test_one_build_serves_all_tables_with_16_byte_accesses_and_no_spills():
    for gpu, kernels in builds("copies").items():
        [built] = kernels["_copy_segments_kernel"]
        assembly = built["assembly"]
        assert built["shared_bytes"] == 0
        if gpu == "gfx942":
            assert "global_load_dwordx4" in assembly
            assert "global_store_dwordx4" in assembly
            assert re.findall(r"\.[sv]gpr_spill_count: *(\d+)", assembly) == ["0", "0"]
        else:
            assert f".target {gpu}" in assembly
            # A thread's share of a tile is eight loads and eight stores, and eight more stores for a fill.
            assert len(re.findall(r"ld\.global\.(?:v2\.b64|v4\.b32)", assembly)) == 8
            assert len(re.findall(r"st\.global\.(?:v2\.b64|v4\.b32)", assembly)) == 16
            assert "STACK:0 SHARED:0 LOCAL:0" in built["usage"]

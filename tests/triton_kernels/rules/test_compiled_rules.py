"""What Triton builds for real GPUs, read without one."""

import re

import pytest
from compile_kernels import builds


@pytest.mark.triton
def test_one_build_serves_every_rule_and_dtype_and_spills_nothing():
    for gpu, kernels in builds("rules").items():
        [built] = kernels["_judge_rules_kernel"]
        if gpu == "gfx942":
            assert re.findall(r"\.vgpr_spill_count: *(\d+)", built["assembly"]) == ["0"]
        else:
            assert re.search(r"STACK:0 SHARED:\d+ LOCAL:0", built["usage"])
            # A fused multiply-add would round a gap otherwise than the CPU does.
            assert "fma." not in built["assembly"]

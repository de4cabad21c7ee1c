"""What Triton builds for real GPUs, read without one."""

import re

import pytest
from compile_kernels import builds

pytestmark = [pytest.mark.triton, pytest.mark.xdist_group("compiled copies")]

WIDE = r"\.global\.(?:v2\.b64|v4\.b32)"
# A thread's 16-byte loads and stores. A shifted run takes 8 loads for 4 stores, and a fill 4 stores.
# An aligned segment takes 8 loads, 8 stores, and 8 more for a fill.
WIDE_ACCESSES = {"_take_runs_kernel": (8, 4), "_pad_runs_kernel": (8, 8), "_copy_segments_kernel": (16, 24)}


@pytest.fixture(scope="module")
def compiled():
    return builds("copies")


def test_one_build_of_each_copy_serves_every_alignment_in_16_byte_accesses(compiled):
    for gpu, kernels in compiled.items():
        for name, wide in WIDE_ACCESSES.items():
            [built] = kernels[name]
            assembly = built["assembly"]
            assert built["shared_bytes"] == 0
            if gpu == "gfx942":
                assert "_load_dwordx4" in assembly
                assert "_store_dwordx4" in assembly
            else:
                assert f".target {gpu}" in assembly
                assert tuple(len(re.findall(kind + WIDE, assembly)) for kind in ("ld", "st")) == wide


def test_only_the_ends_of_a_run_are_stored_in_narrow_accesses(compiled):
    for name, ends in (("_take_runs_kernel", 2), ("_pad_runs_kernel", 4)):
        [built] = compiled["sm_90"][name]
        assert re.findall(r"st\.global\.([bu]\d+)", built["assembly"]) == ["b8"] * ends


def test_sizes_cause_no_new_build_and_nothing_spills(compiled):
    for gpu in ("sm_90", "gfx942"):
        kernels = compiled[gpu]
        surveys = {name: len(kernels[name]) for name in kernels.keys() - WIDE_ACCESSES}
        assert surveys == {"_survey_kernel": 3, "_measure_mask_kernel": 1, "_list_runs_kernel": 1}
        for built in (built for variants in kernels.values() for built in variants):
            if gpu == "gfx942":
                assert re.findall(r"\.[sv]gpr_spill_count: *(\d+)", built["assembly"]) == ["0", "0"]
            else:
                assert re.search(r"STACK:0 SHARED:\d+ LOCAL:0", built["usage"])

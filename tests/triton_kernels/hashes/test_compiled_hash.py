"""What Triton builds for real GPUs, read without one."""

import re

import pytest
from compile_kernels import builds


@pytest.mark.triton
def test_one_build_for_each_shape_of_tile_reads_whole_words_and_spills_nothing():
    for gpu, kernels in builds("hashes").items():
        assert {name: len(variants) for name, variants in kernels.items()} == {"_hash_rows_kernel": 5}
        for built in kernels["_hash_rows_kernel"]:
            if gpu == "gfx942":
                assert re.findall(r"\.[sv]gpr_spill_count: *(\d+)", built["assembly"]) == ["0", "0"]
            else:
                assert re.search(r"STACK:0 SHARED:\d+ LOCAL:0", built["usage"])
                loads = re.findall(r"ld\.global\.[bu](\d+)", built["assembly"])
                # Only the storage's last bytes are read singly.
                assert [bits for bits in loads if bits != "64"] == ["8"]

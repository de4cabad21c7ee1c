import random
import re
from unittest import mock

import pytest
import torch
from compile_kernels import builds
from launches import triton_launches
from replay_model import history

from batchpact.contracts.replay import PrioritizedSampler

pytestmark = pytest.mark.triton


def test_the_public_calls_launch_the_kernels(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    sampler = PrioritizedSampler(20, device="cuda" if torch.cuda.is_available() else "cpu")
    sampler.add(5)
    with triton_launches() as launches:
        draw = sampler.sample(4)
        sampler.update(draw.indices, [1, 2, 3, 4])
    assert launches == ["_walk_kernel", "_weigh_kernel", "_claim_kernel", "_write_kernel"]


@pytest.mark.parametrize("seed", range(2))
def test_programs_may_run_in_any_order(monkeypatch, seed):
    """1,100 entries on 40 slots put duplicates and shared parents in each of nine programs."""
    from triton.runtime.interpreter import interpreter_builder as builder

    expected = history(PrioritizedSampler(40), rounds=1, batch_size=1100)
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    set_grid_idx = builder.set_grid_idx

    def shuffled(x, y, z):
        programs = range(builder.grid_dim[0])
        set_grid_idx(random.Random(seed).sample(programs, len(programs))[x], y, z)

    sampler = PrioritizedSampler(40, device="cuda" if torch.cuda.is_available() else "cpu")
    with mock.patch.object(builder, "set_grid_idx", shuffled):
        assert history(sampler, rounds=1, batch_size=1100) == expected
    assert sampler._tree.nodes[0] == sampler._tree.leaves.sum()


# One test, so that parallel workers don't each compile everything.
def test_the_kernels_compile_once_without_spills_or_float_arithmetic():
    for gpu, kernels in builds("sum_tree").items():
        variants = {name: len(built) for name, built in kernels.items()}
        assert variants == {"_walk_kernel": 1, "_weigh_kernel": 1, "_claim_kernel": 2, "_write_kernel": 1}
        for name, built in ((kernel, built) for kernel in variants for built in kernels[kernel]):
            assembly = built["assembly"]
            # The only floats are masses, converted exactly, and the bits of the weights.
            float_operations = set(re.findall(r"= ((?:arith|math|tt)\.\w+) .*[ x]f\d\d\b", built["ir"]))
            assert float_operations <= {"arith.sitofp", "tt.bitcast", "tt.splat", "tt.addptr"}
            assert ("arith.sitofp" in float_operations) == (name == "_weigh_kernel")
            if gpu == "gfx942":
                assert set(re.findall(r"(?:spill_count|private_segment_fixed_size): +(\d+)", assembly)) == {
                    "0"
                }
            else:
                assert "STACK:0 " in built["usage"] and "LOCAL:0 " in built["usage"]
                assert set(re.findall(r"^\s*([a-z][\w.]*\.f\d\d[\w.]*)\s", assembly, re.M)) <= {
                    "cvt.rn.f32.s64",
                    "mov.f32",
                }
            if name in ("_claim_kernel", "_write_kernel"):
                assert "tt.atomic_rmw" in built["ir"] and "tt.store" not in built["ir"]

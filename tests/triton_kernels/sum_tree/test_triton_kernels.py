import contextlib
import math
import random
import re
from unittest import mock

import pytest
import torch
from compile_kernels import builds
from launches import triton_launches
from replay_model import history
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from batchpact.contracts.replay import PrioritizedSampler

pytestmark = pytest.mark.triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# These allocate or take a view. Any other operation of torch's would be a launch on a GPU.
FREE = {"empty", "empty_like", "detach", "lift_fresh", "alias", "view"}


@contextlib.contextmanager
def device_work():
    """Yield a list that gains each Triton launch, each torch operation outside one, and each wait."""
    from triton.runtime.interpreter import GridExecutor

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__ not in FREE:
                work.append(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    def unrecorded(*args, run=GridExecutor.__call__, **kwargs):
        with _disable_current_modes():
            return run(*args, **kwargs)

    def tolist(tensor, read=torch.Tensor.tolist):
        work.append("wait")
        return read(tensor)

    with (
        triton_launches() as work,
        mock.patch.object(GridExecutor, "__call__", unrecorded),
        mock.patch.object(torch.Tensor, "tolist", tolist),
        Recorder(),
    ):
        yield work


@pytest.mark.parametrize(("count", "more"), [(1, []), (1024, []), (1025, ["_weigh_kernel"])])
def test_a_draw_that_fits_one_program_is_one_launch_and_an_update_two(monkeypatch, count, more):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    sampler, priorities = PrioritizedSampler(20, device=DEVICE), torch.ones(count, device=DEVICE)
    sampler.add(5)
    with device_work() as work:
        draw = sampler.sample(count)
    assert work == ["_walk_kernel", *more]
    with device_work() as work:
        sampler.update(draw.indices, priorities, stamps=draw.stamps)
    assert work == ["_claim_kernel", "_write_kernel", "wait"]
    one = priorities[:1]
    with device_work() as work:
        sampler.add(1, one)
    assert [name for name in work if "copy" not in name] == ["_claim_kernel", "_write_kernel", "wait"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_read_priorities_in_their_own_dtype(dtype):
    from batchpact.triton_kernels.sum_tree import SumTree, kernels, reference

    slots = torch.arange(6, device=DEVICE)
    sound = torch.tensor([0.0, -0.0, 1e-7, 0.3, 6e4, torch.finfo(dtype).tiny], dtype=dtype, device=DEVICE)
    ours, theirs = (SumTree(6, 0.6, 1e6, torch.device(DEVICE)) for _ in range(2))
    for priorities in (sound, sound * math.nan, -sound, sound + math.inf, sound.flip(0)):
        with device_work() as work:
            written = kernels.write(ours, slots, priorities, None, 6, 0)
        assert [name for name in work if name != "zeros"] == ["_claim_kernel", "_write_kernel", "wait"]
        assert written == reference.write(theirs, slots, priorities, None, 6, 0)
        assert (written is None) == (not (priorities >= 0).all() or priorities.isinf().any())
        assert torch.equal(ours.nodes, theirs.nodes)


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

    sampler = PrioritizedSampler(40, device=DEVICE)
    with mock.patch.object(builder, "set_grid_idx", shuffled):
        assert history(sampler, rounds=1, batch_size=1100) == expected
    assert sampler._tree.nodes[0] == sampler._tree.leaves.sum()


# One test, so that parallel workers don't each compile everything.
def test_the_kernels_compile_once_without_spills_or_float_arithmetic():
    for gpu, kernels in builds("sum_tree").items():
        variants = {name: len(built) for name, built in kernels.items()}
        assert variants == {"_walk_kernel": 2, "_weigh_kernel": 1, "_claim_kernel": 2, "_write_kernel": 2}
        for name, built in ((kernel, built) for kernel in variants for built in kernels[kernel]):
            assembly = built["assembly"]
            # The only floats are masses and priorities, converted exactly, and the bits of the weights.
            float_operations = set(re.findall(r"= ((?:arith|math|tt)\.\w+) .*[ x]f\d\d\b", built["ir"]))
            assert float_operations <= {
                "arith.sitofp",
                "arith.extf",
                "arith.constant",
                "tt.bitcast",
                "tt.splat",
                "tt.addptr",
            }
            assert "arith.sitofp" not in float_operations or name in ("_walk_kernel", "_weigh_kernel")
            if gpu == "gfx942":
                assert set(re.findall(r"(?:spill_count|private_segment_fixed_size): +(\d+)", assembly)) == {
                    "0"
                }
            else:
                assert "STACK:0 " in built["usage"] and "LOCAL:0 " in built["usage"]
                assert set(re.findall(r"^\s*([a-z][\w.]*\.f\d\d[\w.]*)\s", assembly, re.M)) <= {
                    "cvt.rn.f32.s64",
                    "cvt.f64.f32",
                    "setp.eq.f32",  # whether a priority is zero
                    "mov.f32",
                }
            if name in ("_claim_kernel", "_write_kernel"):
                # The one plain store clears the report of the next write.
                assert "tt.atomic_rmw" in built["ir"]
                assert built["ir"].count("tt.store") == (name == "_claim_kernel")

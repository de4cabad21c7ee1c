"""Compile what the launch code launches, for GPUs that need not be present.

The launches go through Triton's own argument binding, so the types and specialisations are the real ones.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

GPUS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def builds(family):
    """For each GPU, each kernel's distinct builds. Kernels defined for the interpreter can't be compiled."""
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, __file__, family], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _launch_copies(target):
    from batchpact.triton_kernels.copies import Rows, gpu, run_kernels, segments, survey, survey_mask

    for count in (1, 16, 33):
        gpu.copy_segments(np.ones((segments.ENTRIES + 1, count), np.int64), torch.device("cpu"))
        table = torch.zeros(2, count + 1, dtype=torch.int64)
        out = torch.zeros(count, count, dtype=torch.bool)
        source = segments.source_of(out[0, 1:], 0)
        run_kernels.take_runs(table, count, source, count, count, out)
        run_kernels.pad_runs(table[1], source, out, count == 1, (count, -(2**40)))
        if target == "sm_80":  # surveys are slow to build, so one GPU of each maker will do
            continue
        # No kernel runs, so the report is made up: it has no faults, and a row with two runs.
        with mock.patch.object(torch.Tensor, "tolist", lambda _, n=count: [[0, n, n, 0, 2, 0]] * 3):
            survey(Rows(table[1].int(), None, count, count), table[1], table[1])
            survey(Rows(table[1], None, count, count), out[-1])
            survey_mask(out)


def _launch_hashes(target):
    from batchpact.triton_kernels.hashes import Runs, gpu

    # Each width of tile. Neither the row count nor the alignment may cause a further build.
    for rows, skip in [(1, 0), (33, 1)]:
        out = torch.zeros(rows + skip, dtype=torch.int64)[skip:]
        for width in (1, 256, 2000, 20000):
            gpu.add_hashes(Runs.dense(torch.zeros(rows, width + skip, dtype=torch.uint8)[:, skip:]), out)
        gpu.add_hashes(Runs.packed(torch.zeros(rows * 5000), np.arange(rows + 1) * 5000), out)


def _launch_rules(target):
    from batchpact.triton_kernels.rules import Kind, Operand, Task, gpu, table

    for count, dtype in [(1, torch.bool), (17, torch.float64)]:
        tasks = [Task(Kind.MASK, Operand(torch.zeros(count, count, 1, dtype=dtype)))] * count
        gpu.judge_table(table.table_of(tasks), torch.device("cpu"))


def _launch_sum_tree(target):
    from batchpact.triton_kernels.sum_tree import SumTree, kernels

    tree = SumTree(2**20, 0.6, 1e6, torch.device("cpu"))
    for count, counter in [(1, 1), (4096, 2**31), (33, 2**40)]:
        entries = torch.zeros(count, dtype=torch.int64)
        order = None if count > 1024 else entries.numpy()
        kernels.sample(tree, count, counter, counter, counter, counter % 2**32, 0, order)
        kernels.write(tree, entries, entries.float(), entries, counter, 0)
        kernels.write(tree, entries, entries, None, counter, counter)


def _compile(launch, number, gpu):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    found, run = {}, JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        built = run(kernel, *args, warmup=True, **kwargs)
        found.setdefault(built.name, {})[built.hash] = built

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: number,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*GPUS[gpu]),
        )
    )
    with mock.patch.object(JITFunction, "run", compile_only):
        launch(gpu)
    return {name: [_describe(built) for built in variants.values()] for name, variants in found.items()}


def _describe(built):
    common = {"ir": built.asm["ttir"], "shared_bytes": built.metadata.shared}
    if "amdgcn" in built.asm:
        return {**common, "assembly": built.asm["amdgcn"]}
    return {**common, "assembly": built.asm["ptx"], "usage": _resource_usage(built.asm["cubin"])}


def _resource_usage(cubin):
    import triton

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        command = [cuobjdump, "--dump-resource-usage", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    launch = globals()[f"_launch_{sys.argv[1]}"]
    json.dump({gpu: _compile(launch, number, gpu) for number, gpu in enumerate(GPUS)}, sys.stdout)

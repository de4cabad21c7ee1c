"""Compile what `sample` and `update` launch, for GPUs that need not be present, and print it as JSON.

The launches go through Triton's own argument binding, so the types and specialisations are the real ones.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from compile_copy_kernel import TARGETS, resource_usage
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from batchpact.triton_kernels.sum_tree import SumTree, kernels


def compile_for(number, target):
    """Each kernel's distinct builds over calls with small and large scalars."""
    builds, run = {}, JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        built = run(kernel, *args, warmup=True, **kwargs)
        builds.setdefault(built.name, {})[built.hash] = built

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: number,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    tree = SumTree(2**20, 0.6, 1e6, torch.device("cpu"))
    with mock.patch.object(JITFunction, "run", compile_only):
        for count, counter in [(1, 1), (4096, 2**31), (33, 2**40)]:
            entries = torch.zeros(count, dtype=torch.int64)
            kernels.sample(tree, count, counter, counter, counter, counter % 2**32, 0)
            kernels.write(tree, entries, entries, entries, counter)
            kernels.write(tree, entries, entries, None, counter)
    return {name: [describe(built) for built in variants.values()] for name, variants in builds.items()}


def describe(built):
    if "amdgcn" in built.asm:
        return {"ir": built.asm["ttir"], "assembly": built.asm["amdgcn"]}
    return {
        "ir": built.asm["ttir"],
        "assembly": built.asm["ptx"],
        "usage": resource_usage(built.asm["cubin"]),
    }


if __name__ == "__main__":
    json.dump({name: compile_for(number, TARGETS[name]) for number, name in enumerate(TARGETS)}, sys.stdout)

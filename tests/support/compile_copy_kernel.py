"""Compile the copy kernel for GPUs that need not be present, and print what was built as JSON."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from batchpact.triton_kernels.copies import gpu

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def resource_usage(cubin):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compile_for(target):
    constants = {"TILE_BYTES": gpu.TILE_BYTES, "ACCESSES": gpu.ACCESSES}
    signature = {"table_ptr": "*i64", "count": "i32", **dict.fromkeys(constants, "constexpr")}
    source = ASTSource(gpu._copy_segments_kernel, signature, constants)
    kernel = triton.compile(source, target=target, options=gpu.OPTIONS)
    built = {"shared_bytes": kernel.metadata.shared}
    if target.backend == "hip":
        return {**built, "assembly": kernel.asm["amdgcn"]}
    return {**built, "assembly": kernel.asm["ptx"], "usage": resource_usage(kernel.asm["cubin"])}


if __name__ == "__main__":
    json.dump({name: compile_for(target) for name, target in TARGETS.items()}, sys.stdout)

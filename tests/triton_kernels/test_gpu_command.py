"""`benchmarks/on_gpu.sh`, as far as it goes without a GPU."""

import os
import re
import subprocess
import sys

from overlays import REPO

NOT_NEEDED = [
    *("numba", "llvmlite", "tensordict", "verl", "ray", "cloudpickle", "hypothesis"),
    *("scipy", "PIL", "libcst", "pathspec", "mypy", "xdist", "transformers", "gymnasium"),
]


def on_gpu(folder, *arguments, hidden=NOT_NEEDED):
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    env = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = ["sh", REPO / "benchmarks/on_gpu.sh", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_it_collects_every_gpu_test_without_the_other_packages(tmp_path):
    done = on_gpu(tmp_path, "--list")
    assert done.returncode == 0, done.stdout + done.stderr
    collected = {REPO / name for name in re.findall(r"^(\S+)::", done.stdout, re.M)}
    marked = {path for path in REPO.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", path.read_text())}
    assert marked and marked <= collected


def test_it_says_what_is_missing(tmp_path):
    for hidden, complaint in ((NOT_NEEDED, "sees no GPU"), (["triton"], "lacks triton")):
        done = on_gpu(tmp_path, hidden=hidden)
        assert (done.returncode, done.stdout) == (2, "")
        assert complaint in done.stderr

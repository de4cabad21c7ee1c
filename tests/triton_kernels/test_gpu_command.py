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


def on_gpu(folder, *arguments, hidden=NOT_NEEDED, **settings):
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    env = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = ["sh", REPO / "benchmarks/on_gpu.sh", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env | settings, capture_output=True, text=True, check=False
    )


def test_it_collects_every_gpu_test_and_those_of_each_kernel_without_the_other_packages(tmp_path):
    done = on_gpu(tmp_path, "--list")
    assert done.returncode == 0, done.stdout + done.stderr
    collected = {REPO / name for name in re.findall(r"^(\S+)::", done.stdout, re.M)}
    marked = {path for path in REPO.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", path.read_text())}
    assert marked and marked <= collected
    families = {path.parent.name for path in REPO.glob("triton_kernels/*/__init__.py")}
    assert families <= {path.parent.name for path in collected}
    assert re.search(r"SKIPPED .*test_union.py.* needs tensordict", done.stdout)


def test_it_says_what_is_missing(tmp_path):
    for arguments, hidden, complaint in [
        ((), NOT_NEEDED, "sees no GPU"),
        ((), ["triton"], "lacks triton"),
        (("doctor", "test"), [], "a step is one of"),
        (("all", "absent.py"), [], "a .py file that exists"),
    ]:
        done = on_gpu(tmp_path, *arguments, hidden=hidden)
        assert (done.returncode, done.stdout) == (2, "")
        assert complaint in done.stderr


def test_a_step_that_fails_stops_no_other_but_fails_the_run(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, failing in (("python", "pytest"), ("compute-sanitizer", "racecheck")):
        program = tmp_path / "bin" / name
        program.write_text(f'#!/bin/sh\ncase "$*" in *{failing}*) exit 1 ;; esac\n')
        program.chmod(0o755)
    settings = {"PYTHON": "bin/python", "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    done = on_gpu(tmp_path, **settings)
    assert done.stdout.endswith("passed: doctor memcheck copies values replay\nfailed: tests racecheck\n")
    assert (done.returncode, on_gpu(tmp_path, "replay", "memcheck", **settings).returncode) == (1, 0)
    (tmp_path / "my own.py").touch()
    done = on_gpu(tmp_path, "all", "my own.py", **settings)
    assert done.stdout.endswith("values replay my own.py\nfailed: tests racecheck\n")


def test_the_contenders_of_each_race_agree(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "benchmarks")
    from bench_gpu_copies import Bench

    # Each race raises if its two sides give different results.
    results = list(Bench("cpu", rounds=1, seconds_per_turn=0).results([1 << 12], 8, 16, [(2, (4, 3))]))
    assert {result.at_least for result in results} == {0.85, 0.5, 10, 1}

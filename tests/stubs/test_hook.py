"""The `batchpact-mypy` command, on the newest mypy and the oldest that we support."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from linted_projects import Project
from mypy_runs import MYPY_VERSIONS, WRITES, errors, marked, mypy_env

HOOK = Path(sys.executable).with_name("batchpact-mypy")
WRITE = "t._ragged_idx = 2  # !\n"

UNTYPED = """\
import sys
from missing import undefined
from .... import far_up

kind = 1  # type: whatever the caller says
wrong: int = "not ours to report"


class Trainer:
    def __init__(self):
        self.batch = None

    def step(self):
        if self.batch is not None:
            self.batch["position_ids"]._ragged_idx = 2  # !
        if sys.platform == "another":
            self.batch._ragged_idx = 2  # !
        self.batch._ragged_idx: int = 2  # !
        return
        undefined._ragged_idx = 2  # !
"""
SAMPLES = {
    "writes.py": WRITES,
    "untyped.py": UNTYPED,
    "ignore_errors.py": f"# mypy: ignore-errors\ndef f(t):\n    {WRITE}",
    "whole_file.py": f"# type: ignore\n{WRITE}",
    "platform_only.py": f"import sys\nassert sys.platform == 'another', 'why'\n{WRITE}",
    "opted_out.py": '# mypy: disable-error-code="ragged-write"\nt._ragged_idx = 2\n',
    "wrapped.py": "setattr(  # type: ignore[ragged-write]\n    t, '_ragged_idx', 2\n)\n",
    "one/utils.py": WRITE,
    "two/utils.py": f"\n{WRITE}",
    "types.py": WRITE,
    "not a módule/my-script.py": WRITE,
    "long_chain.py": "if a: pass\n" + "elif a: pass\n" * 1200 + f"else: {WRITE}",
}

pytestmark = pytest.mark.xdist_group("mypy-hook")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(params=MYPY_VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def hook(tmp_path, cache):
    (cache / "newest").mkdir(exist_ok=True)
    (cache / "oldest").mkdir(exist_ok=True)

    def run(*paths, version="newest"):
        (tmp_path / ".mypy_cache").symlink_to(cache / version)
        env = mypy_env(version)
        return subprocess.run(
            [HOOK, *paths], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )

    return run


def test_only_writes_are_reported_whatever_the_project_ignores(hook, tmp_path, version):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.mypy]\nignore_errors = true\nfollow_imports = "skip"\nplugins = ["absent"]\nexclude = ".*"\n'
    )
    for name, source in {**SAMPLES, ".venv/theirs.py": WRITE, "env/site-packages/theirs.py": WRITE}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(source, encoding="utf-8")
    done = hook(".", version=version)
    assert (done.returncode, done.stderr) == (1, "")
    assert errors(done.stdout) == sorted(error for item in SAMPLES.items() for error in marked(*item))
    assert all("ragged.repack" in line for line in done.stdout.splitlines())


def test_verl_has_exactly_its_two_writes(hook, version):
    path = str(importlib.metadata.distribution("verl").locate_file("verl/utils/tensordict_utils.py"))
    done = hook(path, version=version)
    assert errors(done.stdout + done.stderr) == [(path, 181, "ragged-write"), (path, 915, "ragged-write")]


def test_how_a_file_was_saved_makes_no_difference(hook, tmp_path):
    source = "# coding: {}\ndef f(t):  # é\n\tt._ragged_idx = 2"
    saved = {
        "bom.py": source.format("utf-8").encode("utf-8-sig"),
        "cr.py": source.format("utf-8").replace("\n", "\r").encode(),
        "crlf.py": source.format("utf-8").replace("\n", "\r\n").encode(),
        "latin.py": source.format("latin-1").encode("latin-1"),
        "script": source.format("utf-8").encode(),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
    assert errors(hook(*saved).stdout) == [(name, 3, "ragged-write") for name in saved]


def test_syntax_newer_than_the_running_python_is_read(hook, tmp_path):
    (tmp_path / "new.py").write_text(f"type Rows = list[int]\ndef f[T](t: T):\n    {WRITE}")
    assert errors(hook("new.py").stdout) == [("new.py", 3, "ragged-write")]


def test_clean_files_pass_in_silence(hook, tmp_path):
    (tmp_path / "reads.py").write_text("def axis(t):\n    return t._ragged_idx + 'not ours to report'\n")
    (tmp_path / "empty.py").touch()
    done = hook("reads.py", "empty.py")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_unreadable_files_are_named_and_the_rest_are_checked(hook, tmp_path, version):
    (tmp_path / "broken.py").write_text(f"def f(:\n{WRITE}")
    (tmp_path / "bytes.py").write_bytes(b"\n\n# \xe9\n" + WRITE.encode())
    (tmp_path / "good.py").write_text(WRITE)
    done = hook("absent.py", "broken.py", "bytes.py", "good.py", version=version)
    assert done.returncode == 2
    assert errors(done.stdout) == [("good.py", 1, "ragged-write")]
    assert f"absent.py: error: {os.strerror(2)}" in done.stderr
    assert "bytes.py: error: Cannot decode file" in done.stderr
    assert ("broken.py", 1, "syntax") in errors(done.stderr)


def test_it_passes_over_the_writes_in_the_baseline(tmp_path):
    def status():
        done = subprocess.run([HOOK, "a.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, [line.partition(": ")[0] for line in done.stdout.splitlines()]

    project = Project(tmp_path, '[tool.batchpact]\nbaseline = "known.json"\n')
    project.write("a.py", WRITE)
    assert status() == (2, ["a.py:1:1"])  # the baseline is not there yet
    project.run("check", "--update-baseline")
    assert status() == (0, [])
    project.write("a.py", WRITE * 2)
    assert status() == (1, ["a.py:2:1"])

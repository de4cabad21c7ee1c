import stat
import subprocess
import sys

import pytest
from linted_projects import FAULTY, MENDED, Project

from batchpact.codemods.workspace import Workspace

CONSUMER = "def step(data):\n    return model(**collate(data))\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_fix_keeps_the_mode_and_a_second_run_changes_nothing(project):
    path = project.write("a.py", FAULTY)
    path.chmod(0o750)
    assert project.run("fix") == (0, "", "Made 1 fix in 1 file.\n")
    written = path.stat()
    assert (path.read_text(), stat.S_IMODE(written.st_mode)) == (MENDED, 0o750)
    assert project.run("fix") == (0, "", "Made 0 fixes in 0 files.\n")
    assert path.stat().st_ino == written.st_ino


def test_an_unsafe_fix_is_explained_and_waits_for_the_option(project):
    path = project.write("a.py", FAULTY)
    project.write("step.py", CONSUMER)
    status, out, _ = project.run("fix", "a.py")
    assert (status, path.read_text()) == (1, FAULTY)
    assert "step.py:2 uses the batch as a whole" in out
    assert project.run("fix", "a.py", "--unsafe-fixes")[0] == 0
    assert path.read_text() == MENDED


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        *(("my données/a.py", saved) for saved in (str, str.rstrip, lambda text: text.replace("\n", "\r\n"))),
        *((name, str) for name in ("a\n+++ b.py", 'é "b" \\.py', "\x1b[2J\t.py", "\udcff.py")),
    ],
    ids=range(7),
)
def test_the_diff_changes_nothing_and_git_applies_it(tmp_path, name, saved):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    project = Project(tmp_path)
    path = project.write(name, saved(FAULTY).encode())
    status, patch, _ = project.run("fix", "--diff")
    assert (status, path.read_bytes()) == (1, saved(FAULTY).encode())
    subprocess.run(
        ["git", "-c", "core.autocrlf=false", "apply"], input=patch.encode(), cwd=tmp_path, check=True
    )
    assert path.read_bytes() == saved(MENDED).encode()


@pytest.mark.parametrize(
    ("given", "status", "back"), [(FAULTY, 0, MENDED), (MENDED, 0, MENDED), ("(", 2, "(")]
)
def test_stdin_comes_back_on_stdout(project, given, status, back):
    assert project.run("fix", "-", stdin=given.encode())[:2] == (status, back)


def test_a_link_stays_a_link(project):
    target = project.write("real/a.py", FAULTY)
    (link := project.root / "link.py").symlink_to(target)
    assert project.run("fix")[2] == "Made 1 fix in 1 file.\n"
    assert (link.is_symlink(), target.read_text()) == (True, MENDED)


def test_files_that_cannot_be_done_stay_whole_and_the_others_are_fixed(project):
    project.write("a.py", "def f(:\n")
    locked, other = project.write("b.py", FAULTY), project.write("c.py", FAULTY.replace("image", "video"))
    locked.chmod(0o444)
    status, _, errors = project.run("fix")
    assert status == 2
    assert "a.py: syntax error" in errors
    assert "b.py: can't be written: the file is read-only" in errors
    assert (locked.read_text(), other.read_text()) == (FAULTY, MENDED.replace("image", "video"))


def test_a_write_that_fails_halfway_leaves_the_file_as_it_was(project):
    path = project.write("a.py", FAULTY)
    script = (
        "import resource, sys; from batchpact.cli.main import main\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))\n"
        "print(main(['fix']), 'torch' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-Bc", script], cwd=project.root, capture_output=True, check=True
    )
    assert result.stdout == b"2 False\n"
    assert b"a.py: can't be written: File too large" in result.stderr
    assert path.read_text() == FAULTY
    assert sorted(each.name for each in project.root.iterdir()) == [".git", "a.py", "pyproject.toml"]


def test_a_file_that_is_edited_during_the_run_is_not_overwritten(project, monkeypatch):
    path = project.write("a.py", FAULTY)
    fix = Workspace.fix

    def fix_while_the_user_saves(*arguments, **options):
        fixed = fix(*arguments, **options)
        path.write_text("saved = True\n")
        return fixed

    monkeypatch.setattr(Workspace, "fix", fix_while_the_user_saves)
    assert project.run("fix")[0] == 2
    assert path.read_text() == "saved = True\n"

"""Real pre-commit and git, with the hooks installed from a repository as users install them."""

import re
import shutil
import sys

import pytest
import yaml
from overlays import REPO
from wheels import Release, run

PRE_COMMIT = [sys.executable, "-m", "pre_commit"]
FAULTY = """\
def position_ids(values, offsets):
    ids = torch.nested.nested_tensor_from_jagged(values, offsets)
    ids._ragged_idx = 2
    return ids
"""
PYPROJECT = """\
[project]
name = "trainer"
dependencies = ["batchpact"]

[tool.mypy]
ignore_errors = true
follow_imports = "skip"
"""


@pytest.fixture
def release(tmp_path_factory):
    return Release.of(tmp_path_factory)


def verdicts(output):
    return dict(re.findall(r"^batchpact (\w+)\.+(\w+)$", output, re.MULTILINE))


def documented_config(repository):
    """The lines that the manual says to paste, pointed at this repository."""
    (block,) = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/mypy-and-pre-commit.md").read_text(), re.DOTALL)
    config = yaml.safe_load(block)
    (entry,) = config["repos"]
    entry.update(repo=str(repository), rev=run("git", "rev-parse", "HEAD", cwd=repository).strip())
    # With equal requirements the hooks share one environment, which halves the time of the test.
    manifest = yaml.safe_load((repository / ".pre-commit-hooks.yaml").read_text())
    requirements = [need for hook in manifest for need in hook.get("additional_dependencies", [])]
    for hook in entry["hooks"]:
        if hook["id"] != "batchpact-mypy":
            hook["additional_dependencies"] = requirements
    return yaml.safe_dump(config)


def test_a_commit_with_the_write_is_refused_and_the_fixed_one_passes(release, tmp_path):
    project, home = tmp_path / "trainer", tmp_path / "pre-commit"
    project.mkdir()
    (project / ".pre-commit-config.yaml").write_text(documented_config(release.repository))
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "trainer.py").write_text(FAULTY)
    settings = {
        "PRE_COMMIT_HOME": str(home),
        "PIP_COMPILE": "0",
        "PIP_CONSTRAINT": str(REPO / "requirements/constraints.txt"),
    }

    def commit(status, **variables):
        run("git", "add", ".", cwd=project)
        return run("git", "commit", "--message=Train", cwd=project, status=status, **settings, **variables)

    run("git", "init", cwd=project)
    run(*PRE_COMMIT, "install", cwd=project, **settings)

    refused = commit(1, SKIP="batchpact-fix")
    assert verdicts(refused) == {"fix": "Skipped", "check": "Failed", "mypy": "Failed"}
    assert "BP101" in refused
    assert re.search(r"^trainer\.py:3:5: error: .*ragged\.repack.*\[ragged-write\]$", refused, re.MULTILINE)
    assert run("git", "rev-list", "--all", cwd=project) == ""

    # A hook that changes a file fails, so that the change gets read before it is committed.
    assert verdicts(commit(1)) == {"fix": "Failed", "check": "Passed", "mypy": "Passed"}
    assert verdicts(commit(0)) == {"fix": "Passed", "check": "Passed", "mypy": "Passed"}
    assert "jagged_dim=2" in run("git", "show", "HEAD:trainer.py", cwd=project)
    assert sorted(run("git", "ls-files", cwd=project).split()) == [
        ".pre-commit-config.yaml",
        "pyproject.toml",
        "trainer.py",
    ]

    installed = {path.name.split("-")[0] for path in home.glob("*/py_env*/lib/*/site-packages/*.dist-info")}
    assert {"batchpact", "mypy"} <= installed
    assert not installed & {"torch", "triton", "numba"}


def test_the_project_passes_its_own_hooks(release, tmp_path):
    project = shutil.copytree(release.repository, tmp_path / "batchpact")
    (project / ".venv").symlink_to(sys.prefix)
    output = run(*PRE_COMMIT, "run", "--all-files", cwd=project, PRE_COMMIT_HOME=str(tmp_path / "pre-commit"))
    assert verdicts(output) == {"fix": "Passed", "check": "Passed", "mypy": "Passed"}

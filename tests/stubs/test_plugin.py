"""Real mypy with the plugin enabled, on the newest release and the oldest that we support."""

import pytest
from mypy_runs import MYPY_VERSIONS, PLUGIN, WRITES, errors, following_torch_and, marked, run_module

STRICT = f"[tool.mypy]\n{PLUGIN}\nstrict = true\nignore_missing_imports = true\n"
WITHOUT_TORCH = STRICT + "no_site_packages = true\n"
TENSORDICT = ["tensordict", "tensordict._td", "tensordict.base", "tensordict._tensorcollection"]
# tensordict has annotations but no py.typed.
WITH_TORCH = STRICT + following_torch_and(*TENSORDICT) + "follow_untyped_imports = true\n"

TYPED = """\
import torch
from tensordict import TensorDict
from torch.nested._internal.nested_tensor import NestedTensor
from typing_extensions import assert_type


class Child(NestedTensor): ...


class Grandchild(Child):
    def retag(self) -> None:
        self._ragged_idx = 2  # type: ignore[misc]


def use(data: TensorDict, t: torch.Tensor, nt: NestedTensor, child: Child) -> None:
    data["position_ids"]._ragged_idx = 2  # !
    child._ragged_idx = 2  # !
    assert_type(t._ragged_idx, int)
    assert_type(t.offsets(), torch.Tensor)
    assert_type(nt.offsets(), torch.Tensor)
    assert_type(t.lengths(), torch.Tensor | None)
    t.no_such_member  # type: ignore[attr-defined]
    data.batch_size = object()  # type: ignore[assignment]


reveal_type(torch.ones(2).sum())
"""
EXPECTED = marked("writes.py", WRITES)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"mypy-{name}")) for name in MYPY_VERSIONS],
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def cache(version, tmp_path_factory):
    """Shared, so that the standard library's stubs are analysed once."""
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "writes.py").write_text(WRITES)
    return tmp_path


@pytest.fixture
def mypy(version, cache, project):
    def run(settings, *words):
        (project / "pyproject.toml").write_text(settings)
        done = run_module(version, project, "mypy", *words, MYPY_CACHE_DIR=cache)
        assert not done.stderr
        return done.stdout

    return run


def test_the_intended_release_runs(version, mypy):
    assert mypy("", "--version").startswith("mypy 1.17.") == (version == "oldest")


def test_every_write_is_reported_without_torch_and_again_from_the_cache(mypy):
    first = mypy(WITHOUT_TORCH, "writes.py")
    assert errors(first) == EXPECTED
    assert first.count("ragged.repack") == len(EXPECTED)
    assert mypy(WITHOUT_TORCH, "writes.py") == first


def test_writes_are_still_reported_when_only_an_import_changed(mypy, project):
    source = "import other\n\nother.value._ragged_idx = 2  # !\n"
    (project / "user.py").write_text(source)
    for extra in ("", "more = 1\n"):
        (project / "other.py").write_text(f"from typing import Any\nvalue: Any\n{extra}")
        assert errors(mypy(WITHOUT_TORCH, "user.py")) == marked("user.py", source)


def test_a_file_can_disable_the_error_code(mypy, project):
    (project / "user.py").write_text('# mypy: disable-error-code="ragged-write"\nobject()._ragged_idx = 2\n')
    assert mypy(WITHOUT_TORCH, "user.py").startswith("Success")


def test_nothing_changes_until_the_plugin_is_enabled(mypy, project):
    source = "from typing import Any\n\nvalue: Any\nvalue._ragged_idx = 2  # !\n"
    (project / "user.py").write_text(source)
    assert mypy(WITHOUT_TORCH.replace(PLUGIN, ""), "user.py").startswith("Success")
    assert errors(mypy(WITHOUT_TORCH, "user.py")) == marked("user.py", source)


def test_every_write_is_reported_when_torch_is_installed_but_skipped(mypy):
    assert errors(mypy(STRICT + 'follow_imports = "skip"\n', "writes.py")) == EXPECTED


def test_torch_keeps_its_types_and_gains_the_jagged_members(mypy, project):
    (project / "typed.py").write_text(TYPED)
    expected = sorted(EXPECTED + marked("typed.py", TYPED))
    output = mypy(WITH_TORCH, "writes.py", "typed.py")
    assert errors(output) == expected
    assert 'Revealed type is "torch._tensor.Tensor"' in output

    # Now torch's classes come from the cache.
    for name in ("writes.py", "typed.py"):
        with (project / name).open("a") as file:
            file.write("# changed\n")
    assert errors(mypy(WITH_TORCH, "writes.py", "typed.py")) == expected


def test_the_daemon_follows_edits(version, project):
    def check():
        return errors(run_module(version, project, "mypy.dmypy", "run", "--timeout=60", "writes.py").stdout)

    (project / "pyproject.toml").write_text(WITHOUT_TORCH)
    (project / "other.py").write_text("value = 1\n")
    original = f"import other\n{WRITES}"
    edited = f"{original}\n\ndef late(t: Any) -> None:\n    t._ragged_idx = other.value  # !\n"
    (project / "writes.py").write_text(original)
    try:
        assert check() == marked("writes.py", original)
        (project / "writes.py").write_text(edited)
        assert check() == marked("writes.py", edited)
        (project / "other.py").write_text("value = 'changed'\n")
        assert check() == marked("writes.py", edited)
        (project / "writes.py").write_text("value = 1\n")
        assert check() == []
    finally:
        stopped = run_module(version, project, "mypy.dmypy", "stop")
    assert stopped.returncode == 0, stopped.stderr


def test_parallel_workers_report_every_write(project):
    (project / "pyproject.toml").write_text(WITHOUT_TORCH)
    assert errors(run_module("newest", project, "mypy", "--num-workers=2", "writes.py").stdout) == EXPECTED

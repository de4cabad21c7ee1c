"""What the wheel and the sdist hold, and that each way of installing works outside the checkout."""

import importlib.metadata
import shutil
import zipfile

import pytest
from overlays import REPO
from wheels import Release, run, site_packages, tracked_files

from batchpact.contracts.replay import PrioritizedSampler

PARTS = ["cli", "codemods", "contracts", "stubs", "triton_kernels"]


@pytest.fixture
def release(tmp_path_factory):
    return Release.of(tmp_path_factory)


@pytest.fixture(params=["wheel", "sdist", "git"])
def source(request):
    return request.param


def wheel_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_holds_every_source_file_and_nothing_else(release):
    metadata = f"batchpact-{importlib.metadata.version('batchpact')}.dist-info/"
    names = set(wheel_files(release.wheel))
    sources = {f"batchpact/{name}" for name in tracked_files() if name.split("/")[0] in PARTS}
    assert {name for name in names if not name.startswith(metadata)} == sources
    assert f"{metadata}licenses/LICENSE" in names
    # The root is a namespace, so each part has to declare its own types.
    assert {f"batchpact/{part}/py.typed" for part in PARTS} <= names


def test_the_sdist_holds_no_clutter(release, tmp_path):
    shutil.unpack_archive(release.sdist, tmp_path)
    assert list(tmp_path.glob("*/pyproject.toml"))
    assert not list(tmp_path.rglob("clutter*"))


def test_every_source_installs_the_files_of_the_wheel(release, source):
    packages = site_packages(release.install(source))
    built = wheel_files(release.wheel)
    installed = {
        path.relative_to(packages).as_posix(): path.read_bytes()
        for path in packages.glob("batchpact*/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    added_by_pip = ("/INSTALLER", "/RECORD", "/REQUESTED", "/direct_url.json")
    assert {name: data for name, data in installed.items() if not name.endswith(added_by_pip)} == {
        name: data for name, data in built.items() if not name.endswith(added_by_pip)
    }


def test_check_runs_without_torch(release, source, tmp_path):
    (tmp_path / "trainer.py").write_text('def retag(data):\n    data["position_ids"]._ragged_idx = 2\n')
    output = run(release.install(source) / "bin/batchpact", "check", "trainer.py", cwd=tmp_path, status=1)
    assert "trainer.py:2" in output
    assert "BP101" in output


def test_compare_per_runs_without_torch(release, source, tmp_path):
    for folder, seed in (("first", 0), ("again", 0), ("reseeded", 1)):
        sampler = PrioritizedSampler(16, seed=seed)
        sampler.add(16)
        sampler.sample(8)
        sampler.dump(tmp_path / folder, 0)
    command = [release.install(source) / "bin/batchpact", "compare-per", "first"]
    run(*command, "again", cwd=tmp_path)
    assert "Traceback" not in run(*command, "reseeded", cwd=tmp_path, status=1)


def test_importing_contracts_without_torch_names_the_install_command(release, source, tmp_path):
    python = release.install(source) / "bin/python"
    output = run(python, "-c", "import batchpact.contracts", cwd=tmp_path, status=1)
    assert "pip install" in output.splitlines()[-1]
    assert "batchpact[torch]" in output.splitlines()[-1]


def test_the_mypy_hook_without_mypy_names_the_install_command(release, tmp_path):
    output = run(release.install("wheel") / "bin/batchpact-mypy", ".", cwd=tmp_path, status=2)
    assert "pip install 'batchpact[mypy]'" in output


def test_an_example_runs_with_the_torch_extra(release, source, tmp_path):
    env = release.install(source)
    variables = {"PYTHONPATH": str(release.requirements("torch"))}
    example = shutil.copy(REPO / "examples/merge_rollouts.py", tmp_path)
    script = (
        f"import runpy; runpy.run_path({example!r}, run_name='__main__')\n"
        "import batchpact.contracts; print(batchpact.contracts.__file__)"
    )
    *printed, origin = run(env / "bin/python", "-c", script, cwd=tmp_path, **variables).splitlines()
    assert printed
    assert origin.startswith(str(site_packages(env)))

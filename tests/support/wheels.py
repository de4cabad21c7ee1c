"""Build batchpact from a clean copy of the tracked files, and install it outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from overlays import REPO
from packaging.requirements import Requirement

# What lies about in a developer's checkout, and belongs in no distribution.
CLUTTER = [
    ".venv/lib/clutter/__init__.py",
    "build/clutter/__init__.py",
    "clutter.py",
    "clutter/__init__.py",
    "contracts/__pycache__/clutter.pyc",
    "contracts/clutter.txt",
]


def plain_env():
    """The environment, less what would lead Python or git back to the checkout, plus an author for git."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env.pop("PYTHONPATH", None)
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    return env | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def run(*command, cwd, status=0, **variables):
    """Run a command, require that exit status, and return all that it printed."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=plain_env() | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == status, f"{command} exited {done.returncode}:\n{done.stdout}"
    return done.stdout


def tracked_files():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPO, text=True).split("\0")
    return [name for name in names if (REPO / name).is_file()]


@dataclass(frozen=True)
class Release:
    """The products of one test run. Each is made when first asked for, by one xdist worker for all."""

    folder: Path

    @classmethod
    def of(cls, tmp_path_factory):
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "release"
        folder.mkdir(exist_ok=True)
        return cls(folder)

    @property
    def repository(self):
        """A git repository of one commit, which holds the tracked files as they are now."""

        def make(folder):
            for name in tracked_files():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(REPO / name, folder / name)
            for words in (["init"], ["add", "--force", "."], ["commit", "--message", "Release"]):
                run("git", *words, cwd=folder)

        return self._once("repository", make)

    @property
    def wheel(self):
        return next(self._once("dist", self._build).glob("*.whl"))

    @property
    def sdist(self):
        return next(self._once("dist", self._build).glob("*.tar.gz"))

    def install(self, source):
        """A virtual environment with batchpact from "wheel", "sdist" or "git", and only what that requires.

        For an extra, put `requirements(extra)` on its PYTHONPATH.
        """

        def make(folder):
            venv.create(folder, symlinks=True)
            packages = site_packages(folder)
            (packages / "borrowed.pth").write_text(f"{self.requirements()}\n")
            target = f"git+{self.repository.as_uri()}" if source == "git" else getattr(self, source)
            pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
            options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
            run(*pip, *options, target, cwd=folder, PYTHONPATH=str(self._borrow("setuptools")))

        return self._once(f"env-{source}", make)

    def requirements(self, *extras):
        """A folder of all that the wheel requires with these extras, directly or not."""
        metadata = next(
            path for path in zipfile.Path(self.wheel).iterdir() if path.name.endswith(".dist-info")
        )
        pending = [(importlib.metadata.PathDistribution(metadata), extras)]
        seen = set()
        while pending:
            distribution, wanted = pending.pop()
            for need in map(Requirement, distribution.requires or []):
                applies = not need.marker or any(need.marker.evaluate({"extra": x}) for x in ("", *wanted))
                if applies and (key := (need.name, *sorted(need.extras))) not in seen:
                    seen.add(key)
                    pending.append((importlib.metadata.distribution(need.name), need.extras))
        return self._borrow(*sorted({name for name, *_ in seen}))

    def _build(self, folder):
        checkout = shutil.copytree(self.repository, folder / "checkout")
        for name in CLUTTER:
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (checkout / name).touch()
        options = ["--no-isolation", "--sdist", "--wheel", "--outdir", folder]
        run(sys.executable, "-m", "build", *options, checkout, cwd=folder)

    def _borrow(self, *names):
        """A folder of links to just these distributions: no download, and no editable install."""

        def make(folder):
            distributions = map(importlib.metadata.distribution, names)
            tops = {Path(d.locate_file(top)) for d in distributions for top in {f.parts[0] for f in d.files}}
            for top in tops:
                if top.name not in ("..", "__pycache__"):
                    (folder / top.name).symlink_to(top)

        return self._once(f"borrowed-{zlib.crc32(' '.join(names).encode()):x}", make)

    def _once(self, name, make):
        folder, done = self.folder / name, self.folder / f"{name}.done"
        with FileLock(self.folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder


def site_packages(env):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(env)}))

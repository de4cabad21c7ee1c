"""A folder of a project: the settings that hold in it, and the Python files below it."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from .patterns import Matcher, covers, ignored_by_git, matcher
from .requirements import required_names, text_of
from .settings import Settings, expand_codes, read_pyproject, settings_in, table

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_INSTALLED = ("site-packages", "dist-packages")
_NEVER_SOURCE = {".git", ".hg", ".tox", ".nox", ".eggs", ".venv", "__pycache__", "node_modules", *_INSTALLED}


class Folder:
    """A folder, linked to those above it as far as the top of its repository or of an installed package."""

    def __init__(self, path: Path, known: dict[Path, Folder]) -> None:
        self.path = path
        self._known = known
        known[path] = self

    def folder(self, path: Path) -> Folder:
        return self._known.get(path) or Folder(path, self._known)

    @cached_property
    def line(self) -> list[Folder]:
        """This folder, then each one above it."""
        above = self.path.parent
        top = above == self.path or above.name in _INSTALLED or self._has(".git")
        return [self] if top else [self, *self.folder(above).line]

    def _has(self, name: str) -> bool:
        return os.path.exists(self.path / name)

    @cached_property
    def _pyproject(self) -> dict[str, Any]:
        return read_pyproject(self.path / "pyproject.toml")

    @cached_property
    def own_settings(self) -> Settings | None:
        return settings_in(self._pyproject, self.path / "pyproject.toml")

    @cached_property
    def _configured(self) -> Folder | None:
        return next((each for each in self.line if each.own_settings is not None), None)

    @cached_property
    def settings(self) -> Settings:
        return (self._configured and self._configured.own_settings) or Settings()

    @cached_property
    def root(self) -> Folder | None:
        """The folder under which the consumers of a batch made here are looked for."""
        if self.line[-1]._has(".git") or self.line[-1].path.parent.name in _INSTALLED:
            return self._configured or self.line[-1]
        projects = [each for each in self.line if each._is_project]
        packages = [each for each in self.line if each._has("__init__.py")]
        return self._configured or next(iter(projects or packages[-1:]), None)

    @cached_property
    def _is_project(self) -> bool:
        return any(map(self._has, (*_PROJECT_FILES, "requirements.txt")))

    @cached_property
    def depends_on_batchpact(self) -> bool:
        """Whether the nearest project needs batchpact at run time. An extra or a dev group is not enough."""
        if self._is_project and "batchpact" in required_names(self.path, self._pyproject):
            return True
        tables = (table(self._pyproject, self.path, *names) for names in (["project"], ["tool", "poetry"]))
        packaged = any(tables) or any(map(self._has, _PROJECT_FILES[1:]))
        return not packaged and len(self.line) > 1 and self.line[1].depends_on_batchpact

    def ignored_codes(self, path: Path) -> set[str]:
        """Those that `per-file-ignores` lists for this file."""
        if self._configured is None:
            return set()
        relative = path.relative_to(self._configured.path).as_posix()
        return {
            code
            for matches, wanted, codes in self._configured._per_file
            if covers(matches, relative) == wanted
            for code in codes
        }

    @cached_property
    def _per_file(self) -> list[tuple[Matcher, bool, set[str]]]:
        """As in ruff, `!` before a pattern means all the files that it does not match."""
        listed = self.settings.per_file_ignores
        origin = self.path / "pyproject.toml"
        return [
            (matcher([glob.removeprefix("!")], origin), glob[:1] != "!", expand_codes(codes))
            for glob, codes in listed
        ]

    def declares(self, path: Path, function: str) -> bool:
        """Whether a `producers` glob names this function: as `files`, `files::function` or `function`."""
        if self._configured is None or not self.settings.producers:
            return False
        relative = path.relative_to(self._configured.path)
        spellings = (
            function,
            function.rpartition(".")[2],
            ".".join([*relative.with_suffix("").parts, function]),
        )
        for (files, separator, name), matches in self._configured._producers:
            named = any(fnmatch.fnmatchcase(each, name or files) for each in spellings)
            in_files = covers(matches, relative.as_posix())
            if (in_files and named) if separator else (in_files or named):
                return True
        return False

    @cached_property
    def _producers(self) -> list[tuple[tuple[str, str, str], Matcher]]:
        globs = [each.partition("::") for each in self.settings.producers]
        return [(glob, matcher(glob[:1], self.path / "pyproject.toml")) for glob in globs]

    @cached_property
    def _excluded(self) -> Matcher | None:
        patterns = self.own_settings.exclude if self.own_settings else ()
        return matcher(patterns, self.path / "pyproject.toml") if patterns else None

    @cached_property
    def _ignored_by_git(self) -> frozenset[str] | None:
        is_a_repository = self._has(".git/HEAD") or os.path.isfile(self.path / ".git")
        return ignored_by_git(self.path) if is_a_repository else None

    @cached_property
    def _ignored(self) -> Matcher | None:
        """What is ignored below here: git's answer at the top of a repository, else this `.gitignore`."""
        top = self.line[-1]
        if (listed := top._ignored_by_git) is not None:
            return (lambda path: os.path.normpath(self.path / path) in listed) if top is self else None
        lines = text_of(self.path / ".gitignore").splitlines()
        return matcher(lines, None) if lines else None

    def excludes(self, path: Path) -> bool:
        # Outermost first, since the pyproject.toml of what is excluded may be a template, and no TOML.
        return any(_covers(each._excluded, each, path, "") for each in reversed(self.line))

    def python_files(self, *, with_excluded: bool = False) -> Iterator[str | OSError]:
        """The files below, as strings since a `Path` is slow to make, or the error for an unlistable folder.

        This folder was asked for by name, so patterns that would hide all of it are set aside.
        """
        lifted = {
            matches
            for each in self.line[1:]
            for matches in (each._excluded, each._ignored)
            if _covers(matches, each, self.path, "/")
        }
        return self._walk(lifted, with_excluded, named=True)

    def _walk(
        self, lifted: set[Matcher | None], with_excluded: bool, *, named: bool
    ) -> Iterator[str | OSError]:
        try:
            entries = sorted(os.scandir(self.path), key=lambda entry: entry.name)
        except OSError as error:
            yield error
            return
        if not named and any(entry.name == "pyvenv.cfg" for entry in entries):
            return
        ignoring = self._asking(lambda each: each._ignored, lifted)
        excluding = [] if with_excluded else self._asking(lambda each: each._excluded, lifted)
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (entry.name not in _NEVER_SOURCE if is_folder else _is_source(entry)):
                continue
            name = f"{entry.name}/" if is_folder else entry.name
            if any(matches(start + name) for matches, start in excluding):
                continue
            verdicts = (matches(start + name) for matches, start in ignoring)
            if next((verdict for verdict in verdicts if verdict is not None), False):
                continue
            if is_folder:
                yield from self.folder(self.path / entry.name)._walk(lifted, with_excluded, named=False)
            else:
                yield entry.path

    def _asking(
        self, patterns_of: Callable[[Folder], Matcher | None], lifted: set[Matcher | None]
    ) -> list[tuple[Matcher, str]]:
        """The patterns that have a say here, nearest first, each with the way from its folder to this one."""
        return [
            (matches, "".join(f"{part}/" for part in self.path.parts[len(each.path.parts) :]))
            for each in self.line
            if (matches := patterns_of(each)) and matches not in lifted
        ]


def _is_source(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere, or to itself, counts, so that it is reported."""
    return entry.name.endswith(".py") and (os.path.isfile(entry) or not os.path.exists(entry))


def _covers(matches: Matcher | None, home: Folder, path: Path, ending: str) -> bool:
    return matches is not None and covers(matches, path.relative_to(home.path).as_posix() + ending)

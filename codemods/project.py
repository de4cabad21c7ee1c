"""What surrounds a file: its project's settings, ignore files and declared dependencies."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .rules import RULES

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_INSTALLED = ("site-packages", "dist-packages")
_NEVER_SOURCE = {".git", ".hg", ".tox", ".nox", ".eggs", ".venv", "__pycache__", "node_modules", *_INSTALLED}
_REQUIREMENT = r"""(?im)(?:^|["'])[ \t]*batchpact(?![\w.-])(?![ \t]+\w)|#egg=batchpact\b"""

Matcher = Callable[[str], bool | None]
"""True if the patterns match a relative path, False if a `!` pattern lets it back in, else None."""


class ConfigError(Exception):
    """A setting or an option is wrong. The message says which and where."""


class Settings(NamedTuple):
    """The `[tool.batchpact]` table."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    producers: tuple[str, ...] = ()


def expand_codes(prefixes: tuple[str, ...]) -> set[str]:
    """The rules named by codes, or by their beginnings such as `BP2`."""
    for prefix in prefixes:
        if not prefix or not any(code.startswith(prefix.upper()) for code in RULES):
            raise ConfigError(f"no rule has the code {prefix!r}; the codes are {', '.join(RULES)}")
    return {code for code in RULES if code.startswith(tuple(map(str.upper, prefixes)))}


def _matcher(patterns: tuple[str, ...], origin: Path) -> Matcher:
    import pathspec  # slow to import, and not needed for a single file in a project without globs

    try:
        spec = pathspec.GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None
    return lambda path: spec.check_file(path).include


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
        top = above == self.path or above.name in _INSTALLED or (self.path / ".git").exists()
        return [self] if top else [self, *self.folder(above).line]

    @cached_property
    def _pyproject(self) -> dict[str, Any]:
        path = self.path / "pyproject.toml"
        try:
            return _toml(path.read_text("utf-8-sig")) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path}: {error}") from None

    @cached_property
    def own_settings(self) -> Settings | None:
        table = self._pyproject.get("tool", {}).get("batchpact")
        if table is None:
            return None
        where = f"{self.path / 'pyproject.toml'}: [tool.batchpact]"
        if not isinstance(table, dict):
            raise ConfigError(f"{where} must be a table")
        for name, value in table.items():
            if name not in Settings._fields:
                raise ConfigError(f"{where} has no setting {name!r}; it has {', '.join(Settings._fields)}")
            if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
                raise ConfigError(f"{where} {name} must be a list of strings, not {value!r}")
        settings = Settings(**{name: tuple(value) for name, value in table.items()})
        try:
            expand_codes(settings.select + settings.ignore)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        return settings

    @cached_property
    def _configured(self) -> Folder | None:
        return next((each for each in self.line if each.own_settings is not None), None)

    @cached_property
    def settings(self) -> Settings:
        return (self._configured and self._configured.own_settings) or Settings()

    @cached_property
    def root(self) -> Folder | None:
        """The folder under which the consumers of a batch made here are looked for."""
        if (self.line[-1].path / ".git").exists() or self.line[-1].path.parent.name in _INSTALLED:
            return self._configured or self.line[-1]
        projects = [each for each in self.line if each._is_project]
        packages = [each for each in self.line if (each.path / "__init__.py").exists()]
        return self._configured or next(iter(projects or packages[-1:]), None)

    @cached_property
    def _is_project(self) -> bool:
        return any((self.path / name).is_file() for name in (*_PROJECT_FILES, "requirements.txt"))

    @cached_property
    def depends_on_batchpact(self) -> bool:
        """Whether the nearest project needs batchpact at run time. An extra or a dev group is not enough."""
        if not self._is_project:
            return len(self.line) > 1 and self.line[1].depends_on_batchpact
        project = self._pyproject.get("project", {})
        poetry = self._pyproject.get("tool", {}).get("poetry", {}).get("dependencies", {})
        listed = [str(project.get("name", "")), *map(str, project.get("dependencies", ())), *poetry]
        listed += [_uncommented(self.path / "requirements.txt"), *_install_requires(self.path)]
        if any(re.search(_REQUIREMENT, each) for each in listed):
            return True
        packaged = project or poetry or any((self.path / name).is_file() for name in _PROJECT_FILES[1:])
        return not packaged and len(self.line) > 1 and self.line[1].depends_on_batchpact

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
            in_files = matches(relative.as_posix())
            if (in_files and named) if separator else (in_files or named):
                return True
        return False

    @cached_property
    def _producers(self) -> list[tuple[tuple[str, str, str], Matcher]]:
        globs = [each.partition("::") for each in self.settings.producers]
        return [(glob, _matcher(glob[:1], self.path / "pyproject.toml")) for glob in globs]

    @cached_property
    def _excluded(self) -> Matcher | None:
        patterns = self.own_settings.exclude if self.own_settings else ()
        return _matcher(patterns, self.path / "pyproject.toml") if patterns else None

    @cached_property
    def _ignored(self) -> Matcher | None:
        lines = _text(os.path.join(self.path, ".gitignore")).splitlines()
        # git passes over a pattern that ends in a backslash, where pathspec would raise.
        valid = tuple(
            line for line in lines if line.strip() not in ("", "!") and not line.rstrip().endswith("\\")
        )
        return _matcher(valid, self.path / ".gitignore") if valid else None

    def excludes(self, path: Path) -> bool:
        return any(_says(each._excluded, each, path, "") for each in self.line)

    def python_files(self, *, with_excluded: bool = False) -> Iterator[str | OSError]:
        """The files below, as strings since a `Path` is slow to make, or the error for an unlistable folder.

        This folder was asked for by name, so patterns that would hide all of it are set aside.
        """
        lifted = {
            matcher
            for each in self.line[1:]
            for matcher in (each._excluded, each._ignored)
            if _says(matcher, each, self.path, "/")
        }
        return self._walk(lifted, with_excluded)

    def _walk(
        self, lifted: set[Matcher | None], with_excluded: bool, above: Folder | None = None
    ) -> Iterator[str | OSError]:
        try:
            entries = sorted(os.scandir(self.path), key=lambda entry: entry.name)
        except OSError as error:
            yield error
            return
        names = {entry.name for entry in entries}
        if above:
            if "pyvenv.cfg" in names:
                return
            # The listing tells what would otherwise be asked of the disk in every folder.
            if ".git" not in names:
                self.line = [self, *above.line]
            if ".gitignore" not in names:
                self._ignored = None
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
                yield from self.folder(self.path / entry.name)._walk(lifted, with_excluded, self)
            else:
                yield entry.path

    def _asking(
        self, patterns_of: Callable[[Folder], Matcher | None], lifted: set[Matcher | None]
    ) -> list[tuple[Matcher, str]]:
        """The patterns that have a say here, nearest first, each with the way from its folder to this one."""
        return [
            (matcher, "".join(f"{part}/" for part in self.path.parts[len(each.path.parts) :]))
            for each in self.line
            if (matcher := patterns_of(each)) and matcher not in lifted
        ]


def _is_source(entry: os.DirEntry[str]) -> bool:
    """A link that leads nowhere counts, so that it is reported."""
    return entry.name.endswith(".py") and (entry.is_file() or not os.path.exists(entry))


def _says(matcher: Matcher | None, home: Folder, path: Path, ending: str) -> bool | None:
    return matcher(path.relative_to(home.path).as_posix() + ending) if matcher else None


def _toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _text(path: Path | str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _uncommented(path: Path) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", _text(path))


def _install_requires(folder: Path) -> list[str]:
    script, declarative = (_uncommented(folder / name) for name in ("setup.py", "setup.cfg"))
    variables = "|".join(["install_requires", *re.findall(r"install_requires\s*=\s*(\w+)", script)])
    listed = re.findall(rf"(?s)\b(?:{variables})\s*=\s*\[(.*?)\]\s*[,)\n]", script)
    return listed + re.findall(r"(?m)^install_requires\s*=(.*(?:\n[ \t]+.*)*)", declarative)

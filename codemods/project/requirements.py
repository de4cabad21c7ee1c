"""The packages that a project says it needs at run time. Extras and development groups are not among them."""

from __future__ import annotations

import ast
import configparser
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..analysis.scope import Module
from ..analysis.syntax import argument, string
from ..source import SourceError, read
from .settings import table


def required_names(folder: Path, pyproject: dict[str, Any]) -> set[str]:
    """In their canonical spelling, and with the project's own."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    names = set()
    for line in _requirements(folder, pyproject):
        egg = re.search(r"#egg=([\w.-]+)", line)
        with contextlib.suppress(InvalidRequirement):  # an option of pip's, or a path
            needed = Requirement(egg[1] if egg else re.split(r"\s(?:#|--|\\)", line)[0].strip())
            if not (needed.marker and "extra" in str(needed.marker)):
                names.add(str(canonicalize_name(needed.name)))
    return names


def text_of(path: Path) -> str:
    """Empty if it can't be read."""
    try:
        return path.read_text("utf-8-sig", "replace")
    except OSError:
        return ""


def _requirements(folder: Path, pyproject: dict[str, Any]) -> Iterator[str]:
    path = folder / "pyproject.toml"
    project = table(pyproject, path, "project") or {}
    listed = project.get("dependencies")
    yield from map(str, [project.get("name", ""), *(listed if isinstance(listed, list) else ())])
    for name, options in (table(pyproject, path, "tool", "poetry", "dependencies") or {}).items():
        if not (isinstance(options, dict) and options.get("optional")):
            yield name
    yield from text_of(folder / "requirements.txt").splitlines()
    with contextlib.suppress(configparser.Error):
        declarative = configparser.ConfigParser(interpolation=None)
        declarative.read_string(text_of(folder / "setup.cfg"))
        yield from declarative.get("options", "install_requires").splitlines()
    with contextlib.suppress(SourceError):
        script = Module(folder / "setup.py", read(folder / "setup.py")).scopes[0]
        for call in script.all(ast.Call):
            if given := argument(call, None, "install_requires"):
                yield from filter(None, map(string, getattr(script.resolve(given), "elts", ())))

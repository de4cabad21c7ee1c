"""The `[tool.batchpact]` table, and the rule codes that it and the options name."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..rules import RULES

_LISTS = ("select", "extend-select", "ignore", "exclude", "producers")


class ConfigError(Exception):
    """A setting or an option is wrong. The message says which and where."""


class Settings(NamedTuple):
    select: tuple[str, ...] = ()
    extend_select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    producers: tuple[str, ...] = ()
    per_file_ignores: tuple[tuple[str, tuple[str, ...]], ...] = ()
    baseline: Path | None = None


def expand_codes(prefixes: tuple[str, ...]) -> set[str]:
    """The rules named by codes, or by their beginnings such as `BP2`."""
    for prefix in prefixes:
        if not prefix or not any(code.startswith(prefix.upper()) for code in RULES):
            raise ConfigError(f"no rule has the code {prefix!r}; the codes are {', '.join(RULES)}")
    return {code for code in RULES if code.startswith(tuple(map(str.upper, prefixes)))}


def read_pyproject(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not os.path.isfile(path):
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def table(document: dict[str, Any], path: Path, *names: str) -> dict[str, Any] | None:
    """The table at `[a.b.c]`, if the file has one."""
    found: Any = document
    for depth, name in enumerate(names, 1):
        if (found := found.get(name)) is None:
            return None
        if not isinstance(found, dict):
            raise ConfigError(f"{path}: [{'.'.join(names[:depth])}] must be a table, not {found!r}")
    return dict(found)


def settings_in(document: dict[str, Any], path: Path) -> Settings | None:
    given = table(document, path, "tool", "batchpact")
    if given is None:
        return None
    where = f"{path}: [tool.batchpact]"

    def strings(name: str, value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise ConfigError(f"{where} {name} must be a list of strings, not {value!r}")
        return tuple(value)

    known = [name.replace("_", "-") for name in Settings._fields]
    if unknown := [name for name in given if name not in known]:
        raise ConfigError(f"{where} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    baseline = given.get("baseline")
    if baseline is not None and not (isinstance(baseline, str) and baseline and "\0" not in baseline):
        raise ConfigError(f"{where} baseline must be the name of a file, not {baseline!r}")
    per_file = table(document, path, "tool", "batchpact", "per-file-ignores") or {}
    ignores = tuple((glob, strings(f"per-file-ignores {glob!r}", codes)) for glob, codes in per_file.items())
    select, extend, ignore, exclude, producers = (strings(name, given.get(name, [])) for name in _LISTS)
    try:
        expand_codes((*select, *extend, *ignore, *(code for _, codes in ignores for code in codes)))
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    return Settings(
        select, extend, ignore, exclude, producers, ignores, path.parent / baseline if baseline else None
    )

"""Which paths git ignores, and patterns that are written as in `.gitignore`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .settings import ConfigError

Matcher = Callable[[str], bool | None]
"""True if the patterns match a relative path, False if a `!` pattern lets it back in, else None.

A folder's path ends in `/`.
"""

# A hook inherits these from the commit under way, and they may name another repository.
_OF_THE_CALLER = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def ignored_by_git(top: Path) -> frozenset[str] | None:
    """The absolute paths of a repository's ignored files and folders, or None if git can't say."""
    import subprocess

    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    # A repository's own settings could otherwise make git start a program.
    command = ["git", "-c", "core.fsmonitor=false", "--git-dir=.git", "--work-tree=.", *listing]
    environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_CALLER}
    try:
        done = subprocess.run(
            command, cwd=top, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return frozenset(os.path.normpath(top / name) for name in os.fsdecode(done.stdout).split("\0") if name)


def matcher(patterns: Iterable[str], origin: Path | None) -> Matcher:
    """A wrong pattern is an error in the settings at `origin`. With none, it matches nothing, as in git."""
    import pathspec  # slow to import, and not needed for a single file in a project without globs

    compiled = []
    for pattern in patterns:
        only_folders = pattern.rstrip().endswith("/")
        line = pattern.rstrip()[:-1] if only_folders else pattern
        if origin:  # git would match nothing with `./tests`
            line = re.sub(r"^(!?)\./", r"\1/", line)
        try:
            parsed = pathspec.GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error) as error:
            if origin:
                raise ConfigError(f"{origin}: {pattern!r} is no pattern: {error}") from None
            continue
        compiled += [(each.regex, each.include, only_folders) for each in parsed if each.include is not None]

    def matches(path: str) -> bool | None:
        for regex, include, only_folders in reversed(compiled):
            found = regex.search(path.rstrip("/")) if path.endswith("/") or not only_folders else None
            # pathspec marks a match of a folder above the path, which has no say here.
            if found and not found.groupdict().get("ps_d"):
                return bool(include)
        return None

    return matches


def covers(matches: Matcher, path: str) -> bool:
    """Whether the patterns match this path or a folder above it."""
    ends = [place + 1 for place, character in enumerate(path) if character == "/"]
    return any(matches(path[:end]) for end in (*ends, len(path)))

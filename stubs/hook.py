"""The `batchpact-mypy` command: mypy with settings of its own, reporting only `ragged-write`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .isolated import Write

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 when clean, 1 for findings, 2 if a file could not be checked."""
    parser = argparse.ArgumentParser(
        prog="batchpact-mypy",
        description="Report writes to _ragged_idx. The project's own mypy settings are not read.",
    )
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="Python files, or folders of them"
    )
    paths = parser.parse_args(argv).paths
    if importlib.util.find_spec("mypy") is None:
        print("batchpact-mypy needs mypy: pip install 'batchpact[mypy]'", file=sys.stderr)
        return 2

    suspects: dict[str, str] = {}
    failures: list[str] = []
    for path in _python_files(paths):
        try:
            source = path.read_bytes()
            # Most commits never mention the attribute, and so never pay for importing mypy.
            if b"_ragged_idx" in source:
                suspects[str(path)] = importlib.util.decode_source(source)
        except OSError as error:
            failures.append(f"{path}: error: {error.strerror}")
        except (SyntaxError, UnicodeError) as error:
            failures.append(f"{path}: error: Cannot decode file: {error}")

    findings: list[Write] = []
    if suspects:
        from ..codemods.project.settings import ConfigError
        from .isolated import check_sources

        findings, blockers = check_sources(suspects)
        failures += blockers
        try:
            known = {path: _lines_in_the_baseline(path) for path in {each.path for each in findings}}
            findings = [each for each in findings if each.line not in known[each.path]]
        except ConfigError as error:
            failures.append(f"error: {error}")
    for finding in findings:
        print(finding)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 2 if failures else 1 if findings else 0


def _lines_in_the_baseline(name: str) -> set[int]:
    """Those whose writes the project's `baseline` setting has accepted."""
    from ..codemods.source import SourceError
    from ..codemods.workspace import Workspace

    path = Path(os.path.abspath(name))
    workspace = Workspace([path], select=("BP101",))
    try:
        found = workspace.check(path) if workspace.baseline_path(path) else []
    except SourceError:  # then no finding of it can be in a baseline
        return set()
    return {each.line for each in found} - {each.line for each in workspace.unexcused(path, found)}


def _python_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not _is_foreign(Path(folder, name)))
            yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _is_foreign(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.name in ("site-packages", "node_modules")

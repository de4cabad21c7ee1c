"""The `batchpact-mypy` command: mypy with settings of its own, reporting only `ragged-write`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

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

    findings: list[str] = []
    if suspects:
        from .isolated import check_sources

        findings, blockers = check_sources(suspects)
        failures += blockers
    for finding in findings:
        print(finding)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 2 if failures else 1 if findings else 0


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

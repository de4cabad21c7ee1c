"""The mypy hook on one file, as pre-commit runs it: a new process each time, with a warm cache."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Result, race

HOOK = Path(sys.executable).with_name("batchpact-mypy")
# Files of verl, and the lines on which each writes `_ragged_idx`.
FILES = {"utils/tensordict_utils.py": [181, 915], "protocol.py": []}


def run() -> Iterator[Result]:
    verl = Path(str(importlib.metadata.distribution("verl").locate_file("verl")))
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in FILES.items():

            def hook(path: Path = verl / name, expected: list[int] = lines) -> None:
                done = subprocess.run([HOOK, path], cwd=folder, capture_output=True, text=True, check=False)
                found = [int(line.removeprefix(str(path)).split(":")[1]) for line in done.stdout.splitlines()]
                if found != expected or done.stderr:
                    raise RuntimeError(f"expected lines {expected}, got:\n{done.stdout}{done.stderr}")

            seconds = race({"hook": hook}, rounds=5)["hook"]
            detail = f"{len(lines)} writes" if lines else "no mention of `_ragged_idx`"
            yield Result(
                f"`batchpact-mypy`, warm, on verl's `{name}`", "", seconds, "s", at_most=2, detail=detail
            )

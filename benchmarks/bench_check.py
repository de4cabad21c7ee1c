"""`batchpact check` as a user runs it, start-up included, on verl's source."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import Result, duration, race

CHECK = [Path(sysconfig.get_path("scripts"), "batchpact"), "check"]
PARSE = """
import ast, pathlib, sys
paths = list(pathlib.Path(sys.argv[1]).rglob("*.py"))
for path in paths:
    ast.parse(path.read_bytes())
print(f"in {len(paths)} files", file=sys.stderr)
"""
SINGLE_FILES = {
    "protocol.py": "with findings",
    "trainer/ppo/core_algos.py": "clean",
    "experimental/agent_loop/agent_loop.py": "with a fix whose readers are sought in the whole package",
}


def run() -> Iterator[Result]:
    verl = Path(importlib.util.find_spec("verl").origin).parent
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, whatever this environment says.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}

        def command(start: list[str | Path], path: Path) -> Callable[[], str]:
            def call() -> str:
                arguments = [*start, path]
                done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
                if done.returncode > 1 or "Traceback" in done.stderr:
                    raise RuntimeError(done.stderr)
                return done.stderr.strip()

            return call

        check, parse = command(CHECK, verl), command([sys.executable, "-c", PARSE], verl)
        if (files := parse()) not in check():
            raise RuntimeError("the two did not read the same files")
        contenders = {"check": check, "parse": parse}
        if taskset := shutil.which("taskset"):
            contenders["one core"] = command([taskset, "-c", str(min(os.sched_getaffinity(0))), *CHECK], verl)
        times = race(contenders, rounds=5)
        detail = f"{duration(times['check'])} against {duration(times['parse'])}, {files}"
        ratio = times["check"] / times["parse"]
        yield Result("time of `check` over verl", "`ast.parse` of its files", ratio, at_most=3, detail=detail)
        if alone := times.get("one core"):
            yield Result(
                "the same on one core",
                "`ast.parse` of its files",
                alone / times["parse"],
                detail=duration(alone),
            )

        times = race({name: command(CHECK, verl / name) for name in SINGLE_FILES}, rounds=7)
        for name, kind in SINGLE_FILES.items():
            lines = len((verl / name).read_bytes().splitlines())
            detail = f"{name}, {lines} lines"
            yield Result(
                f"`check` of one file, {kind}", "", times[name], unit="s", at_most=0.3, detail=detail
            )

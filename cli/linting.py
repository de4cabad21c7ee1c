"""What `check` and `fix` share: their options, and going through the files."""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, TypeVar

from ..codemods.project.settings import ConfigError
from ..codemods.source import MAX_BYTES, SourceError
from ..codemods.workspace import Workspace
from . import RARELY
from .processes import mapped
from .reports import printable, shown

_Result = TypeVar("_Result")
_QUIET_SECONDS = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders, or - for stdin (default: .)"
    )
    for name, meaning in (("select", "run only"), ("extend-select", "also run"), ("ignore", "leave out")):
        parser.add_argument(
            f"--{name}",
            metavar="CODES",
            action="extend",
            type=lambda codes: codes.replace(",", " ").split(),
            default=[],
            help=f"{meaning} these rules, such as BP101,BP2",
        )
    parser.add_argument(
        "--baseline", metavar="FILE", type=Path, help="pass over the findings that are in FILE"
    )
    parser.add_argument("--stdin-filename", metavar="PATH", help="the file that stdin stands for")


def reporting_errors(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run a command, turning a wrong setting or a failed write into a message and exit status 2."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Syntax trees are millions of objects, which the collector would walk over and over.
    thresholds = gc.get_threshold()
    gc.set_threshold(RARELY, *thresholds[1:])
    try:
        status = run(args)
        sys.stdout.flush()
        return status
    except ConfigError as error:
        _complain(str(error))
        return 2
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            _discard(sys.stderr)
            return 1
        _complain(f"{error.filename or 'input or output'}: {error.strerror}")
        return 2
    finally:
        gc.set_threshold(*thresholds)


def _complain(message: str) -> None:
    try:
        print(f"error: {printable(message)}", file=sys.stderr)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """What a stream could not write would otherwise fail again when Python exits."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Run:
    """The files named on the command line, and those that could not be done."""

    def __init__(self, args: argparse.Namespace) -> None:
        names = args.paths or ["-" if args.stdin_filename else "."]
        self.from_stdin = "-" in names
        if (self.from_stdin or args.stdin_filename) and names != ["-"]:
            raise ConfigError("stdin can't be combined with other paths")
        paths = [Path(args.stdin_filename or "-")] if self.from_stdin else list(map(Path, names))
        self.workspace = Workspace(
            paths,
            select=tuple(args.select),
            extend_select=tuple(args.extend_select),
            ignore=tuple(args.ignore),
            baseline=args.baseline,
        )
        self.problems = list(self.workspace.problems)
        self.stdin = sys.stdin.buffer.read() if self.from_stdin else b""
        if self.from_stdin:
            self.workspace.supply(Path(os.path.abspath(paths[0])), self.stdin[: MAX_BYTES + 1])

    def each(
        self, work: Callable[[Path], _Result], *, shared: bool = False
    ) -> Iterator[tuple[Path, _Result]]:
        """Do the work on every file, `shared` among processes if asked. A failure costs only its own file."""

        def attempt(path: Path) -> _Result | SourceError:
            try:
                return work(path)
            except SourceError as error:
                return error
            except ConfigError:
                raise
            except Exception as error:
                return SourceError(f"batchpact failed on it; please report this: {error!r}")

        files = self.workspace.files
        progress = _Progress(len(files))
        results = mapped(attempt, files) if shared else map(attempt, files)
        try:
            for done, path in enumerate(files):
                progress.show(done)
                if isinstance(result := next(results), SourceError):
                    self.problems.append((path, str(result)))
                else:
                    yield path, result
            next(results, None)  # lets the processes end
        finally:
            progress.clear()

    def finish(self, summary: str, *, found: bool) -> int:
        """Print the problems and the summary, and give the exit status."""
        sys.stdout.flush()
        for path, cause in self.problems:
            _complain(f"{shown(path)}: {cause}")
        if not (self.workspace.files or self.workspace.excluded or self.problems):
            print("warning: no Python file was checked; see `.gitignore` and `exclude`", file=sys.stderr)
        if self.workspace.excluded:
            summary += f" {len(self.workspace.excluded)} excluded by [tool.batchpact]."
        if self.problems:
            summary += f" {len(self.problems)} could not be done."
        print(printable(summary), file=sys.stderr)
        return 2 if self.problems else int(found)


class _Progress:
    """A counter on a terminal, once a run has gone on long enough to want one."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.due = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else float("inf")
        self.visible = False

    def show(self, done: int) -> None:
        if time.monotonic() >= self.due:
            print(f"\r{done}/{self.total} files", end="", file=sys.stderr, flush=True)
            self.due, self.visible = time.monotonic() + 0.1, True

    def clear(self) -> None:
        if self.visible:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

"""Dispatch to one subcommand, importing only that one.

A subcommand is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

from . import RARELY

COMMANDS = {
    "run": "run a command with its trainer's batches checked",
    "report": "say what a run found",
    "infer": "print contracts for the batches that a run saw",
    "annotate": "write those contracts into your source",
    "check": "find hazardous batch producers",
    "fix": "rewrite hazardous batch producers",
    "rule": "explain a rule, or list them all",
    "compare-per": "explain where two prioritized replay runs diverge",
    "doctor": "show versions and run every kernel against the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 when clean, 1 for findings or a divergence, 2 for bad input or usage."""
    if argv is not None:
        return _run(list(argv))
    # The process is ours and short. Collecting garbage would take a tenth of it, most of that at its end.
    gc.set_threshold(RARELY, *gc.get_threshold()[1:])
    status = _run(sys.argv[1:])
    gc.freeze()
    return status


def _formatter(prog: str) -> argparse.HelpFormatter:
    """argparse makes one for each argument, and would import shutil and three compressors for the width."""
    return argparse.HelpFormatter(prog, width=100)


class _Version(argparse.Action):
    """Looks the version up only when asked, since importlib.metadata is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *parsed: object) -> None:
        from .linting import reporting_errors

        parser.exit(reporting_errors(_print_version, argparse.Namespace()))


def _print_version(args: argparse.Namespace) -> int:
    print(f"batchpact {importlib.import_module('importlib.metadata').version('batchpact')}")
    return 0


def _run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="batchpact", description="Contracts for the batches of RL trainers.", formatter_class=_formatter
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    named = [name for name in COMMANDS if words[:1] == [name]]
    for name in named or COMMANDS:
        subparser = commands.add_parser(
            name, help=COMMANDS[name], description=COMMANDS[name], formatter_class=_formatter
        )
        if named:
            module = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(words)
    status: int = args.run(args)
    return status

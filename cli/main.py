"""Dispatch to one subcommand, importing only that one.

A subcommand is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "check": "find hazardous batch producers",
    "fix": "rewrite hazardous batch producers",
    "rule": "explain a rule, or list them all",
    "compare-per": "explain where two prioritized replay runs diverge",
    "doctor": "show versions and run every kernel against the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 when clean, 1 for findings or a divergence, 2 for bad input or usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="batchpact", description="Contracts for the batches of RL trainers."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(words)
    status: int = args.run(args)
    if argv is None:
        gc.freeze()  # the process is about to end, and need not spend a tenth of a short run on tidying up
    return status

"""`batchpact fix`: rewrite hazardous batch producers."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..codemods.workspace import Fixed
from . import linting, reports, rewriting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    linting.add_arguments(parser)
    parser.add_argument("--diff", action="store_true", help="print a patch and change no file")
    parser.add_argument(
        "--unsafe-fixes", action="store_true", help="also make the fixes that could break other code"
    )


def run(args: argparse.Namespace) -> int:
    return linting.reporting_errors(_fix, args)


def _fix(args: argparse.Namespace) -> int:
    session = linting.Run(args)
    workspace = session.workspace
    in_place = not (args.diff or session.from_stdin)

    def fix(path: Path) -> Fixed:
        fixed = workspace.fix(path, unsafe=args.unsafe_fixes)
        if fixed.applied and in_place:
            rewriting.write(path, workspace.contents(path), fixed.data)
        return fixed

    results = dict(session.each(fix))
    changed = {path: fixed for path, fixed in results.items() if fixed.applied}
    if args.diff:
        for path, fixed in changed.items():
            sys.stdout.buffer.write(rewriting.patch(path, workspace.contents(path), fixed.data))
    elif session.from_stdin:
        # An editor replaces its buffer with this, so a file that can't be fixed goes back as it came.
        sys.stdout.buffer.write(next((fixed.data for fixed in results.values()), session.stdin))
    remaining = [finding for fixed in results.values() for finding in fixed.remaining]
    sys.stdout.flush()
    (sys.stdout if in_place else sys.stderr).write(reports.text(remaining))
    applied = reports.counted(sum(fixed.applied for fixed in changed.values()), "fix")
    summary = f"{'Would make' if args.diff else 'Made'} {applied} in {reports.counted(len(changed), 'file')}."
    if remaining:
        summary += f" {reports.counted(len(remaining), 'finding')} left.{reports.fix_hint(remaining)}"
    return session.finish(summary, found=bool(remaining or (args.diff and changed)))

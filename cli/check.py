"""`batchpact check`: find hazardous batch producers."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..codemods.findings import Finding
from ..codemods.project import ConfigError
from . import linting
from .reports import FORMATS, counted, fix_hint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    linting.add_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument(
        "--baseline", metavar="FILE", type=Path, help="report only findings that are not in FILE"
    )
    parser.add_argument(
        "--update-baseline", action="store_true", help="write the present findings to that FILE"
    )


def run(args: argparse.Namespace) -> int:
    return linting.reporting_errors(_check, args)


def _check(args: argparse.Namespace) -> int:
    if args.update_baseline and not args.baseline:
        raise ConfigError("--update-baseline needs --baseline FILE")
    baseline = None
    if args.baseline:
        from ..codemods.baseline import Baseline

        baseline = Baseline(args.baseline, must_exist=not args.update_baseline)
    session = linting.Run(args)

    def check(path: Path) -> list[Finding]:
        return [finding._replace(edits=()) for finding in session.workspace.check(path)]  # trees pickle badly

    checked = dict(session.each(check, shared=True))
    findings = [finding for each in checked.values() for finding in each]
    if baseline and args.update_baseline:
        try:
            baseline.update(checked, findings)
        except OSError as error:
            raise ConfigError(f"{args.baseline} can't be written: {error.strerror}") from None
        return session.finish(f"Wrote {counted(len(findings), 'finding')} to {args.baseline}.", found=False)
    new = baseline.new(findings) if baseline else findings
    sys.stdout.write(FORMATS[args.format](new, session.problems))
    summary = f"{counted(len(new), 'finding')} in {counted(len(checked), 'file')}."
    if len(new) < len(findings):
        summary += f" {len(findings) - len(new)} more in the baseline."
    return session.finish(summary + fix_hint(new), found=bool(new))

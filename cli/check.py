"""`batchpact check`: find hazardous batch producers."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..codemods.baseline import Baseline
from ..codemods.findings import Finding
from ..codemods.project.settings import ConfigError
from ..codemods.workspace import Workspace
from . import linting
from .reports import FORMATS, counted, fix_hint, shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    linting.add_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument(
        "--update-baseline", action="store_true", help="write the present findings to the baseline"
    )


def run(args: argparse.Namespace) -> int:
    return linting.reporting_errors(_check, args)


def _check(args: argparse.Namespace) -> int:
    session = linting.Run(args)
    workspace = session.workspace
    # All are opened first, so that a wrong one is reported before the work is done.
    paths = dict.fromkeys(filter(None, [args.baseline, *map(workspace.baseline_path, workspace.files)]))
    baselines = {path: Baseline(path, must_exist=not args.update_baseline) for path in paths}
    if args.update_baseline and not baselines:
        raise ConfigError("--update-baseline needs --baseline FILE, or the `baseline` setting")

    def check(path: Path) -> list[Finding]:
        return [finding._replace(edits=()) for finding in workspace.check(path)]  # trees pickle badly

    checked = dict(session.each(check, shared=True))
    if args.update_baseline:
        reports = []
        for stored, baseline in baselines.items():
            own = {path: each for path, each in checked.items() if workspace.baseline_path(path) == stored}
            reports.append(_update(baseline, own, workspace))
        return session.finish(" ".join(reports), found=False)
    new = [finding for path, each in checked.items() for finding in workspace.unexcused(path, each)]
    sys.stdout.write(FORMATS[args.format](new, session.problems))
    summary = f"{counted(len(new), 'finding')} in {counted(len(checked), 'file')}."
    if excused := sum(map(len, checked.values())) - len(new):
        summary += f" {excused} more in the baseline."
    return session.finish(summary + fix_hint(new), found=bool(new))


def _update(baseline: Baseline, checked: dict[Path, list[Finding]], workspace: Workspace) -> str:
    findings = [finding for each in checked.values() for finding in each]
    try:
        baseline.update({path: workspace.skipped_codes(path) for path in checked}, findings)
    except OSError as error:
        raise ConfigError(f"{shown(baseline.path)} can't be written: {error.strerror}") from None
    return f"Wrote {counted(len(findings), 'finding')} to {shown(baseline.path)}."

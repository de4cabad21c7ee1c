"""The precision table of docs/rules.md: `python benchmarks/rule_precision.py TUNED HELD_OUT`.

The two folders hold the trainers, installed as that page says. The exit status is 1 if one of today's
findings has no label, so that a change to a rule is followed by reading what it changed.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from batchpact.codemods.source import SourceError
from batchpact.codemods.workspace import Workspace

LABELS = Path(__file__).with_name("rule_labels.csv")
TUNED = {
    "verl": ("verl",),
    "TRL": ("trl",),
    "UniRL": ("unirl",),
    "13 more trainers": (
        *("agentlightning", "atroposlib", "axolotl", "llamafactory", "lmms_engine", "oumi", "rlinf"),
        *("tinker_cookbook", "torchtune", "tunix", "veomni", "verifiers", "xtuner"),
    ),
}


Place = tuple[str, int, str]


def findings(folder: Path, packages: Iterable[str]) -> tuple[int, set[Place]]:
    """The number of files that could be read, and the path, line and code of each finding."""
    files, found = 0, set()
    for package in packages:
        workspace = Workspace([folder / package])
        for path in workspace.files:
            with contextlib.suppress(SourceError):
                name = path.relative_to(folder).as_posix()
                found |= {(name, each.line, each.code) for each in workspace.check(path)}
                files += 1
    return files, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", type=Path)
    parser.add_argument("held_out", type=Path)
    args = parser.parse_args()
    tuned, held_out = args.tuned.resolve(), args.held_out.resolve()
    with LABELS.open(newline="") as file:
        labels = {(row["path"], int(row["line"]), row["code"]): row["label"] for row in csv.DictReader(file)}
    tuned_on = {name for names in TUNED.values() for name in names}
    first_run = {place for place in labels if place[0].partition("/")[0] not in tuned_on}
    needed = {tuned / name for name in tuned_on} | {held_out / path for path, *_ in first_run}
    if absent := sorted(path for path in needed if not path.exists()):
        parser.error(f"{absent[0]} is not installed")

    rows = {group: findings(tuned, names) for group, names in TUNED.items()}
    files, today = findings(held_out, ["."])
    rows |= {"20 held-out trainers, first run": (files, first_run), "The same, today": (files, today)}
    print("| Code | Files | Findings | Worth changing | Merely true | False |")
    print("|---|---|---|---|---|---|")
    for group, (files, found) in rows.items():
        counts = Counter(map(labels.get, found))
        cells = (group, files, len(found), counts["worth"], counts["true"], counts["false"])
        print("|", " | ".join(map(str, cells)), "|")
    unlabelled = {place for _, found in rows.values() for place in found} - labels.keys()
    for place in sorted(unlabelled):
        print("no label for", *place, file=sys.stderr)
    return int(bool(unlabelled))


if __name__ == "__main__":
    sys.exit(main())

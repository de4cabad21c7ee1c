"""The precision table of docs/rules.md: `python benchmarks/rule_precision.py TUNED... HELD_OUT`.

The folders hold the trainers, installed as that page says. The exit status is 1 if one of today's
findings has no label, so that a change to a rule is followed by reading what it changed.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import sys
from collections import Counter, defaultdict
from pathlib import Path

from batchpact.codemods.source import SourceError
from batchpact.codemods.workspace import Workspace

LABELS = Path(__file__).with_name("rule_labels.csv")
OWN_ROWS = {"verl": "verl", "trl": "TRL", "unirl": "UniRL"}

Place = tuple[str, int, str]


def findings(folder: Path) -> dict[str, set[Place]]:
    """For each file that could be read, the path, line and code of each default finding."""
    workspace, found = Workspace([folder]), {}
    for path in workspace.files:
        with contextlib.suppress(SourceError):
            name = path.relative_to(folder).as_posix()
            found[name] = {(name, each.line, each.code) for each in workspace.check(path)}
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", type=Path, nargs="+")
    parser.add_argument("held_out", type=Path)
    args = parser.parse_args()
    tuned, held_out = [each.resolve() for each in args.tuned], args.held_out.resolve()
    with LABELS.open(newline="") as file:
        labels = {(row["path"], int(row["line"]), row["code"]): row["label"] for row in csv.DictReader(file)}
    absent = (path for path, *_ in labels if not any((top / path).exists() for top in (*tuned, held_out)))
    if path := next(absent, None):
        parser.error(f"{path} is not installed")

    rows: dict[str, list[set[Place]]] = defaultdict(list, {group: [] for group in OWN_ROWS.values()})
    for name, found in (each for folder in tuned for each in findings(folder).items()):
        rows[OWN_ROWS.get(name.partition("/")[0], "The other tuned code")].append(found)
    rows["The held-out trainers, today"] = list(findings(held_out).values())
    print("| Code | Files | Findings | Worth changing | Merely true | False |")
    print("|---|---|---|---|---|---|")
    for group, files in rows.items():
        found = set().union(*files)
        counts = Counter(map(labels.get, found))
        cells = (group, len(files), len(found), counts["worth"], counts["true"], counts["false"])
        print("|", " | ".join(map(str, cells)), "|")
    unlabelled = {place for files in rows.values() for found in files for place in found} - labels.keys()
    for place in sorted(unlabelled):
        print("no label for", *place, file=sys.stderr)
    return int(bool(unlabelled))


if __name__ == "__main__":
    sys.exit(main())

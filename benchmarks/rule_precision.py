"""The precision table of docs/rules.md, from the labels: `python benchmarks/rule_precision.py FOLDER`.

FOLDER holds the trainers, installed as that page says. The exit status is 1 if one of today's findings has
no label, so that a change to a rule is followed by reading what it changed.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import sys
from collections import Counter
from pathlib import Path

from batchpact.codemods.source import SourceError
from batchpact.codemods.workspace import Workspace

LABELS = Path(__file__).with_name("rule_labels.csv")
GROUPS = {
    "verl": ("verl",),
    "TRL": ("trl",),
    "UniRL": ("unirl",),
    "held out": (
        *("agentlightning", "atroposlib", "axolotl", "llamafactory", "lmms_engine", "oumi", "rlinf"),
        *("tinker_cookbook", "torchtune", "tunix", "veomni", "verifiers", "xtuner"),
    ),
}


def findings(package: Path) -> tuple[int, set[tuple[str, int, str]]]:
    """The number of files that could be read, and the path, line and code of each finding."""
    workspace = Workspace([package])
    files, found = 0, set()
    for path in workspace.files:
        with contextlib.suppress(SourceError):
            name = path.relative_to(package.parent).as_posix()
            found |= {(name, each.line, each.code) for each in workspace.check(path)}
            files += 1
    return files, found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    if absent := [name for names in GROUPS.values() for name in names if not (folder / name).is_dir()]:
        parser.error(f"{folder} does not hold {', '.join(absent)}")
    with LABELS.open(newline="") as file:
        labels = {(row["path"], int(row["line"]), row["code"]): row["label"] for row in csv.DictReader(file)}

    print("| Code | Files | Findings | Worth changing | Merely true | False | Reported today |")
    print("|---|---|---|---|---|---|---|")
    unlabelled = set()
    for group, names in GROUPS.items():
        results = [findings(folder / name) for name in names]
        files, today = sum(count for count, _ in results), set().union(*(found for _, found in results))
        counts = Counter(label for (path, *_), label in labels.items() if path.partition("/")[0] in names)
        cells = (group, files, counts.total(), counts["worth"], counts["true"], counts["false"], len(today))
        print("|", " | ".join(map(str, cells)), "|")
        unlabelled |= today - labels.keys()
    for place in sorted(unlabelled):
        print("no label for", *place, file=sys.stderr)
    return int(bool(unlabelled))


if __name__ == "__main__":
    sys.exit(main())

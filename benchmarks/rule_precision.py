"""Compare the rules' findings with their labels: `python benchmarks/rule_precision.py FOLDER`.

FOLDER holds the trainers, installed as docs/rules.md says. The exit status is 1 if a finding has no label
or a label no finding, so that a change to a rule is followed by reading what it changed.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import importlib.util
import sys
import sysconfig
from pathlib import Path

from batchpact.codemods.source import SourceError
from batchpact.codemods.workspace import Workspace

LABELS = Path(__file__).with_name("rule_labels.csv")
TRAINERS = (
    *("verl", "trl", "openrlhf", "unirl", "areal", "swift", "skyrl_train", "trinity", "art", "siirl", "oat"),
    # No rule has been tuned on these.
    *("nemo_automodel", "fastvideo", "maxtext", "stable_baselines3", "skrl", "rl_games", "d3rlpy"),
    *("sample_factory", "genrl"),
)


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
    if absent := [name for name in TRAINERS if not (folder / name).is_dir()]:
        parser.error(f"{folder} does not hold {', '.join(absent)}")
    with LABELS.open(newline="") as file:
        labels = {(row["path"], int(row["line"]), row["code"]): row["label"] for row in csv.DictReader(file)}

    print("| Code | Files | Findings | True | True BP201 and BP202 |\n|---|---|---|---|---|")
    seen = set()
    for name in TRAINERS:
        files, found = findings(folder / name)
        true = [code for path, line, code in found if labels.get((path, line, code)) == "true"]
        print(f"| {name} | {files} | {len(found)} | {len(true)} | {sum(code >= 'BP2' for code in true)} |")
        seen |= found
    numpy = Path(importlib.util.find_spec("numpy").origin).parent
    for name, package in (("standard library", Path(sysconfig.get_path("stdlib"))), ("numpy", numpy)):
        files, found = findings(package)
        print(f"| {name} | {files} | {len(found)} | | |")
    for place in sorted(seen ^ labels.keys()):
        print("no label for" if place in seen else "no finding at", *place, file=sys.stderr)
    return int(seen != labels.keys())


if __name__ == "__main__":
    sys.exit(main())
